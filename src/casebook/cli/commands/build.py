from pathlib import Path
from typing import Annotated

import typer


def command(
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Use only the runs here. Default: published and local runs.")
    ] = None,
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR",
            help="Where the site goes: an earlier build, or a folder with nothing but hidden files and a CNAME. A "
            "build replaces the files that it wrote before, and leaves all others.",
        ),
    ] = Path("_build/html"),
) -> None:
    """Build the book from stored runs. It needs no GPU and no network, and executes no case."""
    from casebook.problems import CasebookError
    from casebook.site.builder import build_book

    if results and not results.is_dir():
        raise CasebookError(f'There is no folder of runs "{results}".')
    if results and (results / "run.json").exists():
        raise CasebookError(f"{results} is one run. Give --results the folder that holds it.")
    build_book([results.resolve()] if results else [], out.resolve())
    print(f"The book is at {out.resolve() / 'index.html'}")
