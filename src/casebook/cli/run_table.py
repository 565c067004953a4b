"""Prints the findings of a run or a sweep, and what they come to."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from casebook.runs.records import Finding, emulator_lines
from casebook.runs.store import Run
from casebook.terminal import plain, print_table

if TYPE_CHECKING:
    from casebook.runner.batch import Batch

_MOST_NAMED = 4


def print_batch(batch: "Batch", fault_files: list[Path]) -> None:
    if batch.request.sweeps:
        _print_sweep(batch)
    for run in [] if batch.request.sweeps else batch.runs:
        print_run(run)
        print(f"The run is in {run.folder}")
    for folder in dict.fromkeys(path.parent for path in fault_files):
        print(f"Each fault's reproducer and report are in {folder}")
        print('To make a chapter of one: casebook new NAME --finding "CHECK"')
    for name in batch.not_named:
        print(f"{name} runs only when you name it: casebook run {name}")
    if batch.left_out:
        print(f"The emulator left out these cases, which are not declared for it: {', '.join(batch.left_out)}.")
    unchecked: dict[str, list[str]] = defaultdict(list)
    for entry in batch.ledger.entries:
        unchecked[entry.subject] += [entry.name] if entry.state == "unchecked" else []
    for subject, names in unchecked.items():
        more = [f"{len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
        if names:
            print(plain(f"Unchecked in {subject}: {'; '.join(names[:_MOST_NAMED] + more)}."))


def _routine(run: Run) -> list[tuple[tuple[str, str], int]]:
    return sorted(Counter((found.case, str(found.verdict)) for found in run.findings if found.is_routine).items())


def _print_sweep(batch: "Batch") -> None:
    rows = batch.sweep_rows()
    names = list(dict.fromkeys(name for row in rows for name in row["parameters"]))
    others = [key for key in ("stack", "case") if len({row[key] for row in rows}) > 1] + ["verdict", "reason", "run"]
    cells = [[*(row["parameters"].get(name, "") for name in names), *(row[key] for key in others)] for row in rows]
    print_table([*names, *others], [[str(cell) for cell in line] for line in cells])
    for run in {run.stack.label: run for run in batch.runs}.values():
        print(plain(f"{run.stack.label}." + " This is a control, not a ROCm result." * run.stack.is_control))
        for line in emulator_lines(run.stack, None):
            print(plain(line))


def print_run(run: Run) -> None:
    def reason(found: Finding) -> str:
        excused = found.verdict == "reproduced" and found.evidence == run.stack.evidence and not found.blames_stack
        return "(not the stack's fault) " * excused + found.reason

    shown = [found for found in run.findings if not found.is_routine]
    rows = [[found.case, found.check, found.evidence_in_words, found.verdict, reason(found)] for found in shown]
    rows += [
        [case, f"{count} other checks", run.stack.evidence, verdict, ""] for (case, verdict), count in _routine(run)
    ]
    print_table(["case", "check", "evidence", "verdict", "reason"], rows)
    faults = sorted({found.case for found in run.findings if found.shows_fault})
    control = " This is a control, not a ROCm result." if run.stack.is_control else ""
    print(plain(f"{run.stack.label}{': at fault in ' + ', '.join(faults) if faults else ''}.{control}"))
    for line in emulator_lines(run.stack, run.operators):
        print(plain(line))
