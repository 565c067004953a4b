"""Why a check has no verdict on its own fault, in three groups by what that means for the stack."""

from typing import Literal, get_args

# The stack failed, though not in the way that the check looks for. An "error" is the device's or a library's.
Failure = Literal["wrong result", "crash", "hang", "error"]
# Something went wrong, and the stack is neither blamed nor cleared. An "exception" is any other error of a probe.
Mishap = Literal["unconfirmed", "time-out", "exception", "unsupported", "lost link", "stopped"]
# Nothing went wrong, but the check could not be made as it must be.
Shortfall = Literal["out of reach", "out of memory", "too close to call", "unavailable"]
Cause = Literal[Failure, Mishap, Shortfall]

FAILURES: tuple[Failure, ...] = get_args(Failure)
MISHAPS: tuple[Mishap, ...] = get_args(Mishap)
