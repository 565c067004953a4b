"""Recovers a finding's cause from a run that was stored before findings had that field."""

import re

from casebook.runs.causes import Cause
from casebook.worker.errors import FAULTY_KINDS, classify_error

_STOPPED_BY = re.compile(r"(?:^|[:;] |\()(crashed|timed out|error|out of memory): ")
_PHRASES: dict[str, Cause] = {
    "^the notebook stopped": "stopped",
    "the link to the stack was lost": "lost link",
    "in a fresh process|is not confirmed|was cut short|emulator itself|did not fail|no edge is exact": "unconfirmed",
    "the emulator (lacks|cannot run)": "unsupported",
}


def cause_from_reason(verdict: str, evidence: str, reason: str) -> Cause:
    """Reads the sentences that the releases up to 0.1 wrote."""
    if verdict == "skipped":
        return "unavailable"
    phrase = next((cause for pattern, cause in _PHRASES.items() if re.search(pattern, reason)), None)
    if phrase == "stopped" or not (stopped := _STOPPED_BY.search(reason)):
        return phrase or "out of reach"
    if stopped[1] in ("timed out", "out of memory"):
        return "time-out" if stopped[1] == "timed out" else "out of memory"
    if stopped[1] == "error" and classify_error(reason) not in FAULTY_KINDS:
        return "exception"
    return "unconfirmed" if evidence == "emulated" else "crash" if stopped[1] == "crashed" else "error"
