"""Turns outcomes into a verdict. Every fault and every pass comes through here, and so meets the emulator's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from casebook.cases import Case
from casebook.faults import safeguards
from casebook.faults.trials import Edge, Repeats, Signature, failure_of, is_wrong, is_wrong_or_crashed, shows_fault
from casebook.runs.causes import FAILURES, Cause
from casebook.runs.records import Boundary, Verdict
from casebook.search import machine_terms
from casebook.stack import Evidence, Outcome, Status

Measurements = dict[str, Any]  # numbers that a finding keeps beside its verdict, by name

_CAUSES: dict[Status, Cause] = {
    "wrong": "too close to call",
    "error": "exception",
    "timed out": "time-out",
    "out of memory": "out of memory",
    "skipped": "unavailable",
    "unsupported": "unsupported",
    "lost": "lost link",
}


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    reason: str
    cause: Cause | None = None  # of one that is inconclusive or skipped
    boundary: Boundary | None = None
    measurements: Measurements = field(default_factory=dict)

    def doubted(self, doubt: str) -> "Ruling":
        """Inconclusive, if there is a doubt."""
        cause: Cause = "unconfirmed" if self.verdict == "reproduced" or self.cause in FAILURES else "out of reach"
        return Ruling("inconclusive", f"{self.reason}, but {doubt}", cause, None, self.measurements) if doubt else self


def rule_on_fault(
    reason: str, failure: Outcome, controls: Sequence[Outcome], boundary: Boundary | None = None
) -> Ruling:
    """Rule on a failure that a fresh process has shown. `controls` are the same work where no fault is expected."""
    return Ruling("reproduced", reason, None, boundary).doubted(safeguards.doubt_about_fault(failure, controls))


def rule_on_obstacle(outcome: Outcome, controls: Sequence[Outcome] = (), where: str = "") -> Ruling:
    """Rule on an outcome that is neither right nor the fault that is sought. The stack may still have failed."""
    if outcome.status == "skipped":
        return Ruling("skipped", outcome.reason, "unavailable")
    if not (failure := failure_of(outcome)):
        return Ruling("inconclusive", where + outcome.reason, _CAUSES.get(outcome.status, "too close to call"))
    ruling = Ruling("inconclusive", where + outcome.reason, failure)
    if failure == "wrong result" and outcome.again and not is_wrong(second := outcome.again()):
        return ruling.doubted(f"in a fresh process: {second.reason}")
    return ruling.doubted(safeguards.doubt_about_fault(outcome, controls))


def rule_on(
    result: Outcome | Edge | Repeats,
    signature: Signature = is_wrong,
    controls: Sequence[Outcome] = (),
    case: Case | None = None,
) -> Ruling:
    """The verdict that a result earns. A search and a repeat bring their own signature."""
    outcomes = [result] if isinstance(result, Outcome) else result.outcomes
    measurements: Measurements
    if isinstance(result, Outcome):
        numbers = result.value if isinstance(result.value, dict) else {}
        measurements = {name: value for name, value in numbers.items() if type(value) in (int, float)}
        ruling = _rule_on_outcome(result, signature, controls)
    elif isinstance(result, Edge):
        others = result.search.other_edges
        measurements = {"probes": len(outcomes), **({"other_edges": others} if others else {})}
        ruling = _rule_on_edge(result, controls)
    else:
        measurements = {"failures": result.rate.failures, "runs": result.rate.runs, "interval": result.rate.interval}
        ruling = _rule_on_repeats(result, controls)
    if ruling.verdict == "clean":
        ruling = ruling.doubted(safeguards.doubt_about_pass(outcomes, case, repeated=isinstance(result, Repeats)))
    return replace(ruling, measurements=measurements)


def rule_on_claim(
    verdict: Verdict,
    reason: str,
    evidence: Evidence,
    outcomes: Sequence[Outcome],
    controls: Sequence[Outcome],
    case: Case,
) -> Ruling:
    """Rule on a verdict that a notebook drew from these probes, some of which may only have made a reference."""
    if verdict == "skipped":
        return Ruling(verdict, reason, "unavailable")
    unanswered = [outcome for outcome in outcomes if not outcome.finished and outcome.status != "skipped"]
    if verdict == "inconclusive":
        causes = [rule_on_obstacle(outcome, controls).cause for outcome in unanswered]
        return Ruling(verdict, reason, min(causes, key=lambda it: it not in FAILURES, default="too close to call"))
    ruling = Ruling(verdict, reason)
    if evidence != "emulated":
        return ruling
    if not outcomes:
        return ruling.doubted("no probe ran on the emulator")
    if stopped := next((it for it in unanswered if it.status in ("unsupported", "timed out")), None):
        return replace(ruling.doubted(stopped.reason), cause=_CAUSES[stopped.status])
    doubts = [
        safeguards.doubt_about_pass([it], case) if verdict == "clean" else safeguards.doubt_about_fault(it, controls)
        for it in outcomes
    ]
    return ruling.doubted(safeguards.doubt_about_times(outcomes) or (doubts[0] if all(doubts) else ""))


def _rule_on_outcome(outcome: Outcome, signature: Signature, controls: Sequence[Outcome]) -> Ruling:
    failed = shows_fault(outcome, signature)
    if failed is None:
        return rule_on_obstacle(outcome, controls)
    if not failed:
        return Ruling("clean", outcome.reason)
    if outcome.again and not shows_fault(second := outcome.again(), signature):
        return rule_on_unconfirmed(f"{outcome.reason}; but in a fresh process: {second.reason}", [outcome, second])
    return rule_on_fault(outcome.reason, outcome, controls)


def _rule_on_edge(edge: Edge, controls: Sequence[Outcome]) -> Ruling:
    found, attempts = edge.search, edge.trials.attempts
    failures = [attempt.outcome for attempt in attempts if attempt.failed]
    obstacle = next((attempt.outcome for attempt in attempts if attempt.failed is None), None)
    count, last = len(found.trials), edge.spell(found.trials[-1].value)
    if not failures:
        if obstacle:
            return rule_on_obstacle(obstacle, [*controls, *edge.outcomes], f"at {last}: ")
        if edge.trials.ran_out_of_time:
            return Ruling("inconclusive", f"the time ran out at {last}", "time-out")
        tried = {1: "the one value tried,", 2: "both values tried, up to"}.get(
            count, f"all {count} values tried, up to"
        )
        return Ruling("clean", f"right at {tried} {last}")

    failure, first_bad = failures[-1], edge.spell(found.first_bad)
    controls = [*controls, *(edge.outcomes if found.last_good is not None else [])]
    if found.last_good is None and failure.status == "crashed" and edge.trials.signature is is_wrong_or_crashed:
        return rule_on_unconfirmed(f"even {first_bad} fails: {failure.reason}", edge.outcomes)
    if not found.exact:
        # The fault stands if a fresh process showed it, though something else hid its edge.
        stands = found.rate.failures if found.rate else found.trials[-1].failed
        reason = f"fails at {first_bad} ({failure.reason}), but the search was cut short"
        reason += f": {obstacle.reason}" if obstacle else ""
        reason = f"it comes and goes, so no edge is exact. At {first_bad}, {found.rate}" if found.rate else reason
        return rule_on_fault(reason, failure, controls) if stands else rule_on_unconfirmed(reason, edge.outcomes)
    good = ""
    if found.last_good is not None:
        terms = machine_terms(found.last_good, tiles=edge.tiles) if isinstance(found.last_good, int) else []
        good = f"right at {edge.spell(found.last_good)}" + (f" ({', '.join(terms)}); " if terms else "; ")
    reason = f"{good}fails at {first_bad}: {failure.reason}" + f". It comes and goes: {found.rate}" * bool(found.rate)
    boundary = Boundary(axis=edge.axis, last_good=found.last_good, first_bad=found.first_bad)
    return rule_on_fault(reason, failure, controls, boundary)


def _rule_on_repeats(repeats: Repeats, controls: Sequence[Outcome]) -> Ruling:
    rate, failures = repeats.rate, [attempt.outcome for attempt in repeats.trials.attempts if attempt.failed]
    if len(failures) > 1:  # a worker is replaced after a failure, so the second was in another process
        return rule_on_fault(str(rate), failures[-1], controls)
    if failures:
        return rule_on_unconfirmed(f"{rate}, and one failure is not confirmed", repeats.outcomes)
    if rate.runs < len(repeats.outcomes):
        return rule_on_obstacle(repeats.outcomes[-1], controls)
    return Ruling("clean", str(rate)) if rate.runs else Ruling("skipped", "it was never tried", "unavailable")


def rule_on_unconfirmed(reason: str, outcomes: Sequence[Outcome]) -> Ruling:
    """Rule on a failure that did not come again. On hardware, one crash or device error still counts as a failure."""
    failures = [failure_of(outcome) for outcome in outcomes if outcome.evidence != "emulated"]
    return Ruling("inconclusive", reason, next((it for it in failures if it in ("crash", "error")), "unconfirmed"))
