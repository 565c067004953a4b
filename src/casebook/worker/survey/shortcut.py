"""Finds a short call whose results say what a long call's must be.

If the inputs repeat along an axis, or are neutral between its ends, then a longer call's result is often the short
one's with a piece of its middle repeated. Nothing declares where that holds. It is tried in float64, one step longer.
"""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple

from casebook.worker.survey.workload import END, PERIOD, Middle, Workload, in_float64

_STEP = 2 * PERIOD  # a stride of two halves it
_SHORTEST = 5 * END
_NEUTRAL = (1.0, 0.0)  # to a product, to a sum
_NEUTRAL_TO_SOFTMAX = -8192.0
_TILT = 1e-7  # far less than the gap between two distinct values
_MOST_WRITTEN_OUT = 2**21  # elements of the inputs, for a reference as large as the call


class Repetition(NamedTuple):
    """How a result repeats: each step of the axis adds `by` slices along `dim`, copies of those from `start`."""

    dim: int = 0
    start: int = 0
    by: int = 0


class Shortcut(NamedTuple):
    length: int  # of the short call
    steps: int  # from there to the long one
    middle: Middle | None  # None where the short call is the long one
    results: dict[str, Any]  # those that it can vouch for
    repetitions: dict[str, Repetition]
    whole_periods: bool = False  # it holds only at lengths that are multiples of the period

    def long_shape(self, name: str) -> list[int]:
        dim, _, by = self.repetitions[name]
        return [size + by * self.steps * (place == dim) for place, size in enumerate(self.results[name].shape)]

    def describe(self) -> dict[str, Any]:
        """What a reproducer needs to make the short call again."""
        step = PERIOD if self.whole_periods else 1
        return {"short": self.length, "middle": self.middle and list(self.middle), "step": step}


def shortcut_for(work: Workload) -> Shortcut | None:
    """The short call for this workload, or None if it has no one right answer, or only one that is too large."""
    found = _best_shortcut(work)
    return None if found is None or _has_ties(work, found) else found


def _has_ties(work: Workload, found: Shortcut) -> bool:
    """Whether a gradient moves as ties are broken, which shows that it has more than one right place."""
    import torch

    if not work.backward or all(tensor.values != "distinct" for tensor in work.tensors):
        return False

    def gradients(tilt: float) -> dict[str, Any]:
        def tilted(values: Any) -> Any:
            return values + torch.linspace(0, tilt, values.numel(), dtype=values.dtype).view(values.shape)

        return in_float64(work, found.length, found.middle, tilted)

    up, down = gradients(_TILT), gradients(-_TILT)
    return not all(torch.allclose(up[name], down[name], rtol=1e-3, atol=1e-3) for name in found.results)


def _best_shortcut(work: Workload) -> Shortcut | None:
    length = work.sizes.get(work.axis, 0)
    dims = [dim for tensor in work.tensors for dim in tensor.dims if work.axis in dim.split("*")]
    can_repeat = set(dims) == {work.axis} and all(tensor.dims.count(work.axis) < 2 for tensor in work.tensors)
    partial = None
    for found in _shortcuts(work, length) if can_repeat and length > _SHORTEST + 2 * _STEP else ():
        if len(found.results) == len(work.results):
            return found
        # The gradients that it leaves out are long sums. In float16 they overflow, and take the rest with them.
        if work.dtype != "float16" and any(repetition.by for repetition in found.repetitions.values()):
            partial = partial or found
    if sum(math.prod(work.shape_of(tensor)) for tensor in work.tensors) > _MOST_WRITTEN_OUT and length > _SHORTEST:
        return partial
    results = in_float64(work, length, None)
    return Shortcut(length, 0, None, results, dict.fromkeys(results, Repetition()))


def _shortcuts(work: Workload, length: int) -> Iterator[Shortcut]:
    """Each shortcut that holds. Those that notice a lost end come first, which a repeated block does not."""
    short = _SHORTEST + length % _STEP
    forward = work._replace(backward=False)
    first, second = (in_float64(forward, size, Middle())["output"] for size in (short, short + _STEP))
    grown = [dim for dim, size in enumerate(first.shape) if size != second.shape[dim]]
    if len(grown) > 1:
        return
    signal_dim = grown[0] if grown else None
    # Times another input, so large a number is of either sign, and leaves nothing but rounding.
    alone = sum(tensor.is_float and work.axis in tensor.dims for tensor in work.tensors) == 1
    neutral = [*_NEUTRAL, _NEUTRAL_TO_SOFTMAX] if alone else _NEUTRAL
    for fill in (None, *neutral) if grown else (*neutral, None):
        if not _holding(forward, short, Middle(fill))[0]:
            continue
        whole_periods = fill is None and short % PERIOD == 0 and not _holding(forward, short + 2, Middle())[0]
        for signal_fill in (None, 0.0) if work.backward and grown else (None,):
            middle = Middle(fill, signal_fill, signal_dim)
            results, repetitions = _holding(work, short, middle)
            yield Shortcut(short, (length - short) // _STEP, middle, results, repetitions, whole_periods)


def _holding(work: Workload, short: int, middle: Middle) -> tuple[dict[str, Any], dict[str, Repetition]]:
    """The short call's results that predict those of a call one step longer."""
    try:
        first, second = (in_float64(work, size, middle) for size in (short, short + _STEP))
    except RuntimeError:  # the fill is outside the operator's domain
        return {}, {}
    if not work.backward and first["output"].numel() > 1 and first["output"].max() == first["output"].min():
        return {}, {}  # the fill alone decides it
    repetitions = {name: _repetition(first[name], second[name]) for name in first}
    held = {name: repetition for name, repetition in repetitions.items() if repetition is not None}
    return {name: first[name] for name in held}, held


def _repetition(first: Any, second: Any) -> Repetition | None:
    import torch

    grown = [dim for dim, size in enumerate(first.shape) if size != second.shape[dim]]
    if len(grown) > 1 or not first.isfinite().all():
        return None
    repetition, predicted = Repetition(), first
    if grown:
        dim, size = grown[0], first.shape[grown[0]]
        by = second.shape[dim] - size
        repetition = Repetition(dim, (size - by) // 2, by)
        if not 0 < by <= size:
            return None
        parts = (
            first.narrow(dim, 0, repetition.start + by),
            first.narrow(dim, repetition.start, size - repetition.start),
        )
        predicted = torch.cat(parts, dim)
    return repetition if torch.allclose(predicted, second, rtol=1e-10, atol=1e-12) else None
