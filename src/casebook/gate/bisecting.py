"""Finds the first stack, in a file's order, on which a case changes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from casebook.cases import Case
from casebook.cases.parameters import Parameters
from casebook.gate.comparing import CaseState, Change, caveat, compare_runs, first_change, state_of
from casebook.problems import CasebookError
from casebook.runner.running import Plan, run_stack
from casebook.runner.stacks_file import read_stacks
from casebook.runs.store import Run
from casebook.stack.link import StackCrashed
from casebook.terminal import progress

_START = "the stack starts"


@dataclass(frozen=True)
class Bisection:
    case: str
    last_same: str
    first_changed: str | None  # None if both ends are the same
    undecided: list[str]  # the stacks that gave no verdict: between those two, or else after the last same
    changes: list[Change]
    runs: list[Path]
    caveat: str | None

    @property
    def regression(self) -> bool:
        return any(change.regression for change in self.changes)

    @property
    def exit_status(self) -> int:
        unknown = self.undecided if self.first_changed is None else any(change.is_gap for change in self.changes)
        return 1 if self.regression else 2 if unknown else 0

    def as_json(self) -> dict[str, Any]:
        changes = [change.as_json() for change in self.changes]
        return vars(self) | {"changes": changes, "runs": [str(folder) for folder in self.runs]}


def bisect_case(case: Case, parameters: Parameters, stacks_file: Path, results: Path) -> Bisection:
    """A stack's earlier run in `results` is used again. One that cannot be reached is stepped over."""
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
        return state_of(run.cases[case.name])

    if not (found := first_change(len(stacks), state)):
        raise CasebookError(f"{case.name} was decided on fewer than two stacks of {stacks_file}.")
    same, changed = found
    if same == changed and same in crashes:
        raise CasebookError(f"The stacks at both ends crash as they start. {crashes[same]}")
    if changed in crashes:
        compared = [Change("regressed", case.name, _START, crashes[changed], regression=True)]
    elif same in crashes:
        compared = [Change("fixed", case.name, _START, f"it was: {crashes[same]}")]
    else:
        compared = compare_runs(runs[same], runs[changed]) if same != changed else []
    ends = [runs.get(position) for position in (same if same != changed else min(runs), changed)]
    return Bisection(
        case=case.name,
        last_same=names[same],
        first_changed=names[changed] if same != changed else None,
        undecided=names[same + 1 : changed if same != changed else None],
        changes=[change for change in compared if change.status != "unchanged"],
        runs=[run.folder for run in runs.values()],
        caveat=caveat(ends[0].stack, ends[1].stack) if ends[0] and ends[1] else None,
    )
