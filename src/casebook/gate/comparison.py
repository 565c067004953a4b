"""Whether two runs clear an upgrade."""

from dataclasses import dataclass
from typing import get_args

from casebook.faults.ledger import Entry, Ledger
from casebook.gate.acceptances import Acceptance, reason_to_accept
from casebook.gate.changes import Change, ChangeStatus, caveat, compare_runs, hardware_gap, stack_differences
from casebook.gate.reports import GateReport
from casebook.runs.records import StackFacts
from casebook.runs.store import Run

_FLAG = "--allow-differences accepts that"


@dataclass(frozen=True)
class Comparison:
    old: StackFacts
    new: StackFacts
    changes: list[Change]
    accepted: dict[Change, str]  # regressions, with the team's reason
    ledger: Ledger

    @property
    def groups(self) -> dict[ChangeStatus, list[Change]]:
        return {status: [it for it in self.changes if it.status == status] for status in get_args(ChangeStatus)}

    def as_json(self) -> dict[str, object]:
        return {
            **{status: [change.as_json() for change in group] for status, group in self.groups.items()},
            "accepted": [change.as_json() | {"reason": reason} for change, reason in self.accepted.items()],
            "regression": bool(self.ledger.counting("failed")),
            "problems": self.ledger.problems,
            "stack_differences": stack_differences(self.old, self.new),
            "caveat": caveat(self.old, self.new),
            **self.ledger.as_json(),
        }

    def as_report(self) -> GateReport:
        notes = [f"{name}: {old}, then {new}" for name, (old, new) in stack_differences(self.old, self.new).items()]
        notes += filter(None, [caveat(self.old, self.new)])
        return GateReport("compare", self.old.label, self.new.label, self.ledger, notes)


def compare(old: Run, new: Run, acceptances: list[Acceptance], allow_differences: bool) -> Comparison:
    changes = compare_runs(old, new)
    reasons = {change: reason_to_accept(change.as_json(), acceptances) for change in changes if change.regression}
    accepted = {change: reason for change, reason in reasons.items() if reason}
    entries = [Entry("the runs", "can be compared", reason=f"{gap}; {_FLAG}.") for gap in _gaps(old, new)]
    entries = [] if allow_differences else entries
    for change in changes:
        is_in_both = change.case in old.cases and change.case in new.cases
        entries.append(entry_for(change, accepted.get(change), is_in_both and not allow_differences))
    return Comparison(old.stack, new.stack, changes, accepted, Ledger(entries))


def entry_for(change: Change, accepted: str | None = None, gaps_count: bool = True) -> Entry:
    """A change as an entry of the ledger. `accepted` is the team's reason, if it lives with this regression."""
    entry = Entry(change.case, change.check)
    if accepted:
        return entry.settled("failed", f"accepted ({accepted}): {change.detail}", counts=False)
    if change.status == "not_compared":
        return entry.settled(
            "unchecked", f"{change.case}, {change.check}: {change.detail}", change.is_gap and gaps_count
        )
    if change.regression or change.on_both:
        both = "the fault is on both stacks; " if change.status == "moved" else ""
        return entry.settled("failed", both + change.detail, counts=change.regression)
    return entry.settled("passed", f"{change.status}: {change.detail}")


def _gaps(old: Run, new: Run) -> list[str]:
    gaps = [gap] if (gap := hardware_gap(old.stack, new.stack)) else []
    for side, run, other in (("new", new, old), ("old", old, new)):
        if missing := sorted(other.cases.keys() - run.cases.keys()):
            gaps.append(f"The {side} run is missing {', '.join(missing)}")
    return gaps
