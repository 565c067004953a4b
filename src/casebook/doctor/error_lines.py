"""Finds the line that says why a program failed, whatever the error. book/_static/diagnose.js does the same."""

import re
from collections.abc import Callable
from itertools import islice

from casebook.doctor.circumstances import definitions
from casebook.doctor.pasted_text import Paste, line_at

_ROCM = r"\b(?:hip|hsa|rocm|amdgpu|kfd|miopen|rocblas|rccl|nccl|migraphx|ggml|zluda)"
# The most telling kind comes first. Within a kind the last line wins, since a program stops at its last error.
KINDS = [
    r"\b(?:hip|rocm|cuda|rocblas|miopen|nccl|llvm) error ?:|hsa_status_error|ggml_assert\(|what\(\): ",
    r"\b[a-z_.]*[a-z](?:error|exception): +\S|\bexception(?: message)?: +\S|exception during processing !+ +\S",
    r"\berror(?: ?:|\] )|level=error|\bfatal(?: error)? ?:|assertion [^\n]{0,200}failed|exception code: 0x"
    r"|panicked at|^panic: |check failed: |(?:^|\s)f\d{4} [\d:.]+ ",
    rf"\bamdgpu[^\n]{{0,80}} error |{_ROCM}[^\n]{{0,120}}\b(?:fail(?:ed|ure)|unable to)\b|(?:^|[\d)] )error +\S"
    r"|cannot import name|cannot open shared object file|undefined symbol: "
    r"|_status_\w*(?:error|fail)|failed to be inspected|timed out waiting for|blocked for more than \d|\bbug: kernel",
    r"segmentation fault|segfault at |core[ -]dump|sigsegv|sigabrt|sigill|/segv|bus error|fatal exception|^killed *$"
    r"|illegal instruction|(?:free|malloc)\(\): |double free|unwinding panic|ggml_abort"
    r"|exit(?:ed with)? code:? 13[2-9]\b|process has terminated|runner has unexpectedly stopped"
    r"|traceback \(most recent call last\)",
]
# These only report that something else failed, so they are quoted only when nothing else can be.
ECHO = (
    r"see root cause above|see stack trace|childfailederror|enginedeaderror|initialization failed due to an exception"
    r"|error running command|process has terminated|traceback \(most recent|subprocess-exited-with-error"
    r"|cancellederror|eoferror|brokenpipeerror|failed to load model|unable to load model|failed to be inspected"
)
# A line is no failure if one of these stands before the error's end: a warning, source code, or a measurement.
QUIET = (
    r"\bwarn|[a-z]warning|\bw\d{4} |\bdebug\b|\b(?:raise|except|return|def|class|if) +[\w.(]*(?:error|exception)"
    r"|\b(?:0|no|without) (?:errors?|fail)|\b(?:mean|max|abs|absolute|relative|squared|train|test) error"
)
# Nor if it holds one of these, which healthy programs print.
CHATTER = (
    r"fatal: no names found|fatal: not a git|pip's dependency resolver|unable to register cu|\bras\b[^\n]*optional"
    r"|\[comfyui-manager\]|failed to find ggml_backend_(?:init|score)"
)
# Only a line with one of these is worth the patterns' time.
_HINT = re.compile(
    r"error|exception|fa(?:il|tal|ult)|assert|what\(|unable|dump|sig|traceback|runner|terminat|kill|panic|f\d{4} "
    r"|cannot|undefined|timed out|segv|illegal|free|malloc|abort|exit|blocked|bug: "
)
# After this many harmless sightings of one sign of failure, the rest are taken to be harmless too.
_MOST_SIGNS = 100


def failing_line(text: Paste, is_known: Callable[[str], bool], accept_echo: bool) -> str | None:
    lines = [line for line in reversed(text.distinct_lines) if _HINT.search(line.lower())]
    for echoes_too in sorted({False, accept_echo}):
        for kind in map(re.compile, KINDS):
            for line in lines:
                lower = line.lower()
                found = kind.search(lower)
                if not found or re.search(QUIET, lower[max(found.start() - 200, 0) : found.end()]):
                    continue
                quoted = line_at(line, found.start())
                if re.search(CHATTER, quoted.lower()) or is_known(quoted):
                    continue
                if echoes_too or not re.search(ECHO, quoted.lower()):
                    return quoted
    return None


def line_with_a_sign(text: Paste, is_excused: Callable[[str], bool]) -> str | None:
    """A line that shows a failure without the form of an error, such as a build step that stopped."""
    for pattern in definitions()["failure-sign"].patterns:
        for seen in islice(text.find(pattern), _MOST_SIGNS):
            line = line_at(text.plain, seen.start())
            is_quiet = re.search(f"{QUIET}|{CHATTER}", line.lower().replace("nccl warn", ""))
            if not is_quiet and not is_excused(line):
                return line
    return None
