"""Finds out whether an edge lies on one axis or on the product of several, as where an offset overflows."""

import math

from casebook.hunt.trials import Sizes, Trials
from casebook.search import search
from casebook.watching.faults import AxisEdge, Product


def find_product(trials: Trials, edge: AxisEdge, settled: set[str]) -> Product | None:
    """The fault's sizes are those at the edge. Where there is a product, they become the smallest that reach it."""
    sizes, others = trials.fault.sizes, [axis for axis in edge.others if axis not in settled]
    factors = [axis for axis in others if sizes[axis] > 1 and _trade(trials, edge, axis, edge.axis)]
    longest = max([edge.axis, *factors], key=lambda axis: sizes[axis])
    factors += [axis for axis in others if sizes[axis] == 1 and _trade(trials, edge, longest, axis)]
    if not factors:
        return None
    axes = [axis for axis in sizes if axis in (edge.axis, *factors)]
    low, high = (size * math.prod(sizes[axis] for axis in factors) for size in (edge.last_good, edge.first_bad))
    # With all of it on one axis, the limit can be found to the element. Failing that, the longest has the finest steps.
    for start in ({**sizes, **dict.fromkeys(axes, 1)}, sizes):
        rest = math.prod(start[axis] for axis in axes if axis != longest)
        if closer := _close_in(trials, start, longest, rest, low, high):
            return Product(axes, *closer)
    return Product(axes, low, high)


def _trade(trials: Trials, edge: AxisEdge, halved: str, doubled: str) -> bool:
    """Whether both sides of the edge stay as they are when one axis is halved and another doubled."""
    good, bad = ({**edge.others, edge.axis: size} for size in (edge.last_good, edge.first_bad))
    good |= {halved: good[halved] // 2, doubled: good[doubled] * 2}
    bad |= {halved: math.ceil(bad[halved] / 2), doubled: bad[doubled] * 2}
    return bool(good[halved] and trials.fails(good) is False and trials.fails(bad))


def _close_in(trials: Trials, sizes: Sizes, axis: str, rest: int, low: int, high: int) -> tuple[int, int] | None:
    """The largest product that is right and the smallest that fails, by moving one axis while the `rest` stay."""
    lengths = range(max(low // rest, 1), math.ceil(high / rest) + 1)
    found = search(lengths, lambda length, fresh: trials.fails({**sizes, axis: length}, fresh), scan=False)
    if found.last_good is None:
        return None
    trials.keep({**sizes, axis: found.first_bad})
    return max(found.last_good * rest, low), min(found.first_bad * rest, high)
