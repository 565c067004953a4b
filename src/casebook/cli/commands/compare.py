from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from casebook.cli.answer import finish
from casebook.cli.options import Accept, AllowDifferences, Junit, Markdown, json_flag

if TYPE_CHECKING:
    from casebook.gate.comparison import Comparison


def command(
    old: Annotated[Path, typer.Argument(help="A run: a folder or a zip.")],
    new: Annotated[Path, typer.Argument(help="The run to judge against it.")],
    as_json: Annotated[
        bool,
        json_flag(
            "It lists checks under `regressed`, `fixed`, `moved`, `not_compared` and `unchanged`; `on_both` marks "
            "a fault that both stacks have. `problems` says why the new stack cannot be cleared, and `caveat` "
            "warns if only one run is emulated."
        ),
    ] = False,
    accept: Accept = None,
    allow_differences: AllowDifferences = False,
    markdown: Markdown = None,
    junit: Junit = None,
) -> None:
    """Say what was fixed, what regressed and which edges moved. Exits 1 on a regression."""
    from casebook.gate.acceptances import read_acceptances
    from casebook.gate.comparison import compare
    from casebook.runs.publication import opened_run

    with opened_run(old) as before, opened_run(new) as after:
        found = compare(before, after, read_acceptances(accept), allow_differences)
    found.as_report().write(markdown, junit)
    finish(found.ledger, found.as_json() if as_json else None, lambda: _print(found), "regression")


def _print(found: "Comparison") -> None:
    from casebook.gate.changes import caveat, stack_differences
    from casebook.terminal import plain, print_table

    print(plain(f"Old: {found.old.label}\nNew: {found.new.label}"))
    if warning := caveat(found.old, found.new):
        print(warning)
    if differences := stack_differences(found.old, found.new):
        rows = [[name, *(value or "none" for value in values)] for name, values in differences.items()]
        print_table(["the stacks differ in", "old", "new"], rows)
    if shown := [it for group in found.groups.values() for it in group if it.status != "unchanged" or it.on_both]:
        rows = [
            ["accepted" if it in found.accepted else it.status.replace("_", " "), it.case, it.check, it.detail]
            for it in shown
        ]
        print_table(["change", "case", "check", "detail"], rows)
    counts = ", ".join(f"{len(group)} {status.replace('_', ' ')}" for status, group in found.groups.items())
    print(counts + (f"; {len(found.accepted)} accepted." if found.accepted else "."))
