"""Loads AMD's libraries, and tells each where its own files are."""

import ctypes
import os
from functools import cache
from pathlib import Path

from casebook.emulator import toolchain
from casebook.emulator.activity import ActivityLog
from casebook.emulator.builds import TITLES, RocmBuild, with_needs
from casebook.emulator.cards import Card
from casebook.emulator.library_cache import LibraryCache


def load_library(build: RocmBuild, name: str, card: Card, activity: ActivityLog, kept: LibraryCache) -> ctypes.CDLL:
    parts = build.parts_for(name)
    if any(part.missing() for part in parts):
        from casebook.downloads import Unavailable

        try:
            for part in parts:
                part.unpack()
        except Unavailable as error:
            raise activity.lacks(f"{TITLES[name]}: {error}") from None
    file = build.file(name)
    if not file:
        raise activity.lacks(f"{TITLES[name]}, which it cannot have from this ROCm")
    # Without its kernels for a card, a library aborts the process. That is a gap in this build, and no fault.
    for needed in with_needs(name):
        if (folder := _kernel_folder(build, needed)) and not any(folder.rglob(f"*{card.target}*")):
            raise activity.lacks(f"kernels for {card.target} in this build of {TITLES[needed]}")
    os.environ.update(kept.variables | _settings(build))
    try:
        return ctypes.CDLL(str(file))
    except OSError as error:
        raise activity.lacks(f"what {TITLES[name]} needs to load ({error})") from None


def _kernel_folder(build: RocmBuild, library: str) -> Path | None:
    return next((found for folder in build.folders for found in folder.glob(f"{library}/**/library")), None)


def _settings(build: RocmBuild) -> dict[str, str]:
    settings: dict[str, str] = {}
    if not build.parts:
        return settings
    # Debian's builds look under /usr.
    root, tools = build.parts["hip"].root, _compiler_folder()
    for variable, library in (("ROCBLAS_TENSILE_LIBPATH", "rocblas"), ("HIPBLASLT_TENSILE_LIBPATH", "hipblaslt")):
        if folder := _kernel_folder(build, library):
            settings[variable] = str(folder)
    headers = toolchain.clang_headers(tools)
    return settings | {
        "MIOPEN_DEBUG_CONV_WINOGRAD": "0",  # Debian leaves these kernels out, though MIOpen still offers them
        "MIOPEN_SYSTEM_DB_PATH": str(root / "usr/share/miopen/db"),
        "HIPRTC_COMPILE_OPTIONS_APPEND": f"--sysroot={tools} -isystem {headers}/include",
    }


@cache
def _compiler_folder() -> Path:
    """A path to the compiler's folder that has no space, since hipRTC splits its options at each one."""
    return Path(f"/proc/self/fd/{os.open(toolchain.compiler().root, os.O_RDONLY)}")
