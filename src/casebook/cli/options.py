"""Options that several commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from casebook.problems import CasebookError, require_writable


def _report_file(path: Path | None) -> Path | None:
    if path:
        require_writable(path.parent)
    return path


def _seconds(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1e9:
        raise CasebookError(f"--timeout must be a number of seconds above 0, not {value:g}.")
    return value


def time_limit(help: str) -> Any:
    return typer.Option(metavar="SECONDS", callback=_seconds, help=help)


def json_flag(keys: str) -> Any:
    return typer.Option("--json", help=f"Print one JSON document. {keys}")


_report = partial(typer.Option, metavar="FILE", dir_okay=False, callback=_report_file)
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "-p", "--parameter", metavar="NAME=VALUE", help="Set a notebook parameter in each chosen case that has it."
    ),
]
Emulate = Annotated[
    str | None,
    typer.Option(
        metavar="GFX", help="Run AMD's kernels for this target or card, such as gfx1201 or MI300X, with no GPU."
    ),
]
Rocm = Annotated[
    str | None,
    typer.Option(metavar="VERSION|PATH", help="With --emulate: a release that Debian built, or an installed ROCm."),
]
Python = Annotated[str | None, typer.Option(metavar="CMD", help="The command that starts the stack's Python.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="The folder that holds runs.")]
StacksFile = Annotated[Path | None, typer.Option("--stacks", metavar="FILE", help="A TOML file of named stacks.")]

Accept = Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of regressions that you live with.")]
AllowDifferences = Annotated[
    bool,
    typer.Option(
        "--allow-differences",
        help="Allow exit status 0 though the two sides did not test the same things, as when only one has a GPU.",
    ),
]
Markdown = Annotated[Path | None, _report(help="Also write Markdown, for a pull request.")]
Junit = Annotated[
    Path | None,
    _report(
        help="Also write JUnit XML, for CI. A regression is a failure, and a gap that gives exit status 2 is an "
        "error. What is accepted, on both stacks or not compared is skipped."
    ),
]
