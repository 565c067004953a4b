from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from casebook.cli.answer import finish
from casebook.cli.options import Assignments, Results, StacksFile, json_flag
from casebook.problems import CasebookError

if TYPE_CHECKING:
    from casebook.gate.bisection import Bisection


def command(
    name: Annotated[str, typer.Argument(metavar="CASE")],
    stacks_file: StacksFile = Path("stacks.toml"),
    assignments: Assignments = None,
    results: Results = Path("runs"),
    as_json: Annotated[
        bool,
        json_flag(
            "`first_changed` names the stack where the case changed, and `changed_back` the one where it changed "
            "back, if any."
        ),
    ] = False,
) -> None:
    """Find the first stack, in a file's order, on which a case changes. Exits 1 if that is a regression."""
    from casebook.cases import find_case
    from casebook.cases.parameters import STACK_PARAMETERS, assign_parameters
    from casebook.gate.bisection import bisect_case

    case = find_case(name)
    parameters = assign_parameters([case], assignments or [])[case.name]
    if named := [name for name in STACK_PARAMETERS if name in parameters]:
        raise CasebookError(f"bisect takes its stacks from a file, so {named[0]} goes there and not into -p.")
    found = bisect_case(case, parameters, stacks_file or Path("stacks.toml"), results)
    finish(found.ledger, found.as_json() if as_json else None, lambda: _print(found), "regression")


def _print(found: "Bisection") -> None:
    from casebook.terminal import plain

    if found.first_changed is None:
        print(f"{found.case} is the same on each stack, up to {found.last_same}.")
    else:
        print(f"{found.case} first changes on {found.first_changed}; the stack before is {found.last_same}.")
    if found.changed_back:
        print(f"It changes back on {found.changed_back}.")
    if found.undecided:
        print(f"It may have changed on one of these, which gave no verdict: {', '.join(found.undecided)}.")
    for change in found.changes:
        print(plain(f"  {change.status.replace('_', ' ')}: {change.check}: {change.detail}"))
    if found.caveat:
        print(found.caveat)
