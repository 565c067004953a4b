"""Whether two runs clear an upgrade."""

from dataclasses import dataclass
from typing import Any, get_args

from casebook.gate.accepting import Acceptance, reason_to_accept
from casebook.gate.comparing import Change, ChangeStatus, caveat, compare_runs, hardware_gap, stack_differences
from casebook.gate.reports import Entry, GateReport
from casebook.runs.records import StackFacts
from casebook.runs.store import Run

_FLAG = "--allow-differences accepts that"
_MOST_GAPS = 12


@dataclass(frozen=True)
class Comparison:
    old: StackFacts
    new: StackFacts
    changes: list[Change]
    accepted: dict[Change, str]  # regressions, with the team's reason
    problems: list[str]  # why the runs cannot clear the new stack

    @property
    def groups(self) -> dict[ChangeStatus, list[Change]]:
        return {status: [it for it in self.changes if it.status == status] for status in get_args(ChangeStatus)}

    @property
    def regression(self) -> bool:
        return any(change.regression and change not in self.accepted for change in self.changes)

    def as_json(self) -> dict[str, Any]:
        return {
            **{status: [change.as_json() for change in group] for status, group in self.groups.items()},
            "accepted": [change.as_json() | {"reason": reason} for change, reason in self.accepted.items()],
            "regression": self.regression,
            "problems": self.problems,
            "stack_differences": stack_differences(self.old, self.new),
            "caveat": caveat(self.old, self.new),
        }

    def as_report(self) -> GateReport:
        entries = [Entry("undecided", "the runs", "can be compared", problem) for problem in self.problems]
        notes = [f"{name}: {old}, then {new}" for name, (old, new) in stack_differences(self.old, self.new).items()]
        notes += filter(None, [caveat(self.old, self.new)])
        return GateReport("compare", self.old.label, self.new.label, entries + [*map(self._entry, self.changes)], notes)

    def _entry(self, change: Change) -> Entry:
        if change in self.accepted:
            return Entry("accepted", change.case, change.check, f"{self.accepted[change]}: {change.detail}")
        if change.regression:
            return Entry("regressed", change.case, change.check, change.detail)
        if change.status == "not_compared":
            return Entry("not checked", change.case, change.check, change.detail)
        return Entry("passed", change.case, change.check, f"{change.status}: {change.detail}")


def compare(old: Run, new: Run, acceptances: list[Acceptance], allow_differences: bool) -> Comparison:
    changes = compare_runs(old, new)
    reasons = {change: reason_to_accept(change.as_json(), acceptances) for change in changes if change.regression}
    problems = [] if allow_differences else [f"{gap}; {_FLAG}." for gap in _gaps(old, new, changes)]
    if all(change.status == "not_compared" for change in changes):
        problems.append("No check could be compared, so these runs cannot tell whether the new stack is safe.")
    accepted = {change: reason for change, reason in reasons.items() if reason}
    return Comparison(old.stack, new.stack, changes, accepted, problems)


def _gaps(old: Run, new: Run, changes: list[Change]) -> list[str]:
    gaps = [gap] if (gap := hardware_gap(old.stack, new.stack)) else []
    for side, run, other in (("new", new, old), ("old", old, new)):
        if missing := sorted(other.cases.keys() - run.cases.keys()):
            gaps.append(f"The {side} run is missing {', '.join(missing)}")
    in_both = [change for change in changes if change.case in old.cases and change.case in new.cases]
    lines = [f"{change.case}, {change.check}: {change.detail}" for change in in_both if change.is_gap]
    more = [f"{len(lines) - _MOST_GAPS} more checks could not be compared"] if len(lines) > _MOST_GAPS else []
    return gaps + lines[:_MOST_GAPS] + more
