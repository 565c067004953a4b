from typing import Annotated

import typer

from casebook.cli.options import json_flag
from casebook.problems import CasebookError
from casebook.terminal import print_json


def command(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A library, wheel, .deb, zip, tarball or folder. In a folder, the only archives opened are wheels and "
            ".deb files.",
        ),
    ],
    need: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GFX",
            help="Name the files with no code for this GPU, such as gfx1100. Repeat it, or use commas, for several.",
        ),
    ] = None,
    as_json: Annotated[
        bool,
        json_flag(
            "Each of `files` has `path` (ARCHIVE/MEMBER in an archive), `targets`, `kind`, `bundles`, `group` and "
            "`note`. `need` lists the GPUs asked for. `missing`, `undecided` and `not_offered` list groups of "
            "files; a library's group is its own path. `partial` lists paths, and `unreadable` has the `path` and "
            "`reason` of each damaged file."
        ),
    ] = False,
) -> None:
    """List the AMD GPUs that each file has code for, and name the files that lack yours."""
    from casebook.targets import parse_gpu, report, scan

    gpus = list(dict.fromkeys(parse_gpu(gpu) for text in need or [] for gpu in text.replace(";", ",").split(",")))
    inventory = scan(path)
    for file in inventory.unreadable:
        typer.echo(_printable(f"casebook: {file.path} {file.reason}"), err=True)
    nothing_read = inventory.unreadable and not inventory.files and inventory.examined <= len(inventory.unreadable)
    if as_json:
        print_json(report.as_json(inventory, gpus))
    elif not nothing_read:
        print("\n".join(map(_printable, report.as_lines(inventory, gpus))))
    if nothing_read:
        raise typer.Exit(2)
    if inventory.unreadable or any(map(inventory.missing, gpus)):
        raise typer.Exit(1)
    if gpus and (not inventory.files or any(map(inventory.undecided, gpus))):
        raise CasebookError("These files do not show whether your GPU is served.")


def _printable(line: str) -> str:
    """A file's name may hold newlines and terminal codes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
