"""Runs a seeded sample of other people's test suites, unchanged, under `casebook emulate`.

    python benchmarks/emulator/suites.py [--suite NAME] [--target GFX] [--count N] [--seed N]

It prints a row for each suite and target, and then each test that did not pass, with its log.

It downloads Debian's builds of the suites. On each target it draws 300 of rocBLAS's tests, 150 of hipBLASLt's, 100 of
MIOpen's and 200 of llama.cpp's `test-backend-ops`, and takes about 20 minutes on two cores.

Each family of tests takes a turn in the draw. Only small tests are drawn, whose sizes multiply to at most 2^24. Also
left out are tests of bad arguments and of rocBLAS's threads, and MIOpen's tests of batch norms, attention, fusions,
tuning, other large shapes, CDNA's matrix units, and the assembly kernels that Debian omits.

A test is skipped if its suite says so, or if hipBLASLt passes it without running a product. It is lacking if the
emulator lacked anything while it ran, even if the suite passed it.

The fp32 tests of `ConvOclBwdWrW2` allow fp32's epsilon on gfx906 and gfx1030, and twice that on gfx908 and gfx90a.

The sample decided one instruction. For `global_load_tr_b64`, AMD's own emulator and hipBLASLt's gfx12 kernels disagree
on the order of the lanes. This emulator follows the kernels, so their tests do not confirm that order.
"""

import argparse
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from suite_runs import Result, Verdict
from suite_samples import SUITES, part_of, program_of

from casebook import CasebookError
from casebook.emulator.cards import CARDS
from casebook.emulator.client import Unsupported
from casebook.emulator.launcher import prepare
from casebook.emulator.libraries import fetch


def run_sample(name: str, target: str, count: int, seed: int, logs: Path, patience: float = 120) -> list[Result]:
    suite = SUITES[name]
    prepare(target, suite.rocm, suite.libraries)
    fetch(part_of(name))
    shutil.rmtree(folder := logs.absolute() / f"{name}-{target}", ignore_errors=True)
    folder.mkdir(parents=True)
    tests = suite.draw(program_of(name, target, folder), count, random.Random(f"{seed} {name} {target}"))
    if not tests.names:
        raise CasebookError(f"{suite.title}'s program lists no tests for {target}.")
    return tests.run(patience)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", action="append", choices=SUITES, help="only this one; it may be repeated")
    parser.add_argument("--target", action="append", choices=CARDS, help="only this one; it may be repeated")
    parser.add_argument("--count", type=int, help="tests for each suite and target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=120, help="seconds for one test")
    parser.add_argument("--logs", type=Path, default=Path("_build/suites"))
    options = parser.parse_args()
    rows = [
        (name, target, count)
        for name in options.suite or SUITES
        for target, count in SUITES[name].counts.items()
        if target in (options.target or CARDS)
    ]
    if not rows:
        parser.error("suite_samples.py draws no tests of these suites for these targets")
    if options.count is not None and options.count < 1:
        parser.error("--count must be at least 1")
    print_row("suite", "target", *Verdict, "seconds")
    print_row(*["---"] * (len(Verdict) + 3))
    every: list[Result] = []
    for name, target, count in rows:
        started = time.monotonic()
        results = run_sample(name, target, options.count or count, options.seed, options.logs, options.patience)
        found = Counter(result.verdict for result in results)
        title = f"{SUITES[name].title} {part_of(name).packages[0].release}"
        print_row(title, target, *(found[verdict] for verdict in Verdict), round(time.monotonic() - started))
        every += results
    ran = [result for result in every if result.verdict != Verdict.SKIPPED]
    others = [result for result in ran if result.verdict != Verdict.PASSED]
    print(f"\nOf {len(ran):,} tests that ran on an emulated card, {len(ran) - len(others):,} passed.")
    for result in others:
        print(f"{result.verdict}: {result.name}\n    {result.log}")
    sys.exit(bool(others))


if __name__ == "__main__":
    try:
        main()
    except (CasebookError, Unsupported) as error:
        sys.exit(str(error))
