"""What an emulated result needs before it counts, since a bug in an emulator looks just like a fault of a GPU.

Each function returns why a result decides nothing, or "" if it stands. On hardware, every result does.
"""

from collections.abc import Iterable, Sequence

from casebook.cases import Case
from casebook.emulator.integrity import damage
from casebook.runs.records import Operators
from casebook.stack import Outcome
from casebook.stack.activity import Activity
from casebook.worker.emulators import IN_PLACE_OF

# A process that dies takes its activity with it. Only a kernel's stray access prints this.
KERNEL_FAULT = "Memory access fault by GPU"


def doubt_about_times(outcomes: Sequence[Outcome]) -> str:
    """The slowdown oracle declines the book's emulator by itself, but cannot tell that it runs on AMD's."""
    is_timed = any(outcome.is_timed and outcome.evidence == "emulated" for outcome in outcomes)
    return "a time on an emulator says nothing of a card" if is_timed else ""


def doubt_about_libraries(counts: Iterable[Activity | Operators | None]) -> str:
    """Doubt a pass that ran on a substitute for a library that this build lacks for the card."""
    libraries = [name for count in counts if count for names in count.on_amd.values() for name in names]
    return next((f"it ran on {name}, which a card would use" for name in libraries if IN_PLACE_OF in name), "")


def doubt_about_pass(passes: Sequence[Outcome], case: Case | None, repeated: bool = False) -> str:
    """Doubt passes that prove nothing. `repeated` is whether they were to rule out a fault that comes and goes."""
    if not any(outcome.evidence == "emulated" for outcome in passes):
        return ""
    if doubt := doubt_about_times(passes):
        return doubt
    if case and case.beyond_emulators:
        return f"no emulator can clear this case: {case.beyond_emulators}"
    for outcome in passes:
        if doubt := _no_kernel(outcome):
            return doubt
        if case and (doubt := doubt_about_libraries([outcome.activity])):
            return doubt
        suspects = case.hunt.operators if case else []
        if outcome.activity and suspects and not outcome.activity.on_amd.keys() & suspects:
            on_cpu = [operator for operator in suspects if operator in outcome.activity.on_cpu]
            if on_cpu:
                return f"{', '.join(on_cpu)} ran on the CPU, not on AMD's kernels"
            return f"none of the suspect operators ({', '.join(suspects)}) ran on AMD's kernels"
    return "an emulator has no timing, so it cannot clear a fault that comes and goes" if repeated else ""


def doubt_about_fault(failure: Outcome, controls: Sequence[Outcome]) -> str:
    """Doubt a failure that the emulator may have caused. `controls` are the same work where none is expected."""
    if failure.evidence != "emulated":
        return ""
    if doubt := doubt_about_times([failure]):
        return doubt
    if failure.status == "timed out":
        return "an emulator has no timing, so a time-out there shows nothing"
    if damaged := damage():
        return damaged
    if failure.status == "crashed" and failure.activity:
        if not failure.says(KERNEL_FAULT):
            return "no AMD kernel is known to have caused it, and the emulator itself may have"
    elif not failure.get("before_any_kernel") and (doubt := _no_kernel(failure)):
        return doubt
    if not any(_is_right_control(control, failure) for control in controls):
        return "no control is right on AMD's kernels in the same emulator, so the emulator itself may be at fault"
    return ""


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
