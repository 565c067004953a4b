"""The private parts of torch that the worker uses."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch.utils import _python_dispatch

_FAKE_MODE = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)  # not in the oldest releases


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Our own arithmetic, hidden from autograd, autocast and every mode."""
    guards = [torch._C._DisableTorchDispatch(), getattr(torch._C, "_DisableAutocast", object)()]
    try:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            yield
    finally:
        while guards:  # older releases have no __exit__ on these, and undo them when they are freed
            guards.pop()


class ScriptMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds; `wrap_compiled_graphs` does so later

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would do nothing beneath this mode


@contextlib.contextmanager
def entered(mode: Any) -> Iterator[None]:
    """For this thread alone. `with mode` also sets flags of the whole process, which threads would mix up."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


def is_being_compiled() -> bool:
    """Whether Dynamo is tracing the caller, which must then stand aside."""
    return hasattr(torch, "compiler") and hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()


def is_rehearsal(types: Any) -> bool:
    """Whether an operator is called on fake tensors, as compilers and DTensor do to learn its result's shape."""
    if _FAKE_MODE is not None and torch._C._get_dispatch_mode(_FAKE_MODE):
        return True
    return bool(types) and any(kind.__name__ == "FakeTensor" for kind in types)
