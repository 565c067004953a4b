"""Finds the parts of torch that other code has replaced, as accelerator libraries and compatibility shims do."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import types
from typing import Any

import torch
import torch.library

from casebook.worker.hunt.call import family_of, resolve

_NAMESPACES = ("torch", "torch.nn.functional", "torch.Tensor", "torch.linalg", "torch.fft", "torch.special")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_EMULATOR_FOLDER = os.path.join("casebook", "emulator", "")  # its functions stand for a GPU build's own
_REAL_KERNEL = re.compile(r"aten/.*/(CPU|CUDA|Autograd\w*|Autocast\w*|Composite\w+|BackendSelect|ADInplaceOrView|)")
_seen = (0, False)


def has_replaced_kernels() -> bool:
    """Whether torch.library has put Python code in the place of one of torch's own kernels."""
    global _seen
    registered = getattr(torch.library, "_impls", ())
    if len(registered) != _seen[0]:
        _seen = len(registered), any(_REAL_KERNEL.fullmatch(key) and not _is_torchs_own(key) for key in registered)
    return _seen[1]


def _is_torchs_own(key: str) -> bool:
    _, name, backend = key.split("/")
    lines = torch._C._dispatch_dump(f"aten::{name}").splitlines()
    active = [line for line in lines if re.match(rf"{backend}(\[alias\])?:", line)]
    return bool(backend and active) and _TORCH_FOLDER in active[0]


@functools.lru_cache(maxsize=None)
def replaced_functions() -> list[str]:
    """The public functions that were no longer torch's own when this was first asked, before any script ran."""
    return [
        f"{namespace}.{name}"
        for namespace in _NAMESPACES
        for name, value in list(vars(holder_of(namespace)).items())
        if _is_foreign(value) and _is_an_operator(family_of(f"torch.{name}"))
    ]


def _is_an_operator(family: str) -> bool:
    with contextlib.suppress(AttributeError, RuntimeError):
        return family in ("cross_entropy", "interpolate", "normalize") or bool(
            getattr(torch.ops.aten, family).overloads()
        )
    return False


def holder_of(namespace: str) -> Any:
    return torch if namespace == "torch" else resolve(namespace)


def _is_foreign(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        file = value.__code__.co_filename
        return not file.startswith(_TORCH_FOLDER) and _EMULATOR_FOLDER not in file
    if isinstance(value, type):  # wrapped in a function, a class would break isinstance
        return False
    return callable(value) and type(value).__module__.split(".")[0] not in ("builtins", "torch", "pybind11_builtins")
