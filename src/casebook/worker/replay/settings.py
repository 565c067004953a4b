"""The settings that choose which library or kernel serves a call, as lines of Python that set them again."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from typing import Any

import torch

from casebook.worker.torch_internals import setting_readers

_FLAGS = [
    *(f"cuda.matmul.allow_{name}" for name in ("tf32", "fp16_accumulation")),
    *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *("miopen.immediate", "mkldnn.enabled", "mkldnn.deterministic"),
    *(f"{part}.fp32_precision" for part in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
]
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
# The function of torch that sets each, and the one that reads it.
_SWITCHES = {
    "set_num_threads": "get_num_threads",
    "use_deterministic_algorithms": "are_deterministic_algorithms_enabled",
    "backends.cuda.allow_fp16_bf16_reduction_math_sdp": "backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
    **{f"backends.cuda.enable_{kernel}_sdp": f"backends.cuda.{kernel}_sdp_enabled" for kernel in _ATTENTION_KERNELS},
}
_VARIABLES = re.compile(
    r"(HSA|HIP|ROCR|MIOPEN|ROC(BLAS|SOLVER|FFT)|(HIP|CU)BLAS(LT)?|TENSILE|CUDA|CUDNN|NVIDIA|PYTORCH|DISABLE_ADDMM"
    r"|TORCH_(BLAS|ROCM|LINALG|CUDNN|ALLOW))_\w+"
)
_ABSENT = (AttributeError, AssertionError, RuntimeError)  # how releases refuse a setting that they lack
_RAW_VARIABLES = os.environ._data  # type: ignore[attr-defined]  # to decode them would take longer than most calls


class Settings:
    """Follows what a script changes, from the moment that this is made."""

    def __init__(self) -> None:
        self._first = _current_lines()
        self._readers = {on_gpu: setting_readers(on_gpu) for on_gpu in (False, True)}
        self._seen: Any = None
        self._key = ""

    def changed(self, on_gpu: bool) -> list[str]:
        """The lines that put a fresh process in this state."""
        now = _current_lines()
        lines = [line for name, line in now.items() if self._first.get(name) != line]
        lines += [f"os.environ.pop({name!r}, None)" for name in self._first if name.isupper() and name not in now]
        return lines + (_gpu_lines() if on_gpu else [])

    def key(self) -> str:
        """A text that is equal for two calls when their settings are. It is quick enough for every call."""
        on_gpu = torch.cuda.is_initialized()
        values = [read() for read in self._readers[on_gpu]]
        if (values, _RAW_VARIABLES) != self._seen:
            self._seen, self._key = (values, dict(_RAW_VARIABLES)), "\n".join(self.changed(on_gpu))
        return self._key

    @contextlib.contextmanager
    def ignoring_variables(self) -> Any:
        """Take the variables that are set in here as given. The emulator's own would misdirect a card."""
        before = dict(_RAW_VARIABLES)
        try:
            yield
        finally:
            self._first.update(
                _variable_lines(os.fsdecode(name) for name, _ in _RAW_VARIABLES.items() - before.items())
            )


def _current_lines() -> dict[str, str]:
    lines = _variable_lines(list(os.environ))
    for flag in _FLAGS:
        with contextlib.suppress(*_ABSENT):
            lines[flag] = f"torch.backends.{flag} = {operator.attrgetter(flag)(torch.backends)!r}"
    for setter, reader in _SWITCHES.items():
        with contextlib.suppress(*_ABSENT):
            lines[setter] = f"torch.{setter}({operator.attrgetter(reader)(torch)()!r})"
    return lines


def _variable_lines(names: Any) -> dict[str, str]:
    return {name: f"os.environ[{name!r}] = {os.environ[name]!r}" for name in names if _VARIABLES.fullmatch(name)}


def _gpu_lines() -> list[str]:
    """The choices that are not the usual ones. Reading them may start the GPU, so their first values are unknown."""
    lines = []
    for choice in ("preferred_blas_library", "preferred_linalg_library", "preferred_rocm_fa_library"):
        with contextlib.suppress(*_ABSENT):
            name = str(getattr(torch.backends.cuda, choice)()).split(".")[-1].lower()
            if name not in ("default", "aotriton") and (name != "cublas" or torch.version.hip):
                lines.append(f"torch.backends.cuda.{choice}({name!r})")
    with contextlib.suppress(*_ABSENT):
        lines += ["torch.cuda.tunable.enable()"] * torch.cuda.tunable.is_enabled()
    return lines
