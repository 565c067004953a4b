"""Tells from inside a process whether its GPU is an emulator's, and what ran there."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
from typing import Any, TypedDict

# The signs of AMD's own emulator, from https://github.com/ROCm/rocm-systems, under emulation/mirage/rocjitsu/src:
# - lib.rs at 049fd59 preloads librocjitsu.so (librocjitsu_kmd.so in other versions), and sets the first variable.
# - dbt.rs at 0cd27ba names librocjitsu_hooks.so in HSA_TOOLS_LIB, to translate one target's kernels for another card.
# Each workload that mirage starts carries the second variable. librocjitsu_dbi_hooks.so only instruments a real card.
_ROCJITSU_LIBRARY = re.compile(r"\blibrocjitsu(_kmd|_hooks)?\.so")
_ROCJITSU_VARIABLES = ("ROCJITSU_RUNTIME_DIR", "MIRAGE_SESSION")
EMULATOR_FOLDER = os.path.join("casebook", "emulator", "")  # the bridge's functions stand for a GPU build's own
# It keeps MIOpen to these solvers, on a card and on the book's emulator. Semicolons separate them.
SOLVER_VARIABLE = "MIOPEN_DEBUG_FIND_ONLY_SOLVER"

# Between two libraries' names, where the emulator's build lacks the one that a card would use.
IN_PLACE_OF = " in place of "


class KernelLaunch(TypedDict, total=False):
    """The launches of one kernel with one shape. Where launches are only listed, it has the first three keys."""

    name: str
    grid: list[int]  # in workgroups
    block: list[int]
    launches: int
    id_reads: list[str]


class ActivityReport(TypedDict, total=False):
    """The fields of the book's `Activity`, as they cross the link. If the worker died, it has only `lacks`."""

    on_amd: dict[str, dict[str, int]]
    on_cpu: dict[str, int]
    kernels: list[KernelLaunch]
    lacks: list[str]


def own_emulator() -> Any:
    """The book's emulator, which announces itself as Python starts. None in any other Python."""
    return sys.modules.get("casebook_emulator")


def has_bridge() -> bool:
    """Whether "cuda" is the emulator's imitation, which is a dispatch mode. A ROCm build of torch needs none."""
    return bool(own_emulator() and own_emulator().has_bridge)


def take_activity() -> ActivityReport | None:
    """What the book's emulator did since this was last called."""
    return own_emulator().take_activity() if own_emulator() else None


def is_unsupported(error: BaseException) -> bool:
    return bool(own_emulator()) and type(error).__name__ == "Unsupported"


def under_rocjitsu() -> bool:
    libraries = [os.environ.get("LD_PRELOAD", ""), os.environ.get("HSA_TOOLS_LIB", "")]
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as mapped:
        libraries.append(mapped.read())
    return any(map(_ROCJITSU_LIBRARY.search, libraries)) or any(map(os.environ.get, _ROCJITSU_VARIABLES))


# Last, since the emulator imports this module.
if "CASEBOOK_EMULATOR" in os.environ:
    importlib.import_module("casebook_emulator")  # it must fail, rather than let the emulator pass for a card
