"""Tells a threshold, past which every size fails, from an island, past which a size is right again."""

from dataclasses import replace

from casebook.hunt.trials import Sizes, Trials
from casebook.search import search
from casebook.watching.faults import AxisEdge, Island

_PAST_VECTOR_WIDTHS = 64


def look_past_edge(trials: Trials, axis: str, edge: AxisEdge | None) -> AxisEdge | None:
    """Gives the edge with what is known of a threshold, and adds an island to the fault's.

    With no edge the axis fails from its smallest size on, and yet may be right at a larger one.
    """
    fault = trials.fault
    assert fault.recipe
    held = {other: size for other, size in fault.sizes.items() if other != axis}
    first_bad, own = fault.sizes[axis], fault.recipe["sizes"][axis]
    clear = first_bad + first_bad // 16  # where the values have a say, the edge itself is ragged
    # A round size, as only a partial tile may be at fault. Then far enough to pass a kernel that serves some sizes.
    roundest = max(2 ** (2 * own - 1).bit_length(), _PAST_VECTOR_WIDTHS)
    for size in (2 ** clear.bit_length(), roundest, 2 * roundest + 1) if edge else [roundest]:
        if trials.fails({**held, axis: size}) is False:
            break
    larger = {size: failed for size, failed in trials.along(axis, held).items() if size > first_bad}
    right = [size for size, failed in larger.items() if not failed]
    if not right:
        return edge and replace(edge, fails_up_to=max(larger, default=None))
    # With the other axes at their edges, any change may pass by luck. So it must help the script's own call too.
    still_fails = False if edge else trials.fails({**fault.recipe["sizes"], axis: max(right)})
    if max(right) <= clear or still_fails or not (island := _island(trials, axis, held, first_bad, min(right))):
        return edge
    if still_fails is False or trials.fails({**fault.recipe["sizes"], axis: island.right_again}) is False:
        fault.islands.append(island)
    return edge


def _island(trials: Trials, axis: str, held: Sizes, first_bad: int, right: int) -> Island | None:
    def is_right(size: int, fresh: bool) -> bool | None:
        failed = trials.fails({**held, axis: size}, fresh)
        return None if failed is None else not failed

    found = search(range(first_bad, right + 1), is_right)
    if found.last_good is None or found.rate:  # the pass was luck
        return None
    last_bad, right = found.last_good, found.first_bad
    later = (size for size in (right + 1, right + 3, 2 * right + 1) if trials.fails({**held, axis: size}))
    known = (size for size, failed in trials.along(axis, held).items() if failed and size > right)
    return Island(axis, first_bad, last_bad, right, next(later, None) or min(known, default=None))
