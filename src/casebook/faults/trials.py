"""Tries one call at several values, and keeps what each try showed. Every search for an edge goes through here."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from casebook.runs.causes import Failure
from casebook.search import Rate, Search, search
from casebook.stack import Evidence, Outcome, Probe, Stack

Point = Mapping[str, Any]  # a value for each axis that is varied
Signature = Callable[[Outcome], bool]
Caller = Callable[..., Outcome]  # makes the call at a point, with options for `Stack.probe`

_GRID_LIMITS = (65_535, 65_536)


def is_wrong(outcome: Outcome) -> bool:
    return outcome.status == "wrong" and not outcome.get("undecided")


def is_wrong_or_crashed(outcome: Outcome) -> bool:
    return is_wrong(outcome) or outcome.status == "crashed"


def failure_of(outcome: Outcome) -> Failure | None:
    """How the stack failed in this probe, if it did."""
    if is_wrong(outcome):
        return "wrong result"
    return "crash" if outcome.status == "crashed" else "error" if outcome.stack_raised else None


def has_failed(outcome: Outcome) -> bool:
    return failure_of(outcome) is not None


def shows_fault(outcome: Outcome, signature: Signature) -> bool | None:
    """True if it shows the fault, False if it is right, and None if it does not tell."""
    if outcome.get("undecided"):
        return None
    if outcome.status not in ("skipped", "unsupported", "lost") and signature(outcome):
        return True
    return False if outcome.ok else None


class Attempt(NamedTuple):
    point: Point
    outcome: Outcome
    failed: bool | None


class Trials:
    """The one owner of what is known about a call, and of the time that is left for learning more."""

    def __init__(self, stack: Stack, call: Caller, signature: Signature, seconds: float = math.inf) -> None:
        self.stack, self.signature = stack, signature
        self.attempts: list[Attempt] = []
        self.ran_out_of_time = False
        self._call, self._deadline = call, time.monotonic() + seconds

    @property
    def outcomes(self) -> list[Outcome]:
        return [attempt.outcome for attempt in self.attempts]

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def add(self, point: Point, outcome: Outcome) -> bool | None:
        """Takes in an outcome that was had elsewhere."""
        self.attempts.append(Attempt(dict(point), outcome, shows_fault(outcome, self.signature)))
        return self.attempts[-1].failed

    def run(self, point: Point, fresh: bool = False, **options: Any) -> bool | None:
        """Makes the call. None if it gave no answer, or if the time is up. No probe outlasts the time."""
        if (left := self.seconds_left / self.stack.patience) <= 0:
            self.ran_out_of_time = True
            return None
        is_cut = left < self.stack.timeout
        outcome = self._call(
            point, **options, **{"fresh": True} if fresh else {}, **{"timeout": left} if is_cut else {}
        )
        if is_cut and outcome.status == "timed out":
            self.ran_out_of_time = True
            return None
        return self.add(point, outcome)

    def known(self, point: Point) -> Attempt | None:
        """The attempt that says most about a point: a failure is proof, but a pass may be luck."""
        tried = [attempt for attempt in self.attempts if attempt.point == point]
        return max(reversed(tried), key=lambda it: (bool(it.failed), it.failed is not None), default=None)

    def fails(self, point: Point, fresh: bool = False) -> bool | None:
        """Whether the call fails at a point. A point is tried again only for a fresh process."""
        return known.failed if not fresh and (known := self.known(point)) else self.run(point, fresh)

    def along(self, axis: str, held: Point) -> dict[Any, bool]:
        """Whether it failed, at each value of one axis that has given an answer with the others held."""
        points = [it.point for it in self.attempts if axis in it.point and {**held, axis: it.point[axis]} == it.point]
        known = filter(None, map(self.known, points))
        return {attempt.point[axis]: attempt.failed for attempt in known if attempt.failed is not None}

    def tiles(self, point: Point) -> int | None:
        """How many workgroups a launch had along one axis in a right call at this point, if that is a grid's limit."""
        right = [it.outcome for it in self.attempts if it.failed is False and point.items() <= it.point.items()]
        grids = [kernel.grid for outcome in right if outcome.activity for kernel in outcome.activity.kernels]
        return next((size for grid in grids for size in grid if size in _GRID_LIMITS), None)

    def edge(self, axis: str, values: Sequence[Any], held: Point, scan: bool = True, repeats: int = 1) -> "Edge":
        """Searches one axis for the first value that fails."""

        def test(value: Any, fresh: bool) -> bool | None:
            return (self.run if repeats > 1 else self.fails)({**held, axis: value}, fresh)

        return Edge(self, axis, search(values, test, scan=scan, repeats=repeats))


@dataclass(frozen=True)
class _Result:
    trials: Trials

    @property
    def evidence(self) -> Evidence:
        return self.trials.stack.evidence

    @property
    def outcomes(self) -> list[Outcome]:
        return self.trials.outcomes


@dataclass(frozen=True)
class Edge(_Result):
    axis: str
    search: Search
    # Probes one more value, on another stack or on the search's own.
    probe_at: Callable[[Any, Stack | None], Outcome] | None = field(default=None, repr=False, compare=False)

    @property
    def last_good(self) -> Any:
        return self.search.last_good

    @property
    def first_bad(self) -> Any:
        return self.search.first_bad

    @property
    def tiles(self) -> int | None:
        return self.trials.tiles({self.axis: self.last_good})

    @property
    def by_value(self) -> dict[str, Outcome]:
        """An outcome at each value, with sizes in order. Where one failed, it is the last, which a finding quotes."""
        ranked = sorted(self.trials.attempts, key=lambda attempt: (bool(attempt.failed), attempt.failed is not None))
        shown = {attempt.point[self.axis]: attempt.outcome for attempt in ranked}
        values = list(dict.fromkeys(attempt.point[self.axis] for attempt in self.trials.attempts))
        values = sorted(values) if all(isinstance(value, int) for value in values) else values
        return {value if isinstance(value, str) else self.spell(value): shown[value] for value in values}

    def spell(self, value: Any) -> str:
        return f"{self.axis} = {value:,}" if isinstance(value, int) else f"{self.axis} = {value}"


@dataclass(frozen=True)
class Repeats(_Result):
    @property
    def rate(self) -> Rate:
        results = [attempt.failed for attempt in self.trials.attempts]
        return Rate(results.count(True), len(results) - results.count(None))


@dataclass(frozen=True)
class Map:
    axes: dict[str, Sequence[Any]]  # the one that runs down, then the one that runs across
    outcomes: dict[tuple[Any, Any], Outcome]
    signature: Signature

    @property
    def failed(self) -> dict[tuple[Any, Any], bool | None]:
        """Whether the probe failed at each point. None where it gave no answer."""
        return {point: shows_fault(outcome, self.signature) for point, outcome in self.outcomes.items()}

    @property
    def summary(self) -> str:
        answers = list(self.failed.values())
        unknown = f", and {answers.count(None)} have no answer" if None in answers else ""
        return f"Of {len(answers)} points, {answers.count(True)} fail and {answers.count(False)} are right{unknown}."


def _trials_of(probe: Probe, on: Stack, signature: Signature, fixed: Point) -> Trials:
    def call(point: Point, /, **options: Any) -> Outcome:
        return on.probe(probe, **{**fixed, **options}, **point)

    return Trials(on, call, signature)


def find_edge(
    probe: Probe,
    axis: str,
    values: Sequence[Any],
    /,
    *,
    on: Stack,
    signature: Signature = is_wrong,
    scan: bool = True,
    repeats: int = 1,
    **fixed: Any,
) -> Edge:
    """The first of `values` at which `probe`, given it as its argument `axis`, shows the fault's signature."""
    edge = _trials_of(probe, on, signature, fixed).edge(axis, values, {}, scan, repeats)
    return Edge(edge.trials, axis, edge.search, lambda at, other: (other or on).probe(probe, **fixed, **{axis: at}))


def repeat(probe: Probe, times: int, /, *, on: Stack, signature: Signature = is_wrong, **fixed: Any) -> Repeats:
    """Run `probe(attempt=0)`, `probe(attempt=1)` and so on, for a fault that strikes in some runs only."""
    trials = _trials_of(probe, on, signature, fixed)
    for attempt in range(times):
        if trials.run({"attempt": attempt}) is None:
            break
    return Repeats(trials)


def find_map(
    probe: Probe, axes: dict[str, Sequence[Any]], /, *, on: Stack, signature: Signature = is_wrong, **fixed: Any
) -> Map:
    """Call `probe` at each pair of values of its two arguments `axes`."""
    if len(axes) != 2:
        raise ValueError(f"A map has two axes, not {len(axes)}.")
    (down, rows), (across, columns) = axes.items()
    outcomes = {(y, x): on.probe(probe, **fixed, **{down: y, across: x}) for y in rows for x in columns}
    return Map(axes, outcomes, signature)
