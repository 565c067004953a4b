"""Finds where good turns to bad along one axis. It knows only that a value passes, fails, or cannot be tried."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import NormalDist
from typing import Any, Literal

Phase = Literal["scan", "bisect", "confirm"]
# Given a value and whether it must run in a fresh process: True if it fails, None if there is no telling.
Test = Callable[[Any, bool], bool | None]

FLAKY_REPEATS = 12
_DOUBTFUL_CONFIRMATIONS = 3
_MOST_BISECTIONS = 3
_MOST_REPEATS = 60


@dataclass(frozen=True)
class Rate:
    failures: int
    runs: int

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which stays honest at 0 and at 100%."""
        if not self.runs:
            return 0.0, 1.0
        z, share = NormalDist().inv_cdf(0.975), self.failures / self.runs
        centre = share + z * z / (2 * self.runs)
        spread = z * math.sqrt(share * (1 - share) / self.runs + z * z / (4 * self.runs**2))
        scale = 1 + z * z / self.runs
        return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.failures} of {self.runs} runs failed (95% interval: {low:.0%} to {high:.0%})"


def runs_to_rule_out(rate: float, confidence: float = 0.95) -> int:
    """How many clean runs in a row make a fault that strikes at this rate unlikely."""
    return 1 if rate >= 1 else math.ceil(math.log(1 - confidence) / math.log(1 - rate))


@dataclass(frozen=True)
class Trial:
    value: Any
    failed: bool | None
    phase: Phase


@dataclass
class Search:
    trials: list[Trial] = field(default_factory=list)
    last_good: Any = None  # None if even the first value fails
    first_bad: Any = None  # None if no value fails
    exact: bool = False  # the two are neighbours, and each did the same again in a fresh process
    other_edges: list[tuple[Any, Any]] = field(default_factory=list)  # later changes, either way, as seen by the scan
    rate: Rate | None = None  # on the bad side, where a confirmation disagreed


def search(values: Sequence[Any], test: Test, *, scan: bool = True, repeats: int = 1, seed: int = 0) -> Search:
    """Scan, bisect the first good-to-bad edge, and confirm both sides.

    Without `scan` only the two ends are tried first. A value fails if any of `repeats` tries does.
    Where a confirmation disagrees, the fault comes and goes, and the bisection is done again with more tries.
    """
    result = Search()

    def attempt(index: int, phase: Phase) -> bool | None:
        for _ in range(repeats):
            failed = test(values[index], phase == "confirm" or result.rate is not None)
            if failed is not False:
                break
        result.trials.append(Trial(values[index], failed, phase))
        return failed

    seen: dict[int, bool] = {}
    for index in _scan_points(values, seed) if scan else sorted({0, len(values) - 1}):
        if (failed := attempt(index, "scan")) is None:
            break  # larger values would only hang or run out of memory as well
        seen[index] = failed
    bad = next((index for index, failed in seen.items() if failed), None)
    if bad is None:
        return result
    result.other_edges = [(values[a], values[b]) for a, b in pairwise(seen) if a >= bad and seen[a] != seen[b]]

    good = max((index for index in seen if index < bad), default=-1)
    # Later passes are a band, or a fault that comes and goes. Only more tries tell which.
    confirmations = _DOUBTFUL_CONFIRMATIONS if result.other_edges else 1
    for _ in range(_MOST_BISECTIONS):
        guesses = _round_guesses(values, good, bad)
        while bad - good > 1:
            middle = next((guess for guess in guesses if good < guess < bad), (good + bad) // 2)
            if (failed := attempt(middle, "bisect")) is None:
                break
            good, bad = (good, middle) if failed else (middle, bad)
        result.last_good, result.first_bad = values[good] if good >= 0 else None, values[bad]

        for _ in range(confirmations):
            good_fails = good >= 0 and attempt(good, "confirm")
            bad_fails = attempt(bad, "confirm")
            if not (agrees := good_fails is False and bool(bad_fails)):
                break
        result.exact = agrees and bad - good == 1
        if not (good_fails or bad_fails is False):
            break
        # A failure is proof, but a pass may be luck. So forget the passes, and repeat as often as the rate asks.
        good, bad, confirmations = -1, good if good_fails else bad, 1
        result.rate = _rate_at(values[bad], test)
        if not result.rate.failures:
            break
        repeats = max(repeats, min(runs_to_rule_out(result.rate.interval[0], 0.999), _MOST_REPEATS))
    return result


def _rate_at(value: Any, test: Test) -> Rate:
    """A rare fault gets more tries, as none at all would end the search."""
    tries = [test(value, True) for _ in range(FLAKY_REPEATS)]
    while not any(tries) and None not in tries and len(tries) < 3 * FLAKY_REPEATS:
        tries.append(test(value, True))
    return Rate(tries.count(True), len(tries) - tries.count(None))


def _first_size(values: Sequence[Any]) -> int:
    """The size that the first value stands for: a range's start, or else 1."""
    return values.start if isinstance(values, range) and values.step == 1 and values.start > 0 else 1


def _round_guesses(values: Sequence[Any], good: int, bad: int) -> list[int]:
    """The places around a power of two, where most real edges lie. Two probes there often save twenty."""
    first = _first_size(values)
    power = 2 ** ((bad + first).bit_length() - 1) - first
    return [power, power + 1, power - 1] if bad - good > 32 else []


def _scan_points(values: Sequence[Any], seed: int) -> list[int]:
    """Both ends, one point at or beside each power of two, and a few at random."""
    count = len(values)
    first = _first_size(values)
    # Kernels like round sizes, so take turns: 2^k, one over, one under.
    sizes = [2**power + (0, 0, 1, -1)[power % 4] for power in range((first + count).bit_length())]
    draw = random.Random(seed)
    points = {0, count - 1, *(size - first for size in sizes), *(int(count ** draw.random()) for _ in range(2))}
    return sorted(point for point in points | {draw.randrange(count)} if 0 <= point < count)


def changes(count: int, state: Callable[[int], Any]) -> list[tuple[int, int]] | None:
    """Bisect positions 0 to count - 1 for the last that is as the first, and the first that is not.

    Where both ends agree, the positions between are tried until one differs. A second pair then says where the state
    came back. A position whose state is None is stepped over, so a pair need not be neighbours. The list is empty if
    nothing changed, and None if fewer than two could be decided.
    """
    known: dict[int, Any] = {}

    def decided(order: Iterable[int]) -> Iterator[int]:
        for position in order:
            if position not in known:
                known[position] = state(position)
            if known[position] is not None:
                yield position

    def narrowed(same: int, other: int) -> tuple[int, int]:
        """The two positions between these at which the state of `same` ends."""
        while (middle := next(decided(_halving_order(*sorted((same, other)))), None)) is not None:
            same, other = (middle, other) if known[middle] == known[same] else (same, middle)
        return min(same, other), max(same, other)

    first, last = next(decided(range(count)), None), next(decided(reversed(range(count))), None)
    if first is None or last is None or first == last:
        return None
    if known[first] != known[last]:
        return [narrowed(first, last)]
    odd = next((position for position in decided(_halving_order(first, last)) if known[position] != known[first]), None)
    return [] if odd is None else [narrowed(first, odd), narrowed(last, odd)]


def _halving_order(low: int, high: int) -> Iterator[int]:
    """Every position between two: the middle, then the middles of the two halves, and so on."""
    gaps = [(low, high)]
    for start, end in gaps:
        if end - start > 1:
            yield (middle := (start + end) // 2)
            gaps += [(start, middle), (middle, end)]


def machine_terms(size: int, bytes_each: int | None = None, tiles: int | None = None) -> list[str]:
    """The ways in which a size is round to a computer, which hint at the limit behind it.

    Any power of two can be read as tiles, so pass their number only where a launch or a case shows it.
    """
    terms = []
    if size >= 256 and size & (size - 1) == 0:
        terms.append(f"2^{size.bit_length() - 1}")
    elif size >= 255 and size & (size + 1) == 0:
        terms.append(f"2^{size.bit_length()} - 1")
    if tiles and size > tiles and size % tiles == 0:
        terms.append(f"{tiles:,} tiles of {size // tiles}")
    if bytes_each:
        for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
            if size * bytes_each >= unit:
                return [*terms, f"{size * bytes_each / unit:.4g} {name}"]
    return terms
