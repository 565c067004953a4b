"""The search, the worker and the oracle, each beside its baseline: python benchmarks/core.py [--device D].

The search's figure is the most probes that any of 1,000 monotonic edges takes, with the scan and the confirmation,
beside the limit 2·log2(n) + 8. An isolated probe's time is the median of 9, and a fresh process's the median of 3. The
oracle's time includes making its reference; `numpy.testing.assert_allclose` is given one.
"""

import argparse
import math
import random
import statistics
import subprocess
import sys
import time

from casebook.search import search
from casebook.stack import Stack, inspect_stack
from casebook.worker.oracle import judge_product


def small_sum(device):
    import torch

    return float(torch.ones(8, device=device).sum())


def time_oracle(rows, device):
    import time

    import numpy
    import torch

    a, b = torch.randn(rows, 256, device=device), torch.randn(256, 256, device=device)
    output = a @ b
    judge_product(output, a, b)
    started = time.perf_counter()
    assert judge_product(output, a, b)["ok"]
    ours = time.perf_counter() - started
    reference = a.double() @ b.double()  # the baseline gets its reference free
    float(reference[0, 0])
    started = time.perf_counter()
    numpy.testing.assert_allclose(output.cpu().numpy(), reference.cpu().numpy(), atol=1e-2)
    return {"ours": ours, "numpy": time.perf_counter() - started}


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    found = inspect_stack(None, parser.parse_args().device)
    device = found.devices[0]
    print(found.facts["device"], "with torch", found.facts["packages"]["torch"])

    for count in (1000, 2_073_600, 2**32):
        edges = [random.Random(seed).randint(1, count) for seed in range(1000)]
        most = max(len(search(range(1, count + 1), lambda size, _, e=edge: size >= e).trials) for edge in edges)
        print(f"search of {count:,} sizes: at most {most} probes; the limit is {2 * math.log2(count) + 8:.1f}")

    with Stack(device=device, timeout=400) as stack:
        assert stack.probe(small_sum).ok
        forked = statistics.median(seconds(lambda: stack.probe(small_sum, fresh=True)) for _ in range(9))
        script = [sys.executable, "-c", f"import torch; float(torch.ones(8, device={device!r}).sum())"]
        afresh = statistics.median(seconds(lambda: subprocess.run(script, check=True)) for _ in range(3))
        print(f"isolated probe: {forked:.3f} s; fresh process: {afresh:.2f} s; ratio {forked / afresh:.3f}")

        rows = 200_000 if device == "cpu" else 2_000_000
        times = stack.probe(time_oracle, rows=rows).value
        speed = times["numpy"] / times["ours"]
        print(f"oracle on {rows:,} x 256: {times['ours']:.3f} s; assert_allclose: {times['numpy']:.2f} s; x{speed:.0f}")


if __name__ == "__main__":
    main()
