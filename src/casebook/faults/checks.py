"""Searches and repeats of a probe in a stack, and the verdicts that their outcomes earn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from casebook.runs.records import Boundary, Evidence, Verdict
from casebook.search import Rate, Search, machine_terms, search
from casebook.stack import Outcome, Probe, Stack

Signature = Callable[[Outcome], bool]
Measurements = dict[str, Any]  # numbers that a finding keeps beside its verdict, by name


def is_wrong(outcome: Outcome) -> bool:
    return outcome.status == "wrong" and not outcome.get("undecided")


def is_wrong_or_crashed(outcome: Outcome) -> bool:
    return is_wrong(outcome) or outcome.status == "crashed"


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    reason: str
    boundary: Boundary | None = None
    measurements: Measurements = field(default_factory=dict)

    def doubted(self, doubt: str) -> "Ruling":
        """Inconclusive, if there is a doubt."""
        return Ruling("inconclusive", f"{self.reason}, but {doubt}", None, self.measurements) if doubt else self


def _undecided(outcome: Outcome) -> Ruling:
    return Ruling("skipped" if outcome.status == "skipped" else "inconclusive", outcome.reason)


def shows_fault(outcome: Outcome, signature: Signature) -> bool | None:
    """True if it shows the fault, False if it is right, and None if it does not tell."""
    if outcome.get("undecided"):
        return None
    if outcome.status not in ("skipped", "unsupported", "lost") and signature(outcome):
        return True
    return False if outcome.ok else None


def failures_among(outcomes: Sequence[Outcome], signature: Signature) -> list[Outcome]:
    return [outcome for outcome in outcomes if shows_fault(outcome, signature)]


def rule_on(outcome: Outcome, signature: Signature) -> Ruling:
    failed = shows_fault(outcome, signature)
    if failed is None:
        return _undecided(outcome)
    numbers = outcome.value if isinstance(outcome.value, dict) else {}
    measurements = {name: value for name, value in numbers.items() if type(value) in (int, float)}
    if not failed:
        return Ruling("clean", outcome.reason, None, measurements)
    if outcome.again and not shows_fault(second := outcome.again(), signature):
        return Ruling("inconclusive", f"{outcome.reason}; but in a fresh process: {second.reason}", None, measurements)
    return Ruling("reproduced", outcome.reason, None, measurements)


@dataclass(frozen=True)
class Edge:
    axis: str
    evidence: Evidence
    search: Search
    outcomes: list[Outcome]
    signature: Signature
    values_tried: list[Any] = field(default_factory=list)  # one for each outcome
    # Probes one more value, on another stack or on the search's own.
    probe_at: Callable[[Any, Stack | None], Outcome] | None = field(default=None, repr=False, compare=False)

    @property
    def by_value(self) -> dict[str, Outcome]:
        """The first outcome at each value, with sizes in order."""
        tried = list(zip(self.values_tried, self.outcomes, strict=True))
        if all(isinstance(value, int) for value, _ in tried):
            tried.sort(key=lambda pair: pair[0])
        first: dict[str, Outcome] = {}
        for value, outcome in tried:
            first.setdefault(value if isinstance(value, str) else self._at(value), outcome)
        return first

    @property
    def last_good(self) -> Any:
        return self.search.last_good

    @property
    def first_bad(self) -> Any:
        return self.search.first_bad

    def ruling(self) -> Ruling:
        found = self.search
        failures = failures_among(self.outcomes, self.signature)
        obstacle = next((outcome for outcome in self.outcomes if shows_fault(outcome, self.signature) is None), None)
        measurements: Measurements = {"probes": len(self.outcomes)}
        if found.other_edges:
            measurements["other_edges"] = found.other_edges
        if not failures:
            if obstacle:
                ruling = _undecided(obstacle)
                where = "" if obstacle.status == "skipped" else f"at {self._at(found.trials[-1].value)}: "
                return Ruling(ruling.verdict, where + ruling.reason, None, measurements)
            count, last = len(found.trials), self._at(found.trials[-1].value)
            tried = {1: "the one value tried,", 2: "both values tried, up to"}.get(
                count, f"all {count} values tried, up to"
            )
            reason = f"right at {tried} {last}"
            return Ruling("clean", reason, None, measurements)
        symptom = failures[-1].reason
        if found.last_good is None and failures[-1].status == "crashed" and self.signature is is_wrong_or_crashed:
            return Ruling("inconclusive", f"even {self._at(found.first_bad)} fails: {symptom}", None, measurements)
        if found.rate and not found.exact:
            reason = f"it comes and goes, so no edge is exact. At {self._at(found.first_bad)}, {found.rate}"
            return Ruling("reproduced" if found.rate.failures else "inconclusive", reason, None, measurements)
        if not found.exact:
            # The fault stands if a fresh process showed it, though something else hid its edge.
            verdict: Verdict = "reproduced" if found.trials[-1].failed else "inconclusive"
            reason = f"fails at {self._at(found.first_bad)} ({symptom}), but the search was cut short"
            return Ruling(verdict, f"{reason}: {obstacle.reason}" if obstacle else reason, None, measurements)
        terms = machine_terms(found.last_good) if isinstance(found.last_good, int) else []
        good = "" if found.last_good is None else f"right at {self._at(found.last_good)}"
        good += f" ({', '.join(terms)})" if terms else ""
        reason = f"{good}{'; ' if good else ''}fails at {self._at(found.first_bad)}: {symptom}"
        reason += f". It comes and goes: {found.rate}" if found.rate else ""
        boundary = Boundary(axis=self.axis, last_good=found.last_good, first_bad=found.first_bad)
        return Ruling("reproduced", reason, boundary, measurements)

    def _at(self, value: Any) -> str:
        return f"{self.axis} = {value:,}" if isinstance(value, int) else f"{self.axis} = {value}"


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
    outcomes, tried = [], []

    def test(value: Any, fresh: bool) -> bool | None:
        tried.append(value)
        outcomes.append(on.probe(probe, fresh=fresh, **fixed, **{axis: value}))
        return shows_fault(outcomes[-1], signature)

    def probe_at(value: Any, stack: Stack | None) -> Outcome:
        return (stack or on).probe(probe, **fixed, **{axis: value})

    found = search(values, test, scan=scan, repeats=repeats)
    return Edge(axis, on.evidence, found, outcomes, signature, tried, probe_at)


@dataclass(frozen=True)
class Repeats:
    evidence: Evidence
    outcomes: list[Outcome]
    signature: Signature

    @property
    def rate(self) -> Rate:
        results = [shows_fault(outcome, self.signature) for outcome in self.outcomes]
        return Rate(results.count(True), len(results) - results.count(None))

    def ruling(self) -> Ruling:
        rate = self.rate
        measurements = {"failures": rate.failures, "runs": rate.runs, "interval": rate.interval}
        if rate.failures > 1:  # a worker is replaced after a failure, so the second was in another process
            return Ruling("reproduced", str(rate), None, measurements)
        if rate.failures:
            return Ruling("inconclusive", f"{rate}, and one failure is not confirmed", None, measurements)
        if rate.runs < len(self.outcomes):
            return _undecided(self.outcomes[-1])
        return Ruling("clean", str(rate), None, measurements)


def repeat(probe: Probe, times: int, /, *, on: Stack, signature: Signature = is_wrong, **fixed: Any) -> Repeats:
    """Run `probe(attempt=0)`, `probe(attempt=1)` and so on, for a fault that strikes in some runs only."""
    outcomes = []
    for attempt in range(times):
        outcomes.append(on.probe(probe, attempt=attempt, **fixed))
        if shows_fault(outcomes[-1], signature) is None:
            break
    return Repeats(on.evidence, outcomes, signature)


@dataclass(frozen=True)
class Map:
    axes: dict[str, Sequence[Any]]  # the one that runs down, then the one that runs across
    outcomes: dict[tuple[Any, Any], Outcome]
    signature: Signature

    @property
    def failed(self) -> dict[tuple[Any, Any], bool | None]:
        """None where the probe gave no answer."""
        return {point: shows_fault(outcome, self.signature) for point, outcome in self.outcomes.items()}

    @property
    def summary(self) -> str:
        answers = list(self.failed.values())
        unknown = f", and {answers.count(None)} have no answer" if None in answers else ""
        return f"Of {len(answers)} points, {answers.count(True)} fail and {answers.count(False)} are right{unknown}."


def find_map(
    probe: Probe, axes: dict[str, Sequence[Any]], /, *, on: Stack, signature: Signature = is_wrong, **fixed: Any
) -> Map:
    """Call `probe` at each pair of values of its two arguments `axes`."""
    if len(axes) != 2:
        raise ValueError(f"A map has two axes, not {len(axes)}.")
    (down, rows), (across, columns) = axes.items()
    outcomes = {(y, x): on.probe(probe, **fixed, **{down: y, across: x}) for y in rows for x in columns}
    return Map(axes, outcomes, signature)
