"""Tries a fault's call at other sizes, remembers each answer, and stops when the time for that is up."""

import time
from typing import NamedTuple

from casebook.hunt.replaying import SLOW_SECONDS, Replayer
from casebook.watching.faults import largest_tensor
from casebook.worker.oracle.judgement import Judgement

Sizes = dict[str, int]
_GRACE_SECONDS = 10.0  # for a replay that begins just in time
_MORE_SEEDS = 100
_MOST_GROWN_ELEMENTS = 2**22


class _Answer(NamedTuple):
    failed: bool | None
    refused: bool = False  # the operator does not take these sizes, such as an image below its kernel's
    seconds: float = 0.0
    verdict: Judgement | None = None


class Trials:
    def __init__(self, replayer: Replayer, seconds: float) -> None:
        self.fault, self._replayer = replayer.fault, replayer
        self._deadline = time.monotonic() + seconds
        self._answers = {_key(self.fault.sizes): _Answer(True, verdict=self.fault.verdict)}

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def fails(self, sizes: Sizes, fresh: bool = False) -> bool | None:
        """None if it was not tried, or gave no answer. `fresh` asks for a new process, whatever is known already."""
        known = self._answers.get(_key(sizes))
        if known and (known.refused or not fresh):
            return known.failed
        if self.is_late or not self._can_make(sizes):
            return None
        stack = self._replayer.stack
        timeout = min((self._deadline - time.monotonic()) / stack.patience + _GRACE_SECONDS, stack.timeout)
        outcome = self._replayer.replay({"sizes": sizes}, fresh, timeout=timeout)
        failed = self._replayer.shows_fault(outcome)
        if not (known and (known.failed or failed is None)):  # a failure is proof, but a pass may be luck
            refused = failed is None and outcome.status in ("error", "skipped", "crashed")
            self._answers[_key(sizes)] = _Answer(failed, refused, outcome.seconds, outcome.value)
        return failed

    def fails_on_other_values(self, sizes: Sizes) -> bool:
        """Whether sizes that were right fail with some other seed, as far as a moment's trying tells."""
        if self.is_late or self.fault.values in ("saved", "constant") or not self.fault.returns or self.fault.rate:
            return False
        if self.knows(sizes) and self.is_costly(sizes):
            return False
        outcome = self._replayer.replay({"sizes": sizes}, tries=_MORE_SEEDS, seconds=SLOW_SECONDS)
        return bool(self._replayer.shows_fault(outcome))

    def knows(self, sizes: Sizes) -> bool:
        return _key(sizes) in self._answers

    def is_refused(self, sizes: Sizes) -> bool:
        return self.knows(sizes) and self._answers[_key(sizes)].refused

    def is_costly(self, sizes: Sizes) -> bool:
        """Of sizes that were tried. A death costs a new worker."""
        return self._answers[_key(sizes)].seconds > SLOW_SECONDS or not self.fault.returns

    def along(self, axis: str, held: Sizes) -> dict[int, bool]:
        """Whether it failed, for each size of one axis that has given an answer with the others held."""
        answers = [(dict(key), answer.failed) for key, answer in self._answers.items()]
        return {sizes[axis]: failed for sizes, failed in answers if failed is not None and sizes | held == sizes}

    def keep(self, sizes: Sizes) -> None:
        """Make these, which were seen to fail, the fault's smallest."""
        self.fault.sizes, self.fault.verdict = (
            self.fault.sizes | sizes,
            self._answers[_key(sizes)].verdict or Judgement(),
        )

    def _can_make(self, sizes: Sizes) -> bool:
        """The script's own values cannot be stretched, and a call much larger than its own may not fit in memory."""
        recipe = self._replayer.recipe
        if self.fault.values == "saved":
            return all(size <= recipe["sizes"][axis] for axis, size in sizes.items())
        elements, own = largest_tensor(recipe, sizes), largest_tensor(recipe, recipe["sizes"])
        reached = largest_tensor(recipe, self.fault.sizes)
        return elements <= max(own, _MOST_GROWN_ELEMENTS, reached * 1.25)


def _key(sizes: Sizes) -> frozenset[tuple[str, int]]:
    return frozenset(sizes.items())
