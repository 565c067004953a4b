"""What changed between two runs, check by check."""

from dataclasses import dataclass
from typing import Literal

from casebook.gate.cells import changed_cells
from casebook.runs.causes import MISHAPS
from casebook.runs.records import INCIDENTAL, CaseRecord, Finding, StackFacts
from casebook.runs.store import Run

ChangeStatus = Literal["regressed", "fixed", "moved", "not_compared", "unchanged"]


@dataclass(frozen=True)
class Change:
    status: ChangeStatus
    case: str
    check: str
    detail: str
    regression: bool = False  # also true of an edge that came nearer
    is_gap: bool = False  # not compared, though the old run had an answer or something went wrong in the new one
    on_both: bool = False  # both runs show a fault

    def as_json(self) -> dict[str, str | bool]:
        hidden = ("status", "is_gap")
        return {"kind": self.status} | {name: value for name, value in vars(self).items() if name not in hidden}


def compare_runs(old: Run, new: Run) -> list[Change]:
    """Compare the checks that can blame a stack. A planted fault or an old wheel says nothing of an upgrade."""
    changes = []
    for case in sorted({*old.cases, *new.cases}):
        before, after = _checks(old.cases.get(case)), _checks(new.cases.get(case))
        for check in {**before, **after}:
            if check in before and check in after and (cells := _compare_cells(before[check], after[check])):
                changes += cells
            elif check in before and check in after:
                changes.append(_compare(before[check], after[check], old.cases[case], new.cases[case]))
            elif not _is_further_fault(before.get(check) or after[check]):
                side, only = ("old", before[check]) if check in before else ("new", after[check])
                detail = f"only the {side} run has it ({only.verdict}: {only.reason})"
                is_gap = _fails(only) is not None if side == "old" else _went_wrong(only)
                changes.append(Change("not_compared", case, check, detail, is_gap=is_gap))
    return changes


def stack_differences(old: StackFacts, new: StackFacts) -> dict[str, list[str | None]]:
    before, after = _flat(old), _flat(new)
    return {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}


def hardware_gap(old: StackFacts, new: StackFacts) -> str | None:
    """A stack that has lost its GPU passes every check, and proves nothing."""
    vendors = {"amd": "an AMD GPU", "nvidia": "an NVIDIA GPU", "cpu": "a CPU"}
    before, after = ("an emulator" if stack.emulator else vendors[stack.vendor] for stack in (old, new))
    return None if before == after else f"The old stack is {before}, and the new one is {after}"


def caveat(old: StackFacts, new: StackFacts) -> str | None:
    """What a reader must know before taking a change for a card's."""
    if old.emulator and new.emulator:
        return "Both stacks are emulated: AMD's kernels ran, but on no GPU."
    if not (old.emulator or new.emulator):
        return None
    emulated, real = ("old", "new") if old.emulator else ("new", "old")
    return (
        f"The {emulated} stack is emulated and the {real} one is real hardware, "
        "so a difference may come from the emulator and not from ROCm."
    )


def _flat(stack: StackFacts) -> dict[str, str | None]:
    facts = stack.packages | stack.model_dump(exclude={"packages", "emulator"})
    if emulator := stack.emulator:
        facts |= {"emulator": emulator.name, "origin": emulator.origin, **emulator.libraries}
    return facts


def _checks(record: CaseRecord | None) -> dict[str, Finding]:
    findings = record.findings if record else []
    return {found.check: found for found in findings if found.tests_stack}


def _fails(finding: Finding) -> bool | None:
    return True if finding.shows_fault else False if finding.verdict == "clean" else None


def _went_wrong(finding: Finding) -> bool:
    return finding.shows_fault or finding.cause in MISHAPS


def _is_further_fault(finding: Finding) -> bool:
    """A survey's second fault in one pass. Its cells are with the first."""
    return finding.survey is not None and not (finding.survey.cells or finding.survey.unreached)


def _compare_cells(old: Finding, new: Finding) -> list[Change]:
    """A survey's cells mean the same under any parameters. Empty if neither finding has cells, or none changed."""
    if not (old.survey and new.survey):
        return []
    changes = [
        Change(status, new.case, new.check, detail, status == "regressed", status == "not_compared")
        for status, detail in changed_cells(old.survey, new.survey, new.shows_fault)
    ]
    if changes or old.boundary != new.boundary or not old.survey.states.keys() & new.survey.states.keys():
        return changes
    return [_unchanged(new)] if old.verdict == new.verdict and _fails(old) == _fails(new) is not None else []


def _unchanged(finding: Finding, note: str = "") -> Change:
    detail = f"the fault is on both stacks: {finding.reason}" if finding.shows_fault else finding.verdict
    return Change("unchanged", finding.case, finding.check, detail + note, on_both=finding.shows_fault)


def _compare(old: Finding, new: Finding, old_case: CaseRecord, new_case: CaseRecord) -> Change:
    before, after = _fails(old), _fails(new)
    note = " (the case or the oracle was revised between the runs)" if old_case.versions != new_case.versions else ""

    def change(status: ChangeStatus, detail: str, regression: bool = False) -> Change:
        is_gap = status == "not_compared" and (
            before is not None or (_went_wrong(new) and new.cause != old.cause) or (old.passed and not new.passed)
        )
        return Change(status, new.case, new.check, detail + note, regression, is_gap, bool(before and after))

    shared = (old_case.parameters.keys() & new_case.parameters.keys()) - INCIDENTAL
    if differing := sorted(name for name in shared if old_case.parameters[name] != new_case.parameters[name]):
        return change("not_compared", f"{old.verdict}, then {new.verdict}, but with another {', '.join(differing)}")
    waits = [case.parameters.get("timeout") for case in (old_case, new_case)]
    # A pass short of the fault's region clears nothing, but it shows that the same work used to run.
    stops = new.cause == "exception" or (new.cause == "time-out" and waits[0] == waits[1])
    if old.passed and (after or (stops and new.evidence == "device")):
        return change("regressed", new.reason, True)
    if old.verdict == "reproduced" and new.cause in ("crash", "hang"):
        return change("regressed", f"it failed before, and now it ends in a {new.cause}: {new.reason}", True)
    if before is None or after is None:
        return change("not_compared", f"{old.verdict}, then {new.verdict}: {(new if after is None else old).reason}")
    if before and not after and (old.evidence, new.evidence) == ("device", "emulated"):
        return change("not_compared", "it failed on hardware, and a pass on an emulator cannot show that it is fixed")
    if before and not after:
        return change("fixed", f"it was: {old.reason}")
    if old.boundary and new.boundary and old.boundary != new.boundary:
        was, now = old.boundary.first_bad, new.boundary.first_bad
        nearer = not isinstance(was, str) and not isinstance(now, str) and now < was
        detail = f"first bad {new.boundary.axis}: {was}, then {now}" + ("; more sizes fail now" if nearer else "")
        return change("moved", detail, nearer)
    return _unchanged(new, note)
