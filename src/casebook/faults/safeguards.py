"""What an emulated result needs before it counts, since a bug in an emulator looks just like a fault of a GPU.

Each function returns why a result decides nothing, or "" if it stands.
"""

from collections.abc import Sequence

from casebook.cases import Case
from casebook.emulator.integrity import damage
from casebook.stack import Outcome

NO_TIMING = "an emulator has no timing, so it cannot clear a fault that comes and goes"
NO_REPLAY = "it does not fail when it is called alone, so it has no control on the emulator"
# A process that dies takes its activity with it. Only a kernel's stray access prints this.
KERNEL_FAULT = "Memory access fault by GPU"


def doubt_about_times(outcomes: Sequence[Outcome]) -> str:
    """The slowdown oracle declines the book's emulator by itself, but cannot tell that it runs on AMD's."""
    return "a time on an emulator says nothing of a card" if any(outcome.is_timed for outcome in outcomes) else ""


def doubt_about_pass(passes: Sequence[Outcome], case: Case) -> str:
    if case.beyond_emulators:
        return f"no emulator can clear this case: {case.beyond_emulators}"
    for outcome in passes:
        if doubt := _no_kernel(outcome):
            return doubt
        suspects = case.hunt.operators
        if outcome.activity and suspects and not outcome.activity.on_amd.keys() & suspects:
            on_cpu = [operator for operator in suspects if operator in outcome.activity.on_cpu]
            if on_cpu:
                return f"{', '.join(on_cpu)} ran on the CPU, not on AMD's kernels"
            return f"none of the suspect operators ({', '.join(suspects)}) ran on AMD's kernels"
    return ""


def doubt_about_fault(failure: Outcome, controls: Sequence[Outcome]) -> str:
    """`controls` are the same work where the fault is not expected, as at a smaller size."""
    if failure.status == "timed out":
        return "an emulator has no timing, so a time-out there shows nothing"
    if damaged := damage():
        return damaged
    if failure.status == "crashed" and failure.activity:
        if not failure.says(KERNEL_FAULT):
            return "no AMD kernel is known to have caused it, and the emulator itself may have"
    elif doubt := _no_kernel(failure):
        return doubt
    if not any(_is_right_control(control, failure) for control in controls):
        return "no control is right on AMD's kernels in the same emulator, so the emulator itself may be at fault"
    return ""


def doubt_about_work(passed: bool, outcomes: Sequence[Outcome], control: Outcome | None, case: Case) -> str:
    """For a verdict that a notebook drew from these probes, some of which may only have made a reference."""
    if stopped := next((outcome for outcome in outcomes if outcome.status in ("unsupported", "timed out")), None):
        return stopped.reason
    if not outcomes:
        return "no probe ran on the emulator"
    if doubt := doubt_about_times(outcomes):
        return doubt
    doubts = [
        doubt_about_pass([outcome], case) if passed else doubt_about_fault(outcome, [control] if control else [])
        for outcome in outcomes
    ]
    return doubts[0] if all(doubts) else ""


def _is_right_control(control: Outcome, failure: Outcome) -> bool:
    if not control.ok or control.evidence != "emulated" or _no_kernel(control):
        return False
    failed = failure.activity.on_amd.keys() if failure.activity else None
    return not (failed and control.activity) or bool(failed & control.activity.on_amd.keys())


def _no_kernel(outcome: Outcome) -> str:
    activity = outcome.activity
    if not activity or activity.ran_a_kernel:  # AMD's own emulator counts nothing, and runs every operator
        return ""
    return f"no AMD kernel ran: {', '.join(sorted(activity.on_cpu)) or 'all of the work'} ran on the CPU"
