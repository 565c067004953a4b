"""The thorough check of the emulator's cache. A damaged file there can look just like a fault in AMD's library."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from casebook.emulator.debian import MANIFESTS, emulator_cache
from casebook.emulator.manifest import first_damage
from casebook.emulator.toolchain import MANIFEST_SUFFIX


def damage() -> str:
    """Read every file that was unpacked or compiled. Returns "", or a sentence that names a damaged one.

    The next start fetches or compiles that again. Work that began before then may have used it, so every process that
    was already running gets the same answer from now on. A later call reads only the files that have changed.
    """
    cache = emulator_cache()
    roots = {manifest: manifest.parent.parent for manifest in cache.glob(f"*/{MANIFESTS}/*.gz")}
    roots |= {manifest: manifest.parent for manifest in cache.glob(f"compiled-*/**/*{MANIFEST_SUFFIX}")}
    with ThreadPoolExecutor(4) as pool:
        problems = pool.map(lambda manifest: first_damage(manifest, roots[manifest], thorough=True), roots)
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


def _discard(cache: Path, manifests: list[Path]) -> None:
    """With them goes all that was compiled, since a damaged file may have had a part in it."""
    for manifest in manifests:
        manifest.unlink(missing_ok=True)
    for folder in cache.glob("compiled-*"):
        shutil.rmtree(folder, ignore_errors=True)
    for archive in cache.glob("miopen/*.zip"):
        archive.unlink(missing_ok=True)
