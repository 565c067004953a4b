"""Tells of each error of the device or a library as it is raised, since the script may catch it."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable

import torch

from casebook.worker.emulators import is_unsupported
from casebook.worker.errors import FAULTY_KINDS, classify_exception, error_chain, spell_error
from casebook.worker.oracle.call import resolve
from casebook.worker.watch.hooks import intercepted
from casebook.worker.watch.messages import Note

_MOST_ERRORS = 5
# A device works behind the script, so its error may surface in one of these, outside any operator.
_WAITS = (
    *(f"torch.{holder}.synchronize" for holder in ("cuda", "cuda.Stream", "cuda.Event", "accelerator")),
    *("torch.cuda.CUDAGraph.replay", "torch.distributed.Work.wait", "torch.autograd.backward", "torch.autograd.grad"),
)


class ErrorReporter:
    def __init__(self, announce: Callable[[str, Note], None], is_in_a_call: Callable[[], bool]) -> None:
        self._announce, self._is_in_a_call = announce, is_in_a_call
        self._names: set[str] = set()
        self._last: BaseException | None = None
        self._is_device_lost, self._process = False, os.getpid()

    def follow_waits(self) -> None:
        for name in _WAITS:
            holder, _, attribute = name.rpartition(".")
            with contextlib.suppress(AttributeError):  # not in this build
                setattr(resolve(holder), attribute, self.following(name, resolve(name)))

    def following(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with any error that surfaces in it reported under `name`."""

        def run(args: Any, kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if not self._is_in_a_call() and os.getpid() == self._process:
                    self.report(error, name, {})
                raise

        return intercepted(function, run)

    def report(self, error: Exception, name: str, note: Note) -> None:
        """Announce the error, unless it is harmless or follows from one that was announced."""
        is_new = not (self._is_device_lost or any(link is self._last for link in error_chain(error)))
        if not is_new or is_unsupported(error) or classify_exception(error) not in FAULTY_KINDS:
            return
        self._last = error
        if name not in self._names and len(self._names) < _MOST_ERRORS:
            self._names.add(name)
            self._announce(name, {"raised": spell_error(error), **note})
        self._is_device_lost = True  # unless it still answers, every later call raises the same error
        with contextlib.suppress(Exception):
            wait_for_stream()
            self._is_device_lost = False


def wait_for_stream() -> None:
    """Wait for this thread's work on the GPU, but not for other streams, on which a collective may be waiting."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
