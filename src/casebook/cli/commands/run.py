from pathlib import Path
from typing import Annotated

import typer

from casebook.cli.answer import finish
from casebook.cli.options import Assignments, Emulate, Python, Results, Rocm, StacksFile, json_flag


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CASE]...", help="Names or .py files. Default: every case but the survey."),
    ] = None,
    assignments: Assignments = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="D",
            help="auto (the default), cpu, cuda or cuda:N; ROCm GPUs are cuda too. auto and cuda take the first GPU "
            "that is not integrated, or else the first. Cases run side by side, one on each GPU that is like it.",
        ),
    ] = None,
    python: Python = None,
    results: Results = Path("runs"),
    stacks_file: StacksFile = None,
    only: Annotated[list[str] | None, typer.Option(metavar="STACK", help="Just this stack of the file.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a job for each stack and case.")] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Finish each stack's newest run that the same command started. It repeats only cases that are "
            "missing, stale, edited, cut short or had other parameters.",
        ),
    ] = False,
    as_json: Annotated[
        bool,
        json_flag(
            "It has `format`, `stack` and `findings` as in a stored run, `run` (its folder), `problems`, "
            "`left_out` (cases not declared for the emulator), `not_named` (cases that run only when named) and "
            "`fault_files`. On the emulator it adds `operators` and the `undecided` cases. With --stacks or "
            "--sweep, each run's document is under `runs`, `findings` joins theirs, and `stack` is null. `sweep` "
            "has a row for each run: `parameters`, `stack`, `case`, `verdict`, `reason` and `run`."
        ),
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show every check, not a line for each case.")] = False,
    emulate: Emulate = None,
    rocm: Rocm = None,
    declared_only: Annotated[
        bool, typer.Option("--declared-only", help="With --emulate: of the named cases, just those declared for it.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="With --emulate and no case named: just a few quick ones.")
    ] = False,
    sweeps: Annotated[
        list[str] | None,
        typer.Option(
            "--sweep",
            metavar="NAME=A,B,C",
            help="A run for each value, or each combination of several, up to 1,000. They share the stack's GPUs, or "
            "become jobs with --slurm. Put a value in double quotes if it holds a comma.",
        ),
    ] = None,
) -> None:
    """Run cases on a stack, and store the run."""
    from casebook.cli.run_table import print_batch
    from casebook.runner.batch import run_batch
    from casebook.runner.request import RunRequest
    from casebook.survey.handover import write_fault_files

    batch = run_batch(
        RunRequest(
            names or [],
            assignments or [],
            sweeps or [],
            results,
            device=device,
            python=python,
            emulate=emulate,
            rocm=rocm,
            stacks_file=stacks_file,
            only=only or [],
            declared_only=declared_only,
            quick=quick,
            resume=resume,
            slurm=slurm,
        )
    )
    fault_files = [path for run in batch.runs for path in write_fault_files(run)]
    finish(
        batch.ledger, batch.as_json(fault_files) if as_json else None, lambda: print_batch(batch, fault_files, verbose)
    )
