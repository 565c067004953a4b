from pathlib import Path
from typing import Annotated

import typer

from casebook.cli.answer import finish
from casebook.cli.options import Accept, AllowDifferences, AsJson, Junit, Markdown, time_limit


def command(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A PyTorch script, as it is.")],
    old: Annotated[str, typer.Option(metavar="CMD", help="The command that starts the Python that you trust.")],
    new: Annotated[str, typer.Option(metavar="CMD", help="The command that starts the Python to judge.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The script's own flags.")] = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto; cpu, which hides the GPUs; or cuda:N.")] = "auto",
    timeout: Annotated[float, time_limit("The limit for each run of the script.")] = 300,
    as_json: AsJson = False,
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
