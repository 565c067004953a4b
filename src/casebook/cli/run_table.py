"""Prints the findings of a run or a sweep, and what they come to."""

import shutil
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from casebook.runs.records import CaseRecord, Finding, emulator_lines
from casebook.runs.store import Run
from casebook.terminal import plain, print_table

if TYPE_CHECKING:
    from casebook.runner.batch import Batch

_MOST_NAMED = 4
_OUTCOMES = ["FAULT", "inconclusive", "clean", "skipped", "not tested"]


def print_batch(batch: "Batch", fault_files: list[Path], verbose: bool) -> None:
    """Print one case check by check, or several with a line each unless `verbose`."""
    verbose = verbose or sum(len(run.cases) for run in batch.runs) <= 1
    if batch.request.sweeps:
        _print_sweep(batch)
    for run in [] if batch.request.sweeps else batch.runs:
        print_run(run, verbose)
        print(f"The run is in {run.folder}")
    for folder in dict.fromkeys(path.parent for path in fault_files):
        print(f"Each fault's reproducer and report are in {folder}")
        print('To make a chapter of one: casebook new NAME --finding "CHECK"')
    if batch.not_named:
        command = "casebook run CASE" + (" --emulate GFX" if any(run.stack.emulator for run in batch.runs) else "")
        print(f"These run only when you name them, as in `{command}`: {', '.join(batch.not_named)}.")
    if batch.left_out:
        print(f"The emulator left out these cases, which are not declared for it: {', '.join(batch.left_out)}.")
    if not verbose and not batch.request.sweeps:
        print("--verbose shows every check, and so does the book.")
        return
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
    rows = batch.sweep_rows
    names = list(dict.fromkeys(name for row in rows for name in row.parameters))
    others = [key for key in ("stack", "case") if len({getattr(row, key) for row in rows}) > 1] + [
        "verdict",
        "reason",
        "run",
    ]
    cells = [
        [*(row.parameters.get(name, "") for name in names), *(getattr(row, key) for key in others)] for row in rows
    ]
    print_table([*names, *others], [[str(cell) for cell in line] for line in cells])
    for run in {run.stack.label: run for run in batch.runs}.values():
        print(plain(f"{run.stack.label}." + " This is a control, not a ROCm result." * run.stack.is_control))
        for line in emulator_lines(run.stack, None):
            print(plain(line))


def print_run(run: Run, verbose: bool = True) -> None:
    _print_checks(run) if verbose else _print_cases(run)
    faults = sorted({found.case for found in run.findings if found.shows_fault})
    at_fault = ", ".join(faults) if verbose or len(faults) == 1 else f"{len(faults)} cases"
    control = " This is a control, not a ROCm result." if run.stack.is_control else ""
    print(plain(f"{run.stack.label}{': at fault in ' + at_fault if faults else ''}.{control}"))
    for line in emulator_lines(run.stack, run.operators if verbose else None):
        print(plain(line))


def _print_cases(run: Run) -> None:
    rows = sorted((*_outcome(record), name) for name, record in run.cases.items())
    width, columns = max(map(len, run.cases), default=0), shutil.get_terminal_size((120, 0)).columns
    print()
    for rank, reason, name in rows:
        line = plain(f"{name:{width}}  {_OUTCOMES[rank]:12}  {' '.join(reason.split())}".rstrip())
        print(line if len(line) <= columns else f"{line[: columns - 3]}...")
    print()


def _outcome(record: CaseRecord) -> tuple[int, str]:
    """A case's place in _OUTCOMES, and the reason of the check that puts it there."""
    if fault := next((found for found in record.findings if found.shows_fault), None):
        return 0, f"{fault.check}: {fault.reason}"
    shown = {found.evidence_in_words for found in record.findings if found.verdict == "reproduced"}
    elsewhere = "the fault shows in " + ("software that was examined" if "artifact" in shown else "a planted copy")
    if record.verdict is None:
        return _OUTCOMES.index("not tested"), elsewhere if shown & {"artifact", "planted"} else ""
    checks = [found for found in record.findings if found.tests_stack]
    if record.verdict == "clean":
        skipped = sum(found.verdict == "skipped" for found in checks)
        return _OUTCOMES.index("clean"), f"{skipped} of its {len(checks)} checks were skipped" if skipped else ""
    return _OUTCOMES.index(record.verdict), next(found.reason for found in checks if found.verdict == record.verdict)


def _print_checks(run: Run) -> None:
    def reason(found: Finding) -> str:
        excused = found.verdict == "reproduced" and found.evidence == run.stack.evidence and not found.blames_stack
        return "(not the stack's fault) " * excused + found.reason

    shown = [found for found in run.findings if not found.is_routine]
    rows = [[found.case, found.check, found.evidence_in_words, found.verdict, reason(found)] for found in shown]
    rows += [
        [case, f"{count} other checks", run.stack.evidence, verdict, ""] for (case, verdict), count in _routine(run)
    ]
    print_table(["case", "check", "evidence", "verdict", "reason"], rows)
