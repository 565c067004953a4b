"""Makes a failing call as small as it will go, one axis after another, and notes the edge on each."""

from dataclasses import replace

from casebook.hunt.islands import look_past_edge
from casebook.hunt.products import find_product
from casebook.hunt.replaying import Replayer
from casebook.hunt.trials import Trials
from casebook.search import search
from casebook.terminal import progress
from casebook.watching.faults import AxisEdge, Fault, dim_in_output

_SEARCH_SECONDS = 120.0
_MOST_ISLANDS = 6
_FAR_PAST_THE_LIMIT = 12  # bounds


def shrink(replayer: Replayer) -> None:
    """Sets the fault's smallest `sizes`, its `verdict` at those sizes, its `edges` and its `islands`."""
    fault, seconds = replayer.fault, _SEARCH_SECONDS * replayer.stack.patience
    trials, settled = Trials(replayer, seconds), set[str]()
    for axis in list(fault.sizes):
        if axis in settled or trials.is_late:
            continue
        if fault.sizes[axis] > 1:
            progress(f"  reducing {axis} from {fault.sizes[axis]:,}")
        edge = _AxisSearch(trials, axis).run()
        if fault.kind != "lost precision":
            edge = _explained(trials, axis, edge, settled)
        fault.edges += [edge] if edge else []
    fault.shrunk = True
    fault.edges.sort(key=lambda edge: (edge.product or edge).last_good == 1)  # an axis of one has no layout
    if trials.is_late:
        fault.remarks.append(f"The search was stopped after {seconds:g} s, so smaller sizes may fail too.")
    if fault.kind == "lost precision" and _starts_abruptly(fault):
        fault.kind = "wrong result"


def _explained(trials: Trials, axis: str, edge: AxisEdge | None, settled: set[str]) -> AxisEdge | None:
    """The edge, with what sort it is. The other axes of a product are added to `settled`, and lose their own edges."""
    fault = trials.fault
    if edge and trials.fails_on_other_values({**edge.others, axis: edge.last_good}):
        if edge.last_good == 1 or trials.fails_on_other_values({**edge.others, axis: edge.last_good // 2}):
            return None  # fewer values are only less likely to hold one that shows the fault
        edge = replace(edge, exact=False)
    edge = look_past_edge(trials, axis, edge)
    has_island = any(island.axis == axis for island in fault.islands)
    if edge and not has_island and (product := find_product(trials, edge, settled)):
        settled.update(product.axes)
        fault.edges = [earlier for earlier in fault.edges if earlier.axis not in product.axes]
        return replace(edge, product=product)
    return edge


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

    def __init__(self, trials: Trials, axis: str) -> None:
        self._trials, self._fault, self._axis = trials, trials.fault, axis
        self._held = {other: size for other, size in self._fault.sizes.items() if other != axis}
        self._largest_worth_trying = self._fault.sizes[axis]

    def run(self) -> AxisEdge | None:
        """None if no smaller size is right. When time runs out, the edge is as close as it has come."""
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
        first_bad = self._fault.sizes[self._axis]
        known = self._trials.along(self._axis, self._held)
        right = [size for size, failed in known.items() if not failed and size < first_bad]
        if not right:
            return None
        exact = found.exact and (found.last_good, found.first_bad) == (max(right), first_bad)
        return AxisEdge(self._axis, max(right), first_bad, self._held, exact, min(right))

    def _failure_below(self, first_bad: int | None) -> int | None:
        if first_bad is None or self._fault.kind == "lost precision":
            return None
        nearby = [first_bad - 2, first_bad - 3, first_bad // 2, first_bad // 3]
        a_tile_less = [first_bad - tile for tile in (8, 16, 32, 64)]
        return next((size for size in nearby + a_tile_less if size >= 1 and self._fails(size)), None)

    def _fails_here_or_just_below(self, size: int, fresh: bool = False) -> bool | None:
        return self._fails(size, fresh) or (size > 1 and not fresh and self._fails(size - 1))

    def _fails(self, size: int, fresh: bool = False) -> bool | None:
        """A size that the operator does not take counts as right, so that the search goes on past it."""
        sizes = {**self._held, self._axis: size}
        if size > self._largest_worth_trying and not self._trials.knows(sizes):
            return None
        failed = self._trials.fails(sizes, fresh)
        if failed and size < self._fault.sizes[self._axis]:
            self._trials.keep(sizes)
        if failed and self._trials.is_costly(sizes):
            self._largest_worth_trying = min(self._largest_worth_trying, size)
        return False if self._trials.is_refused(sizes) else failed
