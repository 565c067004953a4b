from pathlib import Path
from typing import Annotated

import typer

from casebook.cli.answer import finish
from casebook.cli.options import Accept, AllowDifferences, Junit, Markdown, json_flag, time_limit


def command(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A PyTorch script, as it is.")],
    old: Annotated[str, typer.Option(metavar="CMD", help="The command that starts the Python that you trust.")],
    new: Annotated[str, typer.Option(metavar="CMD", help="The command that starts the Python to judge.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The script's own flags.")] = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto; cpu, which hides the GPUs; or cuda:N.")] = "auto",
    timeout: Annotated[float, time_limit("The limit for each run of the script.")] = 300,
    as_json: Annotated[
        bool,
        json_flag(
            "Each of `regressions` has `kind`, `op`, `layer`, `location`, `code` and `summary`, and `old` and "
            "`new` in seconds or bytes where they apply. `accepted` and `on_both` list accepted regressions and "
            "faults of both stacks. `unchecked` and `problems` say what was not checked, and why the new stack "
            "cannot be cleared. `first_calls`, `rounds`, `seconds` and `peak_bytes` are the measurements; a pair "
            "is old, then new. `old` and `new` describe the stacks."
        ),
    ] = False,
    accept: Accept = None,
    allow_differences: AllowDifferences = False,
    markdown: Markdown = None,
    junit: Junit = None,
) -> None:
    """Say whether a script is as right, as fast and as small on a new stack. Exits 1 on a regression."""
    from casebook.gate.acceptances import read_acceptances
    from casebook.gate.upgrade import check_upgrade
    from casebook.terminal import plain

    acceptances = read_acceptances(accept)
    found = check_upgrade(script, arguments or [], old, new, device, timeout, allow_differences, acceptances)
    found.as_report().write(markdown, junit)
    finish(found.ledger, found.as_json() if as_json else None, lambda: print(plain(found.as_text())), "regression")
