"""Makes a failing call as small as it will go, one axis after another, and notes the edge on each."""

import time

from casebook.hunt.replaying import SLOW_SECONDS, Replayer
from casebook.search import search
from casebook.terminal import progress
from casebook.watching.faults import AxisEdge, Fault, dim_in_output
from casebook.worker.hunt.messages import Verdict

_SEARCH_SECONDS = 180.0
_MOST_ISLANDS = 6
_FAR_PAST_THE_LIMIT = 12  # bounds


def shrink(replayer: Replayer) -> None:
    """Sets the fault's smallest `sizes`, its `verdict` at those sizes, and its `edges`."""
    fault, seconds = replayer.fault, _SEARCH_SECONDS * replayer.stack.patience
    deadline = time.monotonic() + seconds
    for axis, size in list(fault.sizes.items()):
        if size > 1:
            progress(f"  reducing {axis} from {size:,}")
            if edge := _AxisSearch(replayer, axis, deadline).run():
                fault.edges.append(edge)
    fault.shrunk = True
    fault.edges.sort(key=lambda edge: edge.last_good == 1)  # an axis of one has no layout, so that says little
    if time.monotonic() > deadline:
        fault.remarks.append(f"The search was stopped after {seconds:g} s, so smaller sizes may fail too.")
    if fault.kind == "lost precision" and _starts_abruptly(fault):
        fault.kind = "wrong result"


def _starts_abruptly(fault: Fault) -> bool:
    """Rounding piles up along a sum, so at its smallest failing size it is widespread and barely past the limit."""
    assert fault.recipe
    far_off = fault.verdict["worst_ratio"] > _FAR_PAST_THE_LIMIT
    if far_off and fault.verdict["error"] > 0.1:
        return True
    # More rows make no sum longer, so an error that begins at some row and spares those before it is no rounding.
    begins_at_a_row = any(
        edge.last_good > 1 and edge.axis in fault.recipe["cuts"] and dim_in_output(fault, edge.axis) >= 0
        for edge in fault.edges
    )
    return begins_at_a_row and (far_off or fault.verdict["kind"] == "wrong result")


class _AxisSearch:
    """Reduces one axis of a fault, with the others held. The fault always keeps the smallest size seen to fail."""

    def __init__(self, replayer: Replayer, axis: str, deadline: float) -> None:
        self._replayer, self._fault, self._axis, self._deadline = replayer, replayer.fault, axis, deadline
        self._held = {other: size for other, size in self._fault.sizes.items() if other != axis}
        self._largest_worth_trying = self._fault.sizes[axis]
        self._failed_at: dict[int, bool | None] = {self._fault.sizes[axis]: True}
        self._refused: set[int] = set()  # sizes that the operator does not take, such as an image below its kernel's

    def run(self) -> AxisEdge | None:
        """None if no size is right."""
        if self._fails(1):
            return None
        fails = self._fails
        # A bisection finds an edge, which need not be the first: tiles and kernel variants make islands.
        for _ in range(_MOST_ISLANDS):
            found = search(range(1, self._fault.sizes[self._axis] + 1), fails)
            smaller = self._failure_below(found.first_bad)
            if smaller is None:
                break
            if smaller >= found.first_bad - 3:  # good and bad sizes alternate
                fails = self._fails_here_or_just_below
        if found.last_good is None or found.last_good in self._refused:
            return None
        right = [size for size, failed in self._failed_at.items() if failed is False and size not in self._refused]
        return AxisEdge(self._axis, found.last_good, found.first_bad, self._held, found.exact, min(right))

    def _failure_below(self, first_bad: int | None) -> int | None:
        if first_bad is None or self._fault.kind == "lost precision":
            return None
        nearby = [first_bad - 2, first_bad - 3, first_bad // 2, first_bad // 3]
        a_tile_less = [first_bad - tile for tile in (8, 16, 32, 64)]
        return next((size for size in nearby + a_tile_less if size >= 1 and self._fails(size)), None)

    def _fails_here_or_just_below(self, size: int, fresh: bool = False) -> bool | None:
        return self._fails(size, fresh) or (size > 1 and not fresh and self._fails(size - 1))

    def _fails(self, size: int, fresh: bool = False) -> bool | None:
        """None if it was not tried, or gave no answer. `fresh` asks for a new process, whatever is known already."""
        if size in self._failed_at and not fresh:
            return self._failed_at[size]
        if size > self._largest_worth_trying or time.monotonic() > self._deadline:
            return None
        if size in self._refused:
            return False
        outcome = self._replayer.replay({"sizes": {**self._held, self._axis: size}}, fresh)
        failed = self._replayer.shows_fault(outcome)
        if failed is None and outcome.status in ("error", "skipped", "crashed"):
            self._refused.add(size)
            failed = False
        if failed and size < self._fault.sizes[self._axis]:
            self._fault.sizes[self._axis], self._fault.verdict = size, outcome.value or Verdict()
        if failed and (outcome.seconds > SLOW_SECONDS or not self._fault.returns):  # a death costs a new worker
            self._largest_worth_trying = min(self._largest_worth_trying, size)
        self._failed_at[size] = self._failed_at.get(size) or failed  # a failure is proof, but a pass may be luck
        return failed
