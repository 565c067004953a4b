"""Measures the slowdown oracle both ways, on quiet and on busy cores: its false alarms, and what it sees.

python benchmarks/slowdown.py [--trials 5] [--limit 2]

It makes work slower by a known ratio (1, 1.5, 2.25, 3 or 4), and asks whether that ratio is over the limit. The work is
bound by arithmetic, by memory or by the interpreter. On busy cores, four other processes work in bursts.
"""

import argparse
import multiprocessing
import os
import random
import time
from collections import Counter
from contextlib import contextmanager

import torch

from casebook.worker.slowdown import judge_speed

PARTS = 16  # the baseline repeats its work this often, so that a planted factor is exact
SHARES_OF_LIMIT = (0.75, 1.125, 1.5, 2)


def workloads():
    """Bound by arithmetic, by memory and by the interpreter, each with how much more work the suspect is given.

    The last is a larger size beside a smaller one, whose calls are too long to escape the scheduler.
    """
    square, source, target = torch.randn(160, 160), torch.randn(2**19), torch.empty(2**19)
    return [(lambda: square @ square, 1), (lambda: target.copy_(source), 1), (lambda: sum(range(20_000)), 4)]


def hog(seed):
    """Work in bursts of up to a third of a second, which disturb a timing more than a steady load does."""
    dice = random.Random(seed)
    while True:
        until = time.perf_counter() + dice.uniform(0.01, 0.3)
        while time.perf_counter() < until:
            pass
        time.sleep(dice.uniform(0, 0.1))


@contextmanager
def hogs(count):
    processes = [multiprocessing.Process(target=hog, args=(seed,), daemon=True) for seed in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.terminate()


def repeated(work, times):
    def run():
        for _ in range(times):
            work()

    return run


def row(factor, trials, limit):
    counts = Counter()
    for work, more in workloads() * trials:
        parts = round(PARTS * factor)
        found = judge_speed(repeated(work, parts * more), repeated(work, PARTS), limit, "the baseline", work=more)
        counts["undecided" if found.get("undecided") else "clean" if found["ok"] else "slow"] += 1
        counts["covered"] += found["ratio_low"] <= parts / PARTS <= found["ratio_high"]
    return " | ".join(str(counts[name]) for name in ("slow", "undecided", "clean", "covered"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5, help="of each workload; six times as many with no slowdown")
    parser.add_argument("--limit", type=float, default=2.0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"The limit is {options.limit:g}. The load average at the start is {os.getloadavg()[0]:.1f}.\n")
    print("| cores | true ratio | trials | slow | undecided | clean | interval holds the true ratio |")
    print("|---" * 7 + "|")
    for name, count in (("quiet", 0), ("busy", 2 * len(os.sched_getaffinity(0)))):
        with hogs(count):
            for factor in (1, *(share * options.limit for share in SHARES_OF_LIMIT)):
                trials = options.trials * (6 if factor == 1 else 1)
                print(f"| {name} | {factor:g} | {3 * trials} | {row(factor, trials, options.limit)} |", flush=True)


if __name__ == "__main__":
    main()
