from pathlib import Path
from typing import Annotated

import typer

from casebook.cli.options import AsJson, Emulate, Python, Rocm


def command(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A PyTorch script, as it is.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The script's own flags.")] = None,
    python: Python = None,
    device: Annotated[
        str,
        typer.Option(metavar="D", help="auto; cpu, which hides the GPUs; or cuda:N, which the script's cuda means."),
    ] = "auto",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new folder in hunts.")] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop the script after this long. Default: 300, or 3000 when emulated."),
    ] = None,
    as_json: AsJson = False,
    emulate: Emulate = None,
    rocm: Rocm = None,
) -> None:
    """Find the operator that goes wrong in a script, its edge and a reproducer."""
    import sys

    from casebook.hunt.hunting import hunt
    from casebook.problems import CasebookError
    from casebook.runner.stacks_file import NamedStack
    from casebook.terminal import plain, print_json, progress

    if timeout is not None and not 0 < timeout < 1e9:
        raise CasebookError(f"--timeout must be a number of seconds above 0, not {timeout:g}.")
    stack = NamedStack(name=None, python=python, device=device, emulate=emulate, rocm=rocm).checked()
    result = hunt(script, arguments or [], stack, out, timeout, sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(result.as_json())
    elif text := result.as_text():
        print(plain(text))
    if result.problem:
        progress(f"casebook: {result.problem}")
    raise typer.Exit(result.exit_status)
