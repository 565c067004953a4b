"""Holds a long result against the short reference, with the oracle's bound."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from casebook.worker.oracle import HEADROOM, diff_pictures, error_ratios, judge, rounding_rates
from casebook.worker.survey.shortcut import Repetition, Shortcut
from casebook.worker.survey.workload import Tensors, Workload, in_float64

_NUDGE = 2.0**-22
_NUDGES = ((0, 1), (0, -1), (1, 1))  # a seed and a sign; a nudge and its opposite cross every kink
_TERMS = (256, 2**16)  # as in a hunt: how an operator rounds is unknown, and a longer sum should be a tree
_SHOWN = 48
_ROOM_OF_A_SOLVER = 8  # from here on, every value may carry the rounding of the largest


class Mismatch(NamedTuple):
    """The first wrong slice of a result. A result that does not grow is one slice, with an empty place."""

    verdict: dict[str, Any]
    place: list[int | None]  # an index into the long result; None takes a whole dimension
    short_place: list[int | None]
    tolerance: float
    got: float
    right: float


def bounds_for(work: Workload, shortcut: Shortcut, room: float) -> Tensors:
    """A value's spread shows in how far it moves when every input is nudged at random."""
    import torch

    squares = dict.fromkeys(shortcut.results, 0.0)
    for seed, sign in _NUDGES:
        generator = torch.Generator().manual_seed(seed)

        def nudge(values: Any, generator: Any = generator, sign: int = sign) -> Any:
            return values * (1 + sign * _NUDGE * (2 * torch.randint(2, values.shape, generator=generator) - 1).double())

        moved = in_float64(work, shortcut.length, shortcut.middle, nudge)
        for name, result in shortcut.results.items():
            squares[name] += ((moved[name] - result) / _NUDGE).square() / len(_NUDGES)

    number = torch.finfo(getattr(torch, work.dtype))
    sums_whole_axis = shortcut.whole_periods or not shortcut.middle
    summed = [size for axis, size in work.sizes.items() if sums_whole_axis or axis != work.axis]
    per_size, per_spread = rounding_rates(number.eps, min(max([*summed, _TERMS[0]]), _TERMS[1]))
    by_largest = room >= _ROOM_OF_A_SOLVER
    room *= HEADROOM if work.dtype == "float32" else 1.5  # one call may be several operators, which each round
    floor = HEADROOM * max(16 * number.tiny * number.eps, min(number.tiny, 2.0**-120))
    bounds = {}
    for name, result in shortcut.results.items():
        size = _at_least_typical(result.abs(), by_largest)
        spread = torch.maximum(_at_least_typical(torch.as_tensor(squares[name]).sqrt()), size)
        bounds[name] = room * (per_size * size + per_spread * spread) + floor
    return bounds


def _at_least_typical(sizes: Any, by_largest: bool = False) -> Any:
    """What is near zero is mostly what is left of a sum."""
    sample = sizes.reshape(-1)[:: max(sizes.numel() // 2048, 1) | 1]
    sample = sample[(sample > 0) & (sample < 4096)]  # neither padding nor a fill
    return sizes.clamp(min=float(sample.max() if by_largest else sample.median())) if len(sample) else sizes


def long_shape(reference: Any, growth: Repetition, steps: int) -> list[int]:
    return [size + (growth.by * steps if dim == growth.dim else 0) for dim, size in enumerate(reference.shape)]


def first_mismatch(
    got: Any, reference: Any, bound: Any, growth: Repetition, steps: int
) -> tuple[Mismatch | None, float]:
    """With the largest error at the two ends, as a share of its bound. `got` has the right shape."""
    if not reference.dim():
        got, reference, bound = got[None], reference[None], bound[None]
    got, reference, bound = (tensor.movedim(growth.dim, 0) for tensor in (got, reference, bound))
    worst = 0.0
    for start, short_start, length in _suspect_parts(got, reference, bound, growth, steps):
        part, short = got[start : start + length].cpu(), slice(short_start, short_start + length)
        verdict = judge(part, reference[short], bound[short], rows=length)
        if not verdict["ok"]:
            row = verdict["first_wrong_row"]
            slices = part[row], reference[short_start + row], bound[short_start + row]
            return _mismatch(verdict, *slices, growth.dim, start + row, short_start + row), verdict["worst_ratio"]
        worst = max(worst, verdict["worst_ratio"])
    return None, worst


def _suspect_parts(
    got: Any, reference: Any, bound: Any, growth: Repetition, steps: int
) -> Iterator[tuple[int, int, int]]:
    """What the CPU must judge: both ends, and the first repeat that the device finds outside its bounds."""
    import torch

    start, by = growth.start, growth.by
    if by:
        yield 0, 0, start + by
        period = slice(start, start + by)
        low, high = ((reference[period] + side * bound[period]).to(got.dtype).to(got.device) for side in (-1, 1))
        count = max((2**24 if got.is_cuda else 2**18) // low.numel(), 1)  # far under the limits being tested
        for first in range(1, steps, count):
            repeats = got[start + first * by : start + min(first + count, steps) * by].unflatten(0, (-1, by))
            if not torch.equal(held := torch.clamp(repeats, low, high), repeats):
                outside = int((held != repeats).flatten(1).any(1).nonzero()[0])
                yield start + (first + outside) * by, start, by
                raise ArithmeticError("the device finds a value out of bounds that the CPU finds right")
    yield start + steps * by, start, len(reference) - start


def _mismatch(
    verdict: dict[str, Any], got: Any, reference: Any, bound: Any, dim: int, row: int, short_row: int
) -> Mismatch:
    import numpy

    worst = int(error_ratios(got, reference, bound).argmax())
    values = [float(tensor.reshape(-1)[worst]) for tensor in (got, reference, bound)]
    rest: list[int | None] = [None] * got.dim()
    tolerance = float(bound.max())
    if abs(values[0] - values[1]) <= tolerance:  # one tolerance for the whole slice would hide it
        rest, tolerance = [int(index) for index in numpy.unravel_index(worst, got.shape)], values[2]
    places = ([*rest[:dim], index, *rest[dim:]] for index in (row, short_row))
    return Mismatch(verdict, next(places), next(places), tolerance, values[0], values[1])


def pictures_near(
    got: Any, reference: Any, growth: Repetition, steps: int, row: int | None, axis: str
) -> dict[str, Any]:
    """Some slices on each side of `row`, or the last ones."""
    import torch

    got, reference = (torch.atleast_1d(tensor).movedim(growth.dim, 0) for tensor in (got, reference))
    stop = len(got) if row is None else min(max(row + _SHOWN // 2, _SHOWN), len(got))
    rows = torch.arange(max(stop - _SHOWN, 0), stop)
    repeat = ((rows - growth.start) // max(growth.by, 1)).clamp(0, steps)
    shown = got[int(rows[0]) : stop].cpu(), reference[rows - repeat * growth.by]
    names = ["the other axes", f"{axis if growth.by else 'first axis'}, counted from {int(rows[0]):,}"]
    return diff_pictures(shown[0].reshape(len(rows), -1), shown[1].reshape(len(rows), -1), names)
