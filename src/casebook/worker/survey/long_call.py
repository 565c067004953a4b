"""Runs a long call on the device, and compares every value of it with the short reference, repeated."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, Iterator

import torch

from casebook.worker.emulators import own_emulator
from casebook.worker.oracle import HEADROOM, UNWRITTEN, diff_pictures, error_ratios, judge
from casebook.worker.oracle.call import Outputs, wait_for_gpu
from casebook.worker.oracle.judgement import judgement
from casebook.worker.oracle.rounding import gradient_rounding, rounding_for, size_of, squared_responses
from casebook.worker.survey.shortcut import Repetition, Shortcut
from casebook.worker.survey.workload import Workload, WorkloadRun, in_float64, own_work

_SHOWN = 48
_ROOM_OF_A_SOLVER = 8  # from here on, every value may carry the rounding of the largest
_BELOW_FILLS = 4096


def bounds_for(work: Workload, shortcut: Shortcut, room: float, device: str) -> Outputs:
    """The oracle's bound for each value of the short results, as for an operator of a few steps."""
    sums_whole_axis = shortcut.whole_periods or not shortcut.middle
    terms = max((size for axis, size in work.sizes.items() if sums_whole_axis or axis != work.axis), default=1)
    steps = HEADROOM if work.dtype == "float32" else 1.5  # one call may be several operators, which each round
    dtype = getattr(torch, work.dtype)
    dropped = gradient_rounding(dtype) if work.backward and device != "cpu" else 0.0
    rounding = rounding_for(dtype, terms, dropped=dropped, steps=steps, room=room)
    squares = squared_responses(
        lambda nudge: in_float64(work, shortcut.length, shortcut.middle, nudge), shortcut.results, draws=2
    )
    return {
        name: rounding.bound(
            size_of(result, _BELOW_FILLS, by_largest=room >= _ROOM_OF_A_SOLVER),
            size_of(squares[name].sqrt(), _BELOW_FILLS),
        )
        for name, result in shortcut.results.items()
    }


def run_long_call(
    work: Workload, shortcut: Shortcut, device: str, memory: int, report: Callable[[Any], None]
) -> tuple[Outputs, float]:
    """The results, and the seconds that they took. It reports as each pass begins."""
    on_a_card = device != "cpu" and not own_emulator()
    if on_a_card:
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(memory / total, 1.0) or 1.0, device)
    run = WorkloadRun(work, work.sizes.get(work.axis, 0), shortcut.middle, device, lambda values: values.to(device))
    try:
        wait_for_gpu()
        report(shortcut.describe())  # what dies from here on is the operator's doing
        started = time.perf_counter()
        if work.backward:
            report({"output_shape": list(run.forward().shape)})
            run.make_signal()
        if on_a_card:  # the results get this memory, where the last probe's right answer may still lie
            with own_work():
                dtype, shapes = getattr(torch, work.dtype), map(shortcut.long_shape, shortcut.results)
                held = [torch.full(shape, UNWRITTEN, dtype=dtype, device=device) for shape in shapes]
            held.clear()
        results = run.backward() if work.backward else {"output": run.forward()}
        wait_for_gpu()
        return results, time.perf_counter() - started
    finally:
        run.close()


def judge_long_call(work: Workload, shortcut: Shortcut, bounds: Outputs, results: Outputs, pictures: bool) -> Any:
    """The judgement on the first result that is wrong, with its place, or else on them all."""
    worst = 0.0
    drawn: dict[str, Any] = {}
    for name, reference in shortcut.results.items():
        got, due = results[name].detach(), shortcut.long_shape(name)
        subject, about = f"the gradient of {name}" if work.backward else "the output", {"result": name, "shape": due}
        if list(got.shape) != due:
            summary = f"{subject} has the shape {list(got.shape)}, and should have {due}"
            return {**judgement("wrong result", summary, math.inf), **about}
        result = _LongResult(got, reference, bounds[name], shortcut.repetitions[name], shortcut.steps)
        ratio, row, short_row = result.first_wrong_row()
        worst = max(worst, ratio)
        if pictures and (ratio > 1 or not drawn):
            drawn = result.pictures_near(row, work.axis)
        if ratio > 1:
            return {**result.describe_row(subject, ratio, row, short_row), **about, **drawn}
    summary = f"every value is right (worst error: {worst:.2g} of what is allowed)"
    unjudged = [name for name in work.results if name not in shortcut.results]
    summary += f", but no short call vouches for the gradient of {', '.join(unjudged)}" if unjudged else ""
    return {**judgement("right", summary, worst), "unjudged": unjudged, **drawn}


class _LongResult:
    """One result beside its short reference. A *row* is a slice along the dim that grows."""

    def __init__(self, got: Any, reference: Any, bound: Any, repetition: Repetition, steps: int) -> None:
        self._rank, self._repetition, self._steps = got.dim(), repetition, steps
        self._got, self._reference, self._bound = (
            torch.atleast_1d(tensor).movedim(repetition.dim, 0) for tensor in (got, reference, bound)
        )

    def first_wrong_row(self) -> tuple[float, int, int]:
        """The largest error over its bound, and the first wrong row in both results. If none is wrong, the end."""
        worst = 0.0
        for start, short_start, length in self._suspect_parts():
            short = slice(short_start, short_start + length)
            found = judge(self._got[start : start + length].cpu(), self._reference[short], self._bound[short], length)
            worst = max(worst, found["worst_ratio"])
            if not found["ok"]:
                return worst, start + found["first_wrong_row"], short_start + found["first_wrong_row"]
        return worst, len(self._got), len(self._reference)

    def _suspect_parts(self) -> Iterator[tuple[int, int, int]]:
        """What the CPU must judge: both ends, and the first repeat that the device finds outside its bounds."""
        got, steps, (_, start, by) = self._got, self._steps, self._repetition
        if by:
            yield 0, 0, start + by
            reference, bound = self._reference[start : start + by], self._bound[start : start + by]
            low, high = ((reference + side * bound).to(got.dtype).to(got.device) for side in (-1, 1))
            count = max((2**24 if got.is_cuda else 2**18) // low.numel(), 1)  # far under the limits being tested
            for first in range(1, steps, count):
                repeats = got[start + first * by : start + min(first + count, steps) * by].unflatten(0, (-1, by))
                if not torch.equal(held := torch.clamp(repeats, low, high), repeats):
                    outside = int((held != repeats).flatten(1).any(1).nonzero()[0])
                    yield start + (first + outside) * by, start, by
                    raise ArithmeticError("the device finds a value out of bounds that the CPU finds right")
        yield start + steps * by, start, len(self._reference) - start

    def describe_row(self, subject: str, ratio: float, row: int, short_row: int) -> dict[str, Any]:
        """The judgement on a wrong row, with what a reproducer needs. In a place, None takes a whole dim."""
        got, reference, bound = self._got[row].cpu(), self._reference[short_row], self._bound[short_row]
        ratios = error_ratios(got, reference, bound)
        worst = tuple((ratios == ratios.max()).nonzero()[0].tolist())
        value, right, tolerance = float(got[worst]), float(reference[worst]), float(bound.max())
        rest: list[Any] = [None] * got.dim()
        if abs(value - right) <= tolerance:  # one tolerance for the whole row would hide it
            rest, tolerance = list(worst), float(bound[worst])
        dim = self._repetition.dim
        place, short_place = ([*rest[:dim], index, *rest[dim:]][: self._rank] for index in (row, short_row))
        where = f", first at [{', '.join(':' if it is None else f'{it:_}' for it in place)}]" if place else ""
        said = "unwritten" if value == UNWRITTEN else f"{value:.4g}"
        summary = f"{subject} is wrong{where}: a value is {said} and should be {right:.4g}"
        for_reproducer = {"place": place, "short_place": short_place, "tolerance": tolerance}
        _, start, by = self._repetition
        if start <= short_row < start + by and row < start + self._steps * by:
            for_reproducer["repeats"] = dim, start + self._steps * by, by
        return {
            **judgement("wrong result", summary, ratio),
            **for_reproducer,
            "unwritten": bool((got == UNWRITTEN).any()),
        }

    def pictures_near(self, row: int, axis: str) -> dict[str, Any]:
        stop, (_, start, by) = min(max(row + _SHOWN // 2, _SHOWN), len(self._got)), self._repetition
        rows = torch.arange(max(stop - _SHOWN, 0), stop)
        repeat = ((rows - start) // max(by, 1)).clamp(0, self._steps)
        shown = self._got[int(rows[0]) : stop].cpu(), self._reference[rows - repeat * by]
        names = ["the other axes", f"{axis if by else 'first axis'}, counted from {int(rows[0]):,}"]
        return diff_pictures(shown[0].reshape(len(rows), -1), shown[1].reshape(len(rows), -1), names)
