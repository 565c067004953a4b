"""Runs a workload's lines: on the device, or in float64 on the CPU."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

from casebook.worker.emulators import own_emulator
from casebook.worker.survey.calls import Middle, Workload, distinct, pulled_apart, repeated

Results = dict  # tensors by name: the output, or each input's gradient


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """Hidden from dispatch modes, but not from the emulator's, which stands for the device."""
    import torch

    guards = [] if own_emulator() else [torch._C._DisableTorchDispatch()]
    try:
        yield
    finally:
        guards.clear()  # older releases undo a guard only when it is freed


class Attempt:
    """One run of a workload at one length. Its inputs exist once it is made."""

    def __init__(
        self, work: Workload, length: int, middle: Middle | None, device: str, finish: Callable[[Any], Any]
    ) -> None:
        """`finish` gets each block of values, already rounded to the workload's type."""
        import torch

        self._work, self._middle = work, middle
        dtype = getattr(torch, work.dtype)
        self._scope = {"torch": torch, "F": torch.nn.functional, "device": device, work.axis: length}
        self._scope.update({helper.__name__: helper for helper in (repeated, pulled_apart, distinct)})
        self._scope["load"] = lambda values: finish(values.to(dtype))
        with own_work():
            self._run("\n".join(work.input_lines(middle)))

    def forward(self) -> Any:
        self._run(f"output = {self._work.call}")
        return self._scope["output"]

    def make_signal(self) -> None:
        with own_work():
            self._run(self._work.signal_line(list(self._scope["output"].shape), self._middle))

    def backward(self) -> Results:
        import torch

        names = self._work.results
        inputs = [self._scope[name] for name in names]
        return dict(zip(names, torch.autograd.grad(self._scope["output"], inputs, self._scope["signal"])))

    def close(self) -> None:
        self._scope.clear()

    def _run(self, lines: str) -> None:
        exec(_compiled(lines), self._scope)


@functools.lru_cache(256)
def _compiled(lines: str) -> Any:
    return compile(lines, "<workload>", "exec")


def in_float64(
    work: Workload, length: int, middle: Middle | None, nudge: Callable[[Any], Any] = lambda values: values
) -> Results:
    attempt = Attempt(work, length, middle, "cpu", lambda values: nudge(values.double()))
    with own_work():
        output = attempt.forward()
        if not work.backward:
            return {"output": output}
        attempt.make_signal()
        return attempt.backward()
