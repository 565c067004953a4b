"""Times `casebook targets` against `cat` on Debian's 1.3 GB librocsparse. Linux only.

python benchmarks/targets.py [LIBRARY]

The target: at most twice the time of `cat`, and under 200 MB.

Each time is the median of 7, with the file on disk and in the page cache. Nearly all of ours is Python's start-up.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7


def measure(command: list[str], library: Path, cached: bool) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    if not cached:
        with library.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([*command, library], stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def compare(library: Path) -> bool:
    commands = {"cat": ["cat"], "casebook targets": [sys.executable, "-m", "casebook", "targets"]}
    print(f"{library.name}: {library.stat().st_size / 1e9:.2f} GB, median of {ROUNDS} rounds")
    met = True
    for cached in (False, True):
        measure(commands["cat"], library, cached)
        rounds = [[measure(command, library, cached) for command in commands.values()] for _ in range(ROUNDS)]
        cat, ours = (statistics.median(pair[side][0] for pair in rounds) for side in (0, 1))
        peak = max(pair[1][1] for pair in rounds)
        state = "in the page cache" if cached else "from disk"
        print(f"{state:>18}: cat {cat:.3f} s, casebook targets {ours:.3f} s ({ours / cat:.2f} times), {peak:.0f} MB")
        met = met and ours <= 2 * cat and peak < 200
    return met


def unpack_rocsparse(folder: Path) -> Path:
    # In a child, whose memory then counts towards no measurement.
    program = """
import sys
from casebook.downloads import fetch
from casebook.project import ROOT
from casebook.targets.archives import tar_members

sys.path.append(str(ROOT / "notebooks"))
from rocm_packages import PACKAGES

for name, reader in tar_members(fetch(PACKAGES["librocsparse0 5.3.0"])):
    if name.endswith("librocsparse.so.0.1"):
        with open(sys.argv[1], "wb") as file:
            file.writelines(reader.at(offset, 1 << 22) for offset in range(0, reader.size, 1 << 22))
"""
    library = folder / "librocsparse.so.0.1"
    subprocess.run([sys.executable, "-c", program, library], check=True)
    return library


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if compare(Path(sys.argv[1]) if sys.argv[1:] else unpack_rocsparse(Path(scratch))) else 1)
