from pathlib import Path
from typing import Annotated, Any

import typer

from casebook.cli.options import AsJson, Assignments, Results, StacksFile


def command(
    name: Annotated[str, typer.Argument(metavar="CASE")],
    stacks_file: StacksFile = Path("stacks.toml"),
    assignments: Assignments = None,
    results: Results = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """Find the first stack, in a file's order, on which a case changes. Exits 1 if that is a regression."""
    from dataclasses import asdict, replace

    from casebook.cases import find_case
    from casebook.cases.parameters import assign_parameters
    from casebook.gate.comparing import caveat, compare_runs, first_change, state_of
    from casebook.problems import CasebookError
    from casebook.runner.running import Plan, run_stack
    from casebook.runner.stacks_file import read_stacks
    from casebook.runs.store import Run
    from casebook.terminal import plain, print_json, progress

    case = find_case(name)
    plan = Plan([case], assign_parameters([case], assignments or []), results, resume=True)
    stacks = [stack for stack in read_stacks(stacks_file or Path("stacks.toml")) if plan.cases_for(stack)]
    runs: dict[int, Run] = {}

    def state(position: int) -> Any:
        try:
            run = run_stack(stacks[position], plan)
        except CasebookError as error:
            progress(f"Stepping over {stacks[position].name}: {error}")
            return None
        runs[position] = replace(run, cases={case.name: run.cases[case.name]})
        return state_of(run.cases[case.name])

    if not (found := first_change(len(stacks), state)):
        raise CasebookError(f"{case.name} was decided on fewer than two stacks of {stacks_file}.")
    same, changed = found
    changes = [change for change in compare_runs(runs[same], runs[changed]) if change.kind != "unchanged"]
    changes = changes if same != changed else []
    undecided = [str(stack.name) for stack in stacks[same + 1 : changed]]
    warning = caveat(runs[min(runs) if same == changed else same].stack, runs[changed].stack)
    if as_json:
        ends = {"last_same": stacks[same].name, "first_changed": stacks[changed].name if same != changed else None}
        tried = [str(run.folder) for run in runs.values()]
        told = {"undecided": undecided, "changes": [*map(asdict, changes)], "runs": tried, "caveat": warning}
        print_json({"case": case.name, **ends, **told})
    elif same == changed:
        print(f"{case.name} is the same at both ends, up to {stacks[same].name}. The stacks between were not run.")
    else:
        print(f"{case.name} first changes on {stacks[changed].name}; the stack before is {stacks[same].name}.")
        if undecided:
            print(f"It may have changed on one of these, which gave no verdict: {', '.join(undecided)}.")
        for change in changes:
            print(plain(f"  {change.kind.replace('_', ' ')}: {change.check}: {change.detail}"))
    if warning and not as_json:
        print(warning)
    raise typer.Exit(int(any(change.regression for change in changes)))
