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
from casebook.terminal import progress


@dataclass(frozen=True)
class Bisection:
    case: str
    last_same: str
    first_changed: str | None  # None if both ends are the same
    undecided: list[str]  # the stacks between those two, which gave no verdict
    changes: list[Change]
    runs: list[Path]
    caveat: str | None

    @property
    def regression(self) -> bool:
        return any(change.regression for change in self.changes)

    def as_json(self) -> dict[str, Any]:
        changes = [change.as_json() for change in self.changes]
        return vars(self) | {"changes": changes, "runs": [str(folder) for folder in self.runs]}


def bisect_case(case: Case, parameters: Parameters, stacks_file: Path, results: Path) -> Bisection:
    """A stack's earlier run in `results` is used again. One that does not start is stepped over."""
    plan = Plan([case], {case.name: parameters}, results, resume=True)
    stacks = [stack for stack in read_stacks(stacks_file) if plan.cases_for(stack)]
    names = [str(stack.name) for stack in stacks]
    runs: dict[int, Run] = {}

    def state(position: int) -> CaseState | None:
        try:
            run = run_stack(stacks[position], plan)
        except CasebookError as error:
            progress(f"Stepping over {names[position]}: {error}")
            return None
        runs[position] = replace(run, cases={case.name: run.cases[case.name]})
        return state_of(run.cases[case.name])

    if not (found := first_change(len(stacks), state)):
        raise CasebookError(f"{case.name} was decided on fewer than two stacks of {stacks_file}.")
    same, changed = found
    compared = compare_runs(runs[same], runs[changed]) if same != changed else []
    return Bisection(
        case=case.name,
        last_same=names[same],
        first_changed=names[changed] if same != changed else None,
        undecided=names[same + 1 : changed],
        changes=[change for change in compared if change.status != "unchanged"],
        runs=[run.folder for run in runs.values()],
        caveat=caveat(runs[same if same != changed else min(runs)].stack, runs[changed].stack),
    )
