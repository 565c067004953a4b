from pathlib import Path
from typing import Annotated

import typer

from casebook.cli.answer import finish
from casebook.cli.options import AsJson, Emulate, Python, Rocm, time_limit

# The options of `python` and `torchrun` come through among the words.
PARSING = {"ignore_unknown_options": True}


def command(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT [-- ARGS]",
            help="A PyTorch script as it is, or -m MODULE, or a whole torchrun command. Its own flags follow --.",
        ),
    ],
    python: Python = None,
    device: Annotated[
        str,
        typer.Option(metavar="D", help="auto; cpu, which hides the GPUs; or cuda:N, which the script's cuda means."),
    ] = "auto",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new folder in hunts.")] = None,
    timeout: Annotated[
        float | None,
        time_limit("Stop the script after this long. Default: 300, or 3000 when emulated."),
    ] = None,
    as_json: AsJson = False,
    emulate: Emulate = None,
    rocm: Rocm = None,
    ranks: Annotated[
        str | None,
        typer.Option("--nproc-per-node", "--nproc_per_node", metavar="N", help="Run it under torchrun, in N ranks."),
    ] = None,
) -> None:
    """Find the operator that goes wrong in a script, its edge and a reproducer."""
    import sys

    from casebook.hunt.pipeline import hunt
    from casebook.hunt.summary import summary
    from casebook.hunt.watch.command import read_command
    from casebook.hunt.watch.gaps import coverage
    from casebook.stack.activated import activated_python
    from casebook.stack.named import NamedStack
    from casebook.terminal import plain

    after_dashes = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    program = read_command(words, after_dashes, ranks)
    if python is None and emulate is None:
        python = activated_python()
    stack = NamedStack(name=None, python=python, device=device, emulate=emulate, rocm=rocm).checked()
    result = hunt(program, stack, out, timeout, sys.stderr if as_json else sys.stdout)
    document, extent = result.as_json() if as_json else None, coverage(result.watched.tally)
    finish(result.ledger, document, lambda: print(plain(summary(result))), extent=extent)
