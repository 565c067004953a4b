from pathlib import Path
from typing import Annotated

import typer

from casebook.cli.options import AsJson


def command(
    old: Annotated[Path, typer.Argument(help="A run: a folder or a zip.")],
    new: Annotated[Path, typer.Argument(help="The run to judge against it.")],
    as_json: AsJson = False,
) -> None:
    """Say what was fixed, what regressed and which edges moved. Exits 1 on a regression."""
    from typing import get_args

    from casebook.gate.comparing import ChangeStatus, caveat, compare_runs, stack_differences
    from casebook.problems import CasebookError
    from casebook.runs.publishing import opened_run
    from casebook.terminal import plain, print_json, print_table

    with opened_run(old) as before, opened_run(new) as after:
        changes, differences = compare_runs(before, after), stack_differences(before.stack, after.stack)
    groups = {status: [change for change in changes if change.status == status] for status in get_args(ChangeStatus)}
    regression = any(change.regression for change in changes)
    warning = caveat(before.stack, after.stack)
    if as_json:
        listed = {status: [change.as_json() for change in group] for status, group in groups.items()}
        print_json({**listed, "regression": regression, "stack_differences": differences, "caveat": warning})
    else:
        print(plain(f"Old: {before.stack.label}\nNew: {after.stack.label}"))
        if warning:
            print(warning)
        if differences:
            rows = [[name, *(value or "none" for value in values)] for name, values in differences.items()]
            print_table(["the stacks differ in", "old", "new"], rows)
        shown = [change for status, group in groups.items() if status != "unchanged" for change in group]
        if shown:
            rows = [[change.status.replace("_", " "), change.case, change.check, change.detail] for change in shown]
            print_table(["change", "case", "check", "detail"], rows)
        print(", ".join(f"{len(group)} {status.replace('_', ' ')}" for status, group in groups.items()) + ".")
    if len(groups["not_compared"]) == len(changes):
        raise CasebookError("No check could be compared, so these runs cannot tell whether the new stack is safe.")
    raise typer.Exit(int(regression))
