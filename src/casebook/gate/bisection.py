"""Finds the first stack, in a file's order, on which a case changes."""

from dataclasses import dataclass, replace
from pathlib import Path

from casebook.cases import Case
from casebook.cases.parameters import Parameters
from casebook.faults.ledger import Entry, Ledger
from casebook.gate.changes import Change, caveat, compare_runs, hardware_gap
from casebook.gate.comparison import entry_for
from casebook.problems import CasebookError
from casebook.runner.entries import case_entries
from casebook.runner.plans import Plan, run_stack
from casebook.runner.stacks_file import read_stacks
from casebook.runs.records import Boundary
from casebook.runs.store import Run
from casebook.search import changes
from casebook.stack.link import StackCrashed
from casebook.terminal import progress

_START = "the stack starts"
# Each failing check with its edge, or how it ended. It is empty for a healthy stack.
CaseState = dict[str, Boundary | str | None]


@dataclass(frozen=True)
class Bisection:
    case: str
    last_same: str
    first_changed: str | None  # None if all are the same
    changed_back: str | None  # where both ends are the same: the first stack after the change that is as they are
    undecided: list[str]  # the stacks that gave no verdict: between those two, or anywhere if all are the same
    changes: list[Change]
    runs: list[Path]
    caveat: str | None
    ledger: Ledger

    def as_json(self) -> dict[str, object]:
        changed = [change.as_json() for change in self.changes]
        return vars(self) | {"changes": changed, "runs": [str(folder) for folder in self.runs], **self.ledger.as_json()}


def bisect_case(case: Case, parameters: Parameters, stacks_file: Path, results: Path) -> Bisection:
    """Bisect a file's stacks. Runs in `results` are used again, and a stack that does not start is stepped over."""
    plan = Plan([case], {case.name: parameters}, results, resume=True, overwrite=False)
    stacks = [stack for stack in read_stacks(stacks_file) if plan.cases_for(stack)]
    names = [str(stack.name) for stack in stacks]
    runs: dict[int, Run] = {}
    crashes: dict[int, str] = {}

    def state(position: int) -> CaseState | None:
        try:
            run = run_stack(stacks[position], plan)
        except StackCrashed as error:
            crashes[position] = str(error)
            return {_START: "crashed"}
        except CasebookError as error:
            progress(f"Stepping over {names[position]}: {error}")
            return None
        runs[position] = replace(run, cases={case.name: run.cases[case.name]})
        return _state_of(case, run)

    if (found := changes(len(stacks), state)) is None:
        raise CasebookError(f"{case.name} got its main verdict on fewer than two stacks of {stacks_file}.")
    decided = sorted([*crashes, *(position for position, run in runs.items() if _state_of(case, run) is not None)])
    same, changed = found[0] if found else (decided[-1], decided[-1])
    is_changed = bool(found)
    if not is_changed and same in crashes:
        raise CasebookError(f"Each stack crashes as it starts. {crashes[same]}")
    before = same if is_changed else decided[0]
    undecided, warning, gaps = names[same + 1 : changed if is_changed else None], None, []
    if changed in crashes:
        compared = [Change("regressed", case.name, _START, crashes[changed], regression=True)]
    elif before in crashes:
        compared = [Change("fixed", case.name, _START, f"it was: {crashes[before]}")]
    else:
        old, new = runs[before], runs[changed]
        compared, warning, gaps = (
            compare_runs(old, new),
            caveat(old.stack, new.stack),
            [hardware_gap(old.stack, new.stack)],
        )
    if not is_changed:
        gaps += [f"The newer stack {name} gave no verdict" for name in undecided]
    entries = [Entry("the stacks", "can be compared", reason=f"{gap}.") for gap in gaps if gap]
    between = [] if is_changed else [names[position] for position in range(before, same) if position not in decided]
    entries += [Entry(case.name, name, reason=f"{name} gave no verdict.", counts=False) for name in between]
    return Bisection(
        case=case.name,
        last_same=names[same],
        first_changed=names[changed] if is_changed else None,
        changed_back=names[found[1][1]] if found[1:] else None,
        undecided=[*between, *undecided],
        changes=[change for change in compared if change.status != "unchanged" or change.on_both],
        runs=[run.folder for run in runs.values()],
        caveat=warning,
        ledger=Ledger([*entries, *map(entry_for, compared)]),
    )


def _state_of(case: Case, run: Run) -> CaseState | None:
    """The checks that fail in a run, or None if the case lacks its main verdict."""
    record = run.cases[case.name]
    stops = ("exception", "time-out") if run.stack.evidence == "device" else ()
    failing = [it for it in record.findings if it.shows_fault or (it.tests_stack and it.cause in stops)]
    if not failing and Ledger(case_entries(case, record, run.stack, needs_verdict=True)).problems:
        return None
    return {found.check: found.cause or found.boundary for found in failing}
