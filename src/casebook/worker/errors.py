"""Says whose an error is: the device's, a library's, lack of memory, or a clean refusal of the call."""

from __future__ import annotations

import re
import signal
from typing import Iterator, Literal

# A "refusal" is any error that leaves the stack sound, whether it is the caller's mistake or a call that is declined.
ErrorKind = Literal["device", "library", "memory", "refusal"]
FAULTY_KINDS: tuple[ErrorKind, ...] = ("device", "library")

_LIBRARY = r"(?:cu|hip|roc)(?:blas(?:lt)?|dnn|fft|solver|sparse(?:lt)?|rand)|miopen|[nr]ccl|magma|(?:hip|nv)rtc"
# The first match wins, since torch puts "HIP error:" before a library's status and before a failed allocation.
_SIGNS: tuple[tuple[ErrorKind, str], ...] = (
    ("device", r"illegal memory access|Memory access fault by GPU|unspecified launch failure"),
    ("memory", r"out[ _]?of[ _]?memory|\bMemoryError|can(?:'t|not) allocate memory|not enough memory|bad_alloc"),
    ("memory", r"ALLOC(?:ATION)?_?FAILED|rocblas_status_memory_error|hipErrorMemoryAllocation"),
    ("memory", r"Resource_?Exhausted|OOM when allocating"),
    # torch sends a product to a BLAS library only once it has checked it, so that library has no right to refuse.
    ("library", r"blas(?:lt)?_status_not_(?:supported|implemented)"),
    ("refusal", rf"(?:{_LIBRARY})_?(?:status_?)?(?:not_?supported|not_?implemented|UnsupportedOp)"),
    ("refusal", r"device-side assert triggered|invalid device ordinal|no (?:ROCm|CUDA)-capable device"),
    ("refusal", r"when stream is capturing|previous error during capture"),
    ("refusal", r"ncclInvalid(?:Usage|Argument)|ncclRemoteError"),
    ("library", rf"\b(?:{_LIBRARY})(?:\(HIP\))?:? error\b|\b(?:{_LIBRARY})_?status_?(?!_?success)[a-z]"),
    ("library", rf"when calling `\s*(?:{_LIBRARY})|\b(?:cu|hip)fft_(?:\w+_(?:failed|error)|invalid_\w+)|rtc_error"),
    ("library", r"No suitable algorithm was found|unable to find (?:an engine|a valid cuDNN algorithm)"),
    ("library", r"PassManager::run failed|Blas \w+ launch failed|JIT compilation failed"),
    ("device", r"\b(?:HIP|CUDA|ROCm)(?: driver)? error\b|\bhipError|\bcudaError|\b(?:HIP|CUDA|ROCM)_ERROR_"),
    ("device", r"HSA_STATUS_ERROR|Triton Error \[(?:HIP|CUDA)\]"),
)
_GRAVEST_FIRST: tuple[ErrorKind, ...] = ("device", "library", "memory", "refusal")


def classify_error(text: str) -> ErrorKind:
    """The kind of one error, from its message. The name of its class may come first."""
    return next((kind for kind, signs in _SIGNS if re.search(signs, text, re.I)), "refusal")


def classify_exception(error: BaseException) -> ErrorKind:
    """The gravest kind among an exception and those that led to it."""
    return min((classify_error(spell_error(link)) for link in error_chain(error)), key=_GRAVEST_FIRST.index)


def spell_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def spell_death(status: int | None) -> str:
    """How a process ended, from its exit status, which is negative for a signal."""
    if status is not None and status < 0:
        names = {int(known): known.name for known in signal.Signals}
        return f"killed by {names.get(-status, f'signal {-status}')}"
    code = f"0x{status:08X}" if status and status > 255 else status  # Windows gives an NTSTATUS
    return f"the worker ended with status {code}"


def error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, then the one that led to it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
