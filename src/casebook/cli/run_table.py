"""Prints a run's findings, and what they come to."""

from casebook.runs.records import Finding, emulator_lines
from casebook.runs.store import Run
from casebook.terminal import plain, print_table


def print_run(run: Run) -> None:
    def reason(found: Finding) -> str:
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
