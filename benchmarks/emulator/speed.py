"""The emulator's speed beside the CPU's own sgemm, and beside any other program that does the first layer.

    python benchmarks/emulator/speed.py [--target GFX] [--beside COMMAND]

Each time is the median of five calls, after one that loads and compiles the kernel. COMMAND is timed whole, once, and
so is a whole emulated Python that does the same work.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import time

from casebook.emulator.launcher import emulated_python, prepare

EDGE_LAYER, SQUARE_LAYER = (256, 3, 524_289), (256, 256, 262_144)
ONE_CALL = "import torch; torch.nn.Linear({}, {}).requires_grad_(False).cuda()(torch.ones({}, 256, device='cuda'))"


def seconds(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure() -> None:
    import torch

    for inputs, outputs, rows in (EDGE_LAYER, SQUARE_LAYER):
        times = {}
        for device in ("cuda", "cpu"):
            layer = torch.nn.Linear(inputs, outputs).requires_grad_(False).to(device)
            table = torch.randn(rows, inputs).to(device)
            first, *others = (seconds(lambda: layer(table)) for _ in range(6))  # noqa: B023
            times[device] = first, statistics.median(others)
        (first, emulated), (_, own) = times.values()
        print(
            f"Linear({inputs}, {outputs}) on {rows:,} rows: emulated {emulated:.2f} s (first call {first:.1f} s), "
            f"the CPU's sgemm {own:.3f} s, ratio {emulated / own:.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="gfx1201")
    parser.add_argument("--beside", metavar="COMMAND", help="does Linear(256, 3) on 524,289 rows")
    options = parser.parse_args()
    prepare(options.target, None, ["hipblaslt"])
    python = emulated_python(options.target, None)
    subprocess.run([python, __file__], check=True)
    if options.beside:
        ours = seconds(lambda: subprocess.run([python, "-c", ONE_CALL.format(*EDGE_LAYER)], check=True))
        theirs = seconds(lambda: subprocess.run(shlex.split(options.beside), check=True))
        print(f"Whole processes: ours {ours:.1f} s, with the import of torch; the other {theirs:.1f} s")


if __name__ == "__main__":
    measure() if "casebook_emulator" in sys.modules else main()
