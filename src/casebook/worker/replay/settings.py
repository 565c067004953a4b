"""The settings that choose which library or kernel serves a call, as lines of Python that set them again."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
from typing import Any, Callable

import torch

_FLAGS = [
    *(f"cuda.matmul.allow_{name}" for name in ("tf32", "fp16_accumulation")),
    *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *("miopen.immediate", "mkldnn.enabled", "mkldnn.deterministic"),
    *(f"{part}.fp32_precision" for part in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"mkldnn.{part}.fp32_precision" for part in ("matmul", "conv", "rnn")),
]
# The function of torch that sets each, and the one that reads it.
_SWITCHES = {
    "set_num_threads": "get_num_threads",
    "use_deterministic_algorithms": "are_deterministic_algorithms_enabled",
    "backends.nnpack.set_flags": "_C._get_nnpack_enabled",
    "cuda.tunable.enable": "cuda.tunable.is_enabled",
    "backends.cuda.allow_fp16_bf16_reduction_math_sdp": "backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
    **{
        f"backends.cuda.enable_{kernel}_sdp": f"backends.cuda.{kernel}_sdp_enabled"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# Reading one of these may start the GPU, so they are read only once the script has.
_LIBRARY_CHOICES = ("preferred_blas_library", "preferred_linalg_library", "preferred_rocm_fa_library")
_VARIABLES = re.compile(
    r"(HSA|HIP|ROCR|MIOPEN|ROC(BLAS|SOLVER|FFT)|(HIP|CU)BLAS(LT)?|TENSILE|CUDA|CUDNN|NVIDIA|PYTORCH|DISABLE_ADDMM"
    r"|TORCH_(BLAS|ROCM|LINALG|CUDNN|ALLOW))_\w+"
)
# What torch's Python reads for the settings above. They are quick enough to be read at every call.
_QUICK_READERS = [
    *(f"_get_cublas_allow_{name}" for name in ("tf32", "fp16_accumulation")),
    *(f"_get_cublas_allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    *(f"_get_cudnn_{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"_get_{kernel}_sdp_enabled" for kernel in ("flash", "mem_efficient", "math", "cudnn")),
    *("_get_miopen_immediate", "_get_mkldnn_enabled", "_get_mkldnn_deterministic", "_get_nnpack_enabled"),
    *("_get_math_sdp_allow_fp16_bf16_reduction", "_get_deterministic_algorithms", "_cuda_tunableop_is_enabled"),
    "get_num_threads",
]
_QUICK_READERS_ON_GPU = [f"_get_{kind}_preferred_backend" for kind in ("blas", "linalg", "rocm_fa")]
_ABSENT = (AttributeError, AssertionError, RuntimeError)  # how releases refuse a setting that they lack


class Settings:
    """Follows what a script changes, from the moment that this is made."""

    def __init__(self) -> None:
        self._first = _current_lines()
        self._readers = _readers(_QUICK_READERS) + _precision_readers()
        self._gpu_readers = _readers(_QUICK_READERS_ON_GPU)
        self._seen: tuple[Any, Any] = None, None
        self._key = ""

    def changed(self, on_gpu: bool) -> list[str]:
        """The lines that put a fresh process in this state."""
        now = _current_lines()
        lines = [line for name, line in now.items() if self._first.get(name) != line]
        lines += [f"os.environ.pop({name!r}, None)" for name in self._first if name.isupper() and name not in now]
        return lines + (_library_lines() if on_gpu else [])

    def key(self) -> str:
        """Equal for two calls exactly when their settings are."""
        on_gpu = torch.cuda.is_initialized()
        try:
            values: Any = [read() for read in self._readers + self._gpu_readers * on_gpu]
        except RuntimeError:  # the script has mixed the old and new ways of setting TF32
            values = self.changed(on_gpu)
        variables = os.environ._data  # type: ignore[attr-defined]  # not decoded, which would take longer than a call
        if (values, variables) != self._seen:
            self._seen, self._key = (values, dict(variables)), "\n".join(self.changed(on_gpu))
        return self._key

    @contextlib.contextmanager
    def ignoring_variables(self) -> Any:
        """What the emulator sets as it loads a library is not the script's, and would misdirect a card."""
        before = dict(os.environ._data)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            for name, _ in os.environ._data.items() - before.items():  # type: ignore[attr-defined]
                self._first.update(_variable_lines([os.fsdecode(name)]))


def _current_lines() -> dict[str, str]:
    lines = _variable_lines(list(os.environ))
    for flag in _FLAGS:
        with contextlib.suppress(*_ABSENT):
            lines[flag] = f"torch.backends.{flag} = {operator.attrgetter(flag)(torch.backends)!r}"
    for setter, reader in _SWITCHES.items():
        with contextlib.suppress(*_ABSENT):
            lines[setter] = f"torch.{setter}({operator.attrgetter(reader)(torch)()!r})"
    return lines


def _variable_lines(names: list[str]) -> dict[str, str]:
    return {name: f"os.environ[{name!r}] = {os.environ[name]!r}" for name in names if _VARIABLES.fullmatch(name)}


def _library_lines() -> list[str]:
    lines = []
    for choice in _LIBRARY_CHOICES:
        with contextlib.suppress(*_ABSENT):
            name = str(getattr(torch.backends.cuda, choice)()).split(".")[-1].lower()
            if name not in ("default", "aotriton") and (name != "cublas" or torch.version.hip):
                lines.append(f"torch.backends.cuda.{choice}({name!r})")
    return lines


def _readers(names: list[str]) -> list[Callable[..., Any]]:
    return [getattr(torch._C, name) for name in names if hasattr(torch._C, name)]


def _precision_readers() -> list[Callable[[], Any]]:
    parts = [(backend, part) for backend in ("cuda", "mkldnn") for part in ("matmul", "conv", "rnn")]
    return [functools.partial(read, *part) for read in _readers(["_get_fp32_precision_getter"]) for part in parts]
