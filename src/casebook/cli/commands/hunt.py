from pathlib import Path
from typing import Annotated

import typer

from casebook.cli.answer import finish
from casebook.cli.options import Emulate, Python, Rocm, json_flag, time_limit

# The options of `python` and `torchrun` come through among the words.
PARSING = {"ignore_unknown_options": True}
_JSON_KEYS = (
    "The script's output then goes to standard error.\n\n"
    "`faults`: each has `op`, `kind`, `location`, `layer`, `shapes`, `dtype`, `smallest`, `workarounds`, "
    "`proven` and its files' paths. `compiled` lists a graph's failing steps, `ranks` the ranks that met "
    "it, `solver` MIOpen's solver on the emulator, and `also` later alarms with the same cause. Each of "
    "its `boundaries` has `last_good`, `first_bad`, the other sizes under `with`, `fails_up_to` and "
    "`product`. Its `islands` have `fails_again` where sizes alternate.\n\n"
    "`checked` counts the judged calls with their repeats. `distinct_checked` and `distinct_checkable` "
    "are the two numbers of the summary's last line. Each of `unchecked` has `op`, `cause`, `reason` and "
    "`calls`. `untested_cases` lists known faults that could not be tested, and `same_kernel` the "
    "operators that were compared only with their own kernel. `ranks` has the same for each rank.\n\n"
    "On the emulator, `evidence` is `emulated`, `operators` says what ran `on_amd` and `on_cpu`, `lacks` "
    "says what the emulator lacks, and `unconfirmed` lists each alarm that does not count, with its "
    "`doubt`."
)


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
        typer.Option(
            metavar="D",
            help="auto, the first GPU that is not integrated; cpu, which hides the GPUs; or cuda:N, which the script's "
            "cuda then means.",
        ),
    ] = "auto",
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the files go. Default: a new folder in hunts, made only if there is a fault."
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        time_limit("Stop the script after this long. Default: 300, or 3000 when emulated."),
    ] = None,
    as_json: Annotated[bool, json_flag(_JSON_KEYS)] = False,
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
