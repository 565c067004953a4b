"""Printing for people and for programs. Results go to standard output, and progress to standard error."""

import json
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from casebook.records import Finding, Operators, StackFacts
    from casebook.store import Run

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Text from a run or a log, unable to steer the terminal."""
    return _CONTROL.sub("", text)


def progress(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_table(columns: list[str], rows: list[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, overflow="fold", no_wrap=index == 0)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 160)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def print_run(run: "Run") -> None:
    def reason(found: "Finding") -> str:
        excused = found.verdict == "reproduced" and found.evidence == run.stack.evidence and not found.blames_stack
        return "(not the stack's fault) " * excused + found.reason

    rows = [[found.case, found.check, found.evidence, found.verdict, reason(found)] for found in run.findings]
    print_table(["case", "check", "evidence", "verdict", "reason"], rows)
    faults = sorted({found.case for found in run.findings if found.shows_fault})
    healthy = "nothing was decided" if run.decided_nothing else "no fault found"
    control = " This is a control, not a ROCm result." if run.stack.is_control else ""
    print(plain(f"{run.stack.label}: {'at fault in ' + ', '.join(faults) if faults else healthy}.{control}"))
    for line in emulator_lines(run.stack, run.operators):
        print(plain(line))
    if run.undecided:
        print(f"Not decided: {', '.join(run.undecided)}.")


def emulator_lines(stack: "StackFacts", operators: "Operators | None") -> list[str]:
    """What a summary adds on an emulated stack."""
    if not stack.emulator:
        return []
    builds = ", ".join(f"{library} {build}" for library, build in stack.emulator.libraries.items())
    return [
        "No GPU ran this, so it is not a card's result." + (f" The libraries: {builds}." if builds else ""),
        *(operators.sentences if operators else []),
    ]
