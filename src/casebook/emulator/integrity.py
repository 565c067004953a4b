"""The thorough check of the emulator's cache. A damaged file there can look just like a fault in AMD's library."""

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from casebook.emulator.debian import MANIFESTS, emulator_cache
from casebook.emulator.manifest import first_damage, last_writes
from casebook.emulator.toolchain import MANIFEST_SUFFIX


def damage() -> str:
    """Read every file that was unpacked or compiled. Returns "", or a sentence that names a damaged one.

    The next start fetches or compiles that again. Work that began before then may have used it, so every process that
    was already running gets the same answer from now on.
    """
    cache = emulator_cache()
    roots = {manifest: manifest.parent.parent for manifest in cache.glob(f"*/{MANIFESTS}/*.gz")}
    roots |= {manifest: manifest.parent for manifest in cache.glob(f"compiled-*/**/*{MANIFEST_SUFFIX}")}
    with ThreadPoolExecutor(4) as pool:
        problems = pool.map(_read_through, roots, roots.values())
        damaged = {manifest: problem for manifest, problem in zip(roots, problems, strict=True) if problem}
    note = cache / "last-damage"
    if damaged:
        problem = next(iter(damaged.values()))
        with contextlib.suppress(OSError):
            note.write_text(problem, encoding="utf-8")
            _discard(cache, list(damaged))
    elif note.is_file() and note.stat().st_mtime > psutil.Process().create_time():
        problem = note.read_text(encoding="utf-8")
    else:
        return ""
    return f"the emulator's cache was damaged ({problem}). The next start mends it, so run this again"


def _read_through(manifest: Path, root: Path) -> str | None:
    """Check a manifest's files in full, unless they passed within the hour and have not been written since."""
    note, writes = manifest.with_suffix(".sound"), last_writes(manifest, root).encode()
    with contextlib.suppress(OSError):
        if note.read_bytes() == writes and time.time() - note.stat().st_mtime < 3600:
            return ""
    if (problem := first_damage(manifest, root, thorough=True)) == "":
        with contextlib.suppress(OSError):
            note.write_bytes(writes)
    return problem


def _discard(cache: Path, manifests: list[Path]) -> None:
    """Remove these manifests and all that was compiled, since a damaged file may have had a part in it."""
    for manifest in manifests:
        manifest.unlink(missing_ok=True)
    for folder in cache.glob("compiled-*"):
        shutil.rmtree(folder, ignore_errors=True)
    for archive in cache.glob("miopen/*.zip"):
        archive.unlink(missing_ok=True)
