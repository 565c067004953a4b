"""Finds the line that says why a program failed, whatever the error. book/_static/diagnose.js does the same."""

import re
from collections.abc import Callable
from itertools import islice

from casebook.doctor.pasted_text import Paste, line_at

_ROCM = r"\b(?:hip|hsa|rocm|amdgpu|kfd|miopen|rocblas|rccl|nccl|migraphx|ggml|zluda)"
# The most telling kind comes first. Within a kind the last line wins, since a program stops at its last error.
KINDS = [
    r"\b(?:hip|rocm|cuda|rocblas|miopen|nccl|llvm) error ?:|hsa_status_error|ggml_assert\(|what\(\): ",
    r"\b[a-z_.]*[a-z](?:error|exception): +\S|\bexception(?: message)?: +\S|exception during processing !+ +\S",
    r"\berror(?: ?:|\] )|level=error|\bfatal(?: error)? ?:|assertion [^\n]{0,400}failed|exception code: 0x"
    r"|panicked at|^panic: |check failed: |(?:^|\s)f\d{4} [\d:.]+ |error loading model: "
    r"|\b(?:assertion|notimplemented)error *$",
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
    r"|\[comfyui-manager\]|failed to find ggml_backend_(?:init|score)|on the given system|could not collect"
)
# A frame of a Python or a native stack. Those of the plumbing stand in every traceback, and say nothing.
FRAME = r'file "[^"]+", line \d|\.py:\d+ in |#\d+ .* in |\.so[.\d]*\(|\.dll\b|ggml_cuda_compute_forward: '
PLUMBING = (
    r'torch[\\/]+(?:nn[\\/]+modules[\\/]+(?:module|container)|_ops|_tensor|autograd)|importlib|contextlib|file "<'
)
SOURCE_LINE = r'(", line \d[^\n]*)\n(?![^\n]*File ")'  # joins a frame to its line of code
SCENE_REACH, SCENE_LINE, SCENE_FRAMES = 4000, 1000, 5  # characters on each side and in the line, and frames
# Only a line with one of these is worth the patterns' time.
_HINT = re.compile(
    r"error|exception|fa(?:il|tal|ult)|assert|what\(|unable|dump|sig|traceback|runner|terminat|kill|panic|f\d{4} "
    r"|cannot|undefined|timed out|segv|illegal|free|malloc|abort|exit|blocked|bug: "
)
# Someone who pastes so few lines has picked them for their trouble, so a mere word of it will do, even in a warning.
FEW_LINES = 6
# After this many harmless sightings of one sign of failure, the rest are taken to be harmless too.
_MOST_SIGNS = 100


def failing_line(text: Paste, is_known: Callable[[str], bool], accept_echo: bool) -> str | None:
    found = _failure(text, is_known, accept_echo)
    return found and found[1]


def scene_of(text: Paste) -> str:
    """The failing line, the two after it, and the frames that led to it: the nearest first, as that says most."""
    found = _failure(text, lambda _: False, accept_echo=True)
    line = found[0] if found else text.plain.rstrip().rpartition("\n")[2]
    place = text.plain.rfind(line)
    before = re.sub(SOURCE_LINE, r"\1 ", text.plain[max(place - SCENE_REACH, 0) : place]).split("\n")[::-1]
    after = text.plain[place + len(line) : place + len(line) + SCENE_REACH].split("\n")[1:]
    above, below = (
        [it for it in side if re.search(FRAME, it.lower()) and not re.search(PLUMBING, it.lower())]
        for side in (before, after)
    )
    frames = above if above and "most recent call first" not in "".join(after[:4]).lower() else below
    # A very long line is a whole log that lost its line breaks, so only the quoted part of it counts.
    lines = [found[1] if found and len(line) > SCENE_LINE else line, *after[:2], *frames[:SCENE_FRAMES]]
    return "\n".join(it[:SCENE_REACH] for it in lines)


def _failure(text: Paste, is_known: Callable[[str], bool], accept_echo: bool) -> tuple[str, str] | None:
    """The whole line, and the part of it to quote."""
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
                    return line, quoted
    return None


def line_with_a_sign(text: Paste, signs: list[str], is_excused: Callable[[str], bool]) -> str | None:
    """A line that shows a failure without the form of an error, such as a build step that stopped."""
    for pattern in signs:
        for seen in islice(text.find(pattern), _MOST_SIGNS):
            line = line_at(text.plain, seen.start())
            is_quiet = re.search(f"{QUIET}|{CHATTER}", line.lower().replace("nccl warn", ""))
            if not is_quiet and not is_excused(line):
                return line
    return None


def line_of_trouble(text: Paste, words: list[str], is_excused: Callable[[str], bool]) -> str | None:
    """The first line with one of these words in a short text, or the last line of a long one unless it is a warning."""
    lines = [line for line in text.distinct_lines if line.strip()]
    if len(lines) > FEW_LINES:
        lines = [line for line in lines[-1:] if not re.search(QUIET, line.lower())]
    for line in (line_at(it, 0) for it in lines):
        if re.search("|".join(words), line.lower()) and not re.search(CHATTER, line.lower()) and not is_excused(line):
            return line
    return None
