"""Makes a failing call as small as it will go, one axis after another, and says what sort of edge each has.

`_Shrinker.sizes` are always sizes that were seen to fail, and only `_keep` changes them.
"""

import math
from dataclasses import dataclass, replace

from casebook.faults.trials import Trials
from casebook.hunt.edges import AxisEdge, Island, Product
from casebook.hunt.recipes import Sizes, dim_in_output, largest_tensor
from casebook.hunt.replay import SLOW_SECONDS, Replay
from casebook.search import search
from casebook.stack import Outcome
from casebook.terminal import progress
from casebook.worker.oracle.judgement import Judgement

SEARCH_SECONDS = 120.0  # by the clock, on an emulator too
_MOST_ISLANDS = 6
_FAR_PAST_THE_LIMIT = 12  # bounds
_PAST_VECTOR_WIDTHS = 64
_MORE_SEEDS = 100
_MOST_GROWN_ELEMENTS = 2**22


@dataclass(frozen=True)
class Shrunk:
    sizes: dict[str, int]  # the smallest that still fail
    judgement: Judgement  # at those sizes
    edges: list[AxisEdge]
    islands: list[Island]
    is_gradual: bool  # the error grows by degrees, as rounding does
    is_cut_short: bool  # the time ran out, so smaller sizes may fail too


def shrink(replay: Replay, failure: Outcome, seconds: float = SEARCH_SECONDS) -> Shrunk:
    """Find the smallest sizes that fail, and their edges. `failure` is the script's own call, made alone."""
    return _Shrinker(replay, failure, seconds).run()


class _Shrinker:
    def __init__(self, replay: Replay, failure: Outcome, seconds: float) -> None:
        self._replay, self._recipe, self._is_gradual = replay, replay.recipe, replay.alarm.kind == "lost precision"
        self._trials = Trials(replay.stack, replay.at, replay.shows_fault, seconds)
        self.sizes, self._judgement = dict(self._recipe["sizes"]), failure.value or Judgement()
        self._trials.add(self.sizes, replace(failure, seconds=0.0))  # its time was mostly that of a new process
        self._edges: list[AxisEdge] = []
        self._islands: list[Island] = []

    def run(self) -> Shrunk:
        settled: set[str] = set()  # the axes of products
        for axis in list(self.sizes):
            if axis in settled or self._trials.ran_out_of_time:
                continue
            if self.sizes[axis] > 1:
                progress(f"  reducing {axis} from {self.sizes[axis]:,}")
            edge = self._reduce(axis)
            edge = edge if self._is_gradual else self._explained(axis, edge, settled)
            if edge and edge.product:
                settled.update(edge.product.axes)
                self._edges = [earlier for earlier in self._edges if earlier.axis not in settled]
            self._edges += [edge] if edge else []
        edges = sorted(self._edges, key=lambda edge: (edge.product or edge).last_good == 1)  # those say least
        is_gradual = self._is_gradual and not self._starts_abruptly()
        return Shrunk(self.sizes, self._judgement, edges, self._islands, is_gradual, self._trials.ran_out_of_time)

    def _fails(self, sizes: Sizes, fresh: bool = False) -> bool | None:
        if self._is_refused(sizes) or not (self._trials.known(sizes) or self._can_make(sizes)):
            return None
        return self._trials.fails(sizes, fresh)

    def _keep(self, sizes: Sizes) -> None:
        failure = self._trials.known(sizes)
        assert failure and failure.failed
        self.sizes, self._judgement = {**self.sizes, **sizes}, failure.outcome.value or Judgement()

    def _held(self, axis: str) -> dict[str, int]:
        return {other: size for other, size in self.sizes.items() if other != axis}

    def _is_refused(self, sizes: Sizes) -> bool:
        """Whether the operator does not take these sizes, such as an image below its kernel's, or fails otherwise."""
        known = self._trials.known(sizes)
        return bool(known and known.failed is None and known.outcome.status in ("error", "skipped", "crashed", "wrong"))

    def _is_costly(self, sizes: Sizes) -> bool:
        """Whether a call that was tried is slow to repeat. A death costs a new worker."""
        known = self._trials.known(sizes)
        return known is not None and (not self._replay.alarm.returns or known.outcome.seconds > SLOW_SECONDS)

    def _can_make(self, sizes: Sizes) -> bool:
        """Whether these sizes can be tried. Saved values cannot be stretched, and a much larger call may not fit."""
        own = self._recipe["sizes"]
        if self._replay.alarm.values == "saved":
            return all(size <= own[axis] for axis, size in sizes.items())
        most = max(largest_tensor(self._recipe, own), largest_tensor(self._recipe, self.sizes) * 1.25)
        return largest_tensor(self._recipe, sizes) <= max(most, _MOST_GROWN_ELEMENTS)

    def _reduce(self, axis: str) -> AxisEdge | None:
        """Shrink one axis, and give its edge as closely as time allows. None if no smaller size is right."""
        held, largest_worth_trying = self._held(axis), self.sizes[axis]

        def fails(size: int, fresh: bool = False) -> bool | None:
            nonlocal largest_worth_trying
            sizes = {**held, axis: size}
            if size > largest_worth_trying and not self._trials.known(sizes):
                return None
            failed = self._fails(sizes, fresh)
            if failed and size < self.sizes[axis]:
                self._keep(sizes)
            if failed and self._is_costly(sizes):
                largest_worth_trying = min(largest_worth_trying, size)
            return False if self._is_refused(sizes) else failed  # so that the search goes on past it

        def fails_here_or_just_below(size: int, fresh: bool = False) -> bool | None:
            return fails(size, fresh) or (size > 1 and not fresh and fails(size - 1))

        if fails(1):
            return None
        test = fails
        # A bisection finds an edge, which need not be the first: tiles and kernel variants make islands.
        for _ in range(_MOST_ISLANDS):
            found = search(range(1, self.sizes[axis] + 1), test)
            if (bad := found.first_bad) is None or self._is_gradual:
                break
            below = [bad - 2, bad - 3, bad // 2, bad // 3, *(bad - tile for tile in (8, 16, 32, 64))]
            if (smaller := next((size for size in below if size >= 1 and fails(size)), None)) is None:
                break
            test = fails_here_or_just_below if smaller >= bad - 3 else test  # good and bad sizes alternate
        first_bad = self.sizes[axis]
        right = [size for size, failed in self._trials.along(axis, held).items() if not failed and size < first_bad]
        if not right:
            return None
        exact = found.exact and (found.last_good, found.first_bad) == (max(right), first_bad)
        tiles = self._trials.tiles({**held, axis: max(right)})
        return AxisEdge(axis, max(right), first_bad, held, exact, min(right), tiles=tiles)

    def _explained(self, axis: str, edge: AxisEdge | None, settled: set[str]) -> AxisEdge | None:
        """The edge, with what sort it is: a threshold, the start of an island, or the limit of a product."""
        if edge and self._fails_on_other_values({**edge.others, axis: edge.last_good}):
            if edge.last_good == 1 or self._fails_on_other_values({**edge.others, axis: edge.last_good // 2}):
                return None  # fewer values are only less likely to hold one that shows the fault
            edge = replace(edge, exact=False)
        edge = self._look_past(axis, edge)
        if not edge or any(island.axis == axis for island in self._islands):
            return edge
        return replace(edge, product=self._product(edge, settled))

    def _fails_on_other_values(self, sizes: Sizes) -> bool:
        """Whether sizes that were right fail with some other seed, as far as a moment's trying tells."""
        replay = self._replay
        if replay.alarm.values != "random" or not replay.alarm.returns or replay.rate or self._is_costly(sizes):
            return False
        other_seeds = Trials(replay.stack, replay.at, replay.shows_fault, self._trials.seconds_left)
        return bool(other_seeds.run(sizes, tries=_MORE_SEEDS, seconds=SLOW_SECONDS))

    def _look_past(self, axis: str, edge: AxisEdge | None) -> AxisEdge | None:
        """Tries larger sizes. With no edge the axis fails from its smallest size on, but may be right further up."""
        held, first_bad, own = self._held(axis), self.sizes[axis], self._recipe["sizes"]
        clear = first_bad + first_bad // 16  # where the values have a say, the edge itself is ragged
        # A round size, as only a partial tile may be at fault. Then far enough to pass a kernel that serves some sizes.
        roundest = max(2 ** (2 * own[axis] - 1).bit_length(), _PAST_VECTOR_WIDTHS)
        for size in (2 ** clear.bit_length(), roundest, 2 * roundest + 1) if edge else [roundest]:
            if self._fails({**held, axis: size}) is False:
                break
        larger = {size: failed for size, failed in self._trials.along(axis, held).items() if size > first_bad}
        right = [size for size, failed in larger.items() if not failed]
        if not right:
            return edge and replace(edge, fails_up_to=max(larger, default=None))
        # With the other axes at their edges, any change may pass by luck. So it must help the script's own call too.
        still_fails = False if edge else self._fails({**own, axis: max(right)})
        if max(right) <= clear or still_fails or not (island := self._island(axis, min(right))):
            return edge
        if still_fails is False or self._fails({**own, axis: island.right_again}) is False:
            self._islands.append(island)
        return edge

    def _island(self, axis: str, right: int) -> Island | None:
        held, first_bad = self._held(axis), self.sizes[axis]

        def is_right(size: int, fresh: bool) -> bool | None:
            failed = self._fails({**held, axis: size}, fresh)
            return None if failed is None else not failed

        found = search(range(first_bad, right + 1), is_right)
        if found.last_good is None or found.rate:  # the pass was luck
            return None
        last_bad, right = found.last_good, found.first_bad
        later = (size for size in (right + 1, right + 3, 2 * right + 1) if self._fails({**held, axis: size}))
        known = (size for size, failed in self._trials.along(axis, held).items() if failed and size > right)
        return Island(axis, first_bad, last_bad, right, next(later, None) or min(known, default=None))

    def _product(self, edge: AxisEdge, settled: set[str]) -> Product | None:
        """Whether the edge lies on the product of several axes, as where an offset overflows."""
        sizes, others = self.sizes, [axis for axis in edge.others if axis not in settled]
        factors = [axis for axis in others if sizes[axis] > 1 and self._trades(edge, axis, edge.axis)]
        longest = max([edge.axis, *factors], key=lambda axis: sizes[axis])
        factors += [axis for axis in others if sizes[axis] == 1 and self._trades(edge, longest, axis)]
        if not factors:
            return None
        axes = [axis for axis in sizes if axis in (edge.axis, *factors)]
        low, high = (size * math.prod(sizes[axis] for axis in factors) for size in (edge.last_good, edge.first_bad))
        # With all of it on one axis, the limit is found to the element. Else the longest has the finest steps.
        for start in ({**sizes, **dict.fromkeys(axes, 1)}, sizes):
            rest = math.prod(start[axis] for axis in axes if axis != longest)
            if closer := self._close_in(start, longest, range(max(low // rest, 1), math.ceil(high / rest) + 1)):
                return Product(axes, max(closer[0] * rest, low), min(closer[1] * rest, high))
        return Product(axes, low, high)

    def _trades(self, edge: AxisEdge, halved: str, doubled: str) -> bool:
        """Whether both sides of the edge stay as they are when one axis is halved and another doubled."""
        good, bad = ({**edge.others, edge.axis: size} for size in (edge.last_good, edge.first_bad))
        good |= {halved: good[halved] // 2, doubled: good[doubled] * 2}
        bad |= {halved: math.ceil(bad[halved] / 2), doubled: bad[doubled] * 2}
        return bool(good[halved] and self._fails(good) is False and self._fails(bad))

    def _close_in(self, sizes: Sizes, axis: str, lengths: range) -> tuple[int, int] | None:
        """The last right length and the first that fails, which is kept."""
        found = search(lengths, lambda length, fresh: self._fails({**sizes, axis: length}, fresh), scan=False)
        if found.last_good is None:
            return None
        self._keep({**sizes, axis: found.first_bad})
        return found.last_good, found.first_bad

    def _starts_abruptly(self) -> bool:
        """Rounding piles up along a sum, so at its smallest failing size it is widespread and barely past the limit."""
        judgement, recipe = self._judgement, self._recipe
        far_off = judgement["worst_ratio"] > _FAR_PAST_THE_LIMIT
        if far_off and judgement["error"] > 0.1:
            return True
        # More rows make no sum longer, so an error that begins at some row and spares those before it is no rounding.
        begins_at_a_row = any(
            edge.last_good > 1 and edge.axis in recipe["cuts"] and dim_in_output(recipe, judgement, edge.axis) >= 0
            for edge in self._edges
        )
        return begins_at_a_row and (far_off or judgement["kind"] == "wrong result")
