"""Takes this machine's names out of text that is to be stored. Both ends of the link apply it."""

from __future__ import annotations

import contextlib
import functools
import getpass
import os
import platform
import re
import sys
from typing import Any

# Accounts and hosts so common that they name nobody, and that are ordinary words in a finding.
_COMMON = {"root", "user", "admin", "ubuntu", "localhost", "runner", "test", "model", "device", "gpu", "cpu"}
_COMMON |= {"amd", "rocm", "cuda", "torch", "nvidia", "radeon", "linux", "debian", "fedora", "arch", "python"}
# A machine is often named for its card, and the same word in a finding means the card.
_TECHNICAL = re.compile(r"(gfx|mi|r?t?x|[ahrvw]|b?fp?|u?int|b?float|conv|layer|rocm|cuda)-?\d\w*", re.I)

# Where a name that may also be a word, such as `max` or `stack`, can only be a name: what stands before it, and after.
_LABELLED = r"""\b(?:{})["']?(?:=|: ?)["']?"""
_AS_USER = [
    (r"torchinductor_|pytest-of-|\b[ug]id=\d+\(", ""),
    (_LABELLED.format("user|user_?name|logname"), r"(?![(=])"),
    (r"(?<![\w.-])", r"(?=@[a-z<])"),
]
_AS_HOST = [
    (r"[\w>]@|(?<![\w:\\])\\\\|://|\bLinux |\btfevents\.\d+\.", ""),
    (_LABELLED.format("host|host_?name|node_?name|computername"), r"(?![(=])"),
    (r"(?<![\w.-])", r"(?=:\d{3,}| kernel:)"),
]
_ABSOLUTE_PATH = re.compile(r"""(?<![\w.:/\\>)\]])(?:~|[A-Za-z]:)?(?:[\\/]+[^\\/\s'":,;()]+)+""")
_TEMPORARY = r"[\\/](?:te?mp|shm|scratch)[\\/]+"


def without_names(text: str) -> str:
    for pattern, replacement in _rules():
        text = pattern.sub(replacement, text)
    return text


@functools.lru_cache(maxsize=None)
def _rules() -> list[tuple[re.Pattern[str], Any]]:
    folders = {sys.base_prefix: "<python>", sys.prefix: "<python>", os.path.expanduser("~"): "~"}
    named = [(host, ("<host>", _AS_HOST)) for host in (platform.node(), platform.node().split(".")[0])]
    with contextlib.suppress(OSError):
        folders.setdefault(os.getcwd(), ".")
    with contextlib.suppress(OSError, KeyError, ImportError):
        named.append((getpass.getuser(), ("<user>", _AS_USER)))
    plain = [
        (rf"(?<![\w.]){re.escape(folder)}(?![\w-])", folders[folder])
        for folder in sorted(folders, key=len, reverse=True)
        if len(folder) > 4
    ]
    plain += [
        (r"(?<![\w.])(?:/home|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s'\":]+", "~"),
        (r"\bGPU-[0-9a-fA-F][0-9a-fA-F-]{15,}", "GPU-<serial>"),
        (r"(?<=hostname=)[^\s;]+", "<host>"),
    ]
    rules: list[tuple[re.Pattern[str], Any]] = [(re.compile(pattern), label) for pattern, label in plain]
    for name, (label, settings) in named:
        if len(name) > 1 and name.lower() not in _COMMON:
            rules += _rules_for_name(name, label, settings)
    return rules


def _rules_for_name(name: str, label: str, settings: list[tuple[str, str]]) -> list[tuple[re.Pattern[str], Any]]:
    """A name such as `lab-7` is taken out wherever it stands, and one that may be a word only where it is a name."""
    word, relabel = re.escape(name), rf"\g<1>{label}"
    if not name.replace("_", "").isalpha() and not _TECHNICAL.fullmatch(name):
        return [(re.compile(rf"(?<![a-z\d]){word}(?![a-z\d])", re.I), label)]
    # A folder of that name, or the part of a temporary file's name that makes it one person's.
    folder = re.compile(rf"([\\/]){word}(?=[\\/]|\.?$)", re.I)
    temporary = re.compile(rf"({_TEMPORARY}(?:[^\\/]*[_.-])?){word}(?![a-z\d])", re.I)
    rules: list[tuple[re.Pattern[str], Any]] = [
        (re.compile(rf"({before}){word}(?![\w-]){after}", re.I), relabel) for before, after in settings
    ]
    return [*rules, (_ABSOLUTE_PATH, lambda path: temporary.sub(relabel, folder.sub(relabel, path[0])))]
