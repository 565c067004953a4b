"""How long `casebook doctor` takes on a paste and on large logs, beside `grep` for the same strings.

Run it with the book's Python: python benchmarks/doctor.py

Each time is the median of 5, with start-up. `grep -iF` misses the error in the UTF-16 log.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from casebook.cases import all_cases
from casebook.cases.error_index import entries

LOG_BYTES = 50_000_000
RUNS = 5
ERROR = "AMD arch: gfx1100\nRuntimeError: HIP error: invalid device function\n"
TRAINING = "2026-01-05 10:00:00 INFO step {n} loss 0.{n} lr 3e-4 tokens/s 18211 grad_norm 1.{n}\n"
# Each line looks like something that the doctor reads, which is its slowest input.
RUNTIME = ":3:hip_module.cpp :{n}: us: \x1b[32mhipLaunchKernel\x1b[0m name: rocm gfx1100 torch gpu arch error: amd █\n"


def log(line: str, size: int) -> str:
    half = "".join(line.format(n=n) for n in range(size // 2 // len(line.format(n=100_000).encode())))
    return half + ERROR + half


def median_seconds(command: list[str]) -> tuple[float, bytes]:
    times = []
    for _ in range(RUNS):
        started = time.perf_counter()
        output = subprocess.run(command, capture_output=True).stdout
        times.append(time.perf_counter() - started)
    return statistics.median(times), output


def main() -> None:
    inputs = {
        "a paste": (0.5, lambda: log(TRAINING, 10_000).encode()),
        "a training log": (5, lambda: log(TRAINING, LOG_BYTES).encode()),
        "a training log in UTF-16": (5, lambda: log(TRAINING, LOG_BYTES // 2).encode("utf-16")),
        "a coloured HIP log": (5, lambda: log(RUNTIME, LOG_BYTES).encode()),
    }
    strings = [f"-e{string}" for entry in entries(all_cases()) for string in entry.strings]
    print(f"{'input':26} {'MB':>6} {'doctor':>8} {'target':>8} {'grep -iF':>9}   (median of {RUNS}, with start-up)")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input.log")
        for name, (target, make) in inputs.items():
            size = path.write_bytes(make())
            seconds, output = median_seconds([sys.executable, "-m", "casebook", "doctor", str(path), "--json"])
            if [problem["id"] for problem in json.loads(output)["problems"]] != ["invalid-device-function"]:
                sys.exit(f"The doctor misread {name}.")
            baseline = "absent"
            if shutil.which("grep"):
                grep_seconds, count = median_seconds(["grep", "-ciF", *strings, str(path)])
                baseline = f"{grep_seconds:.2f} s" if int(count) else "misses it"
            print(f"{name:26} {size / 1e6:6.2f} {seconds:6.2f} s {target:6.1f} s {baseline:>9}")


if __name__ == "__main__":
    main()
