"""The oracle both ways: the smallest planted error that it sees in a product, and its false alarms.

    python benchmarks/oracle.py [--device cuda] [--draws N]

It is measured through both of its callers: a chapter's `judge_product`, and a hunt's verdict on `aten.mm`.

All rows, or one row, of a 64 x K by K x 64 product are made too large by a small share. It prints the smallest share
that is seen with each of five seeds. It then judges 20 healthy products for each type and K, and counts the false
alarms of the oracle and of `torch.testing.assert_close`.
"""

import argparse
import random
from collections.abc import Callable

import torch
from torch import Tensor

from casebook.worker.oracle import judge_product
from casebook.worker.oracle.call import Call
from casebook.worker.oracle.judgement import FAULTS
from casebook.worker.oracle.operator_judge import judge_call

TYPES = (torch.float32, torch.float16, torch.bfloat16)
LENGTHS = (16, 256, 4096, 65536)
ERRORS = [digit * 10.0**power for power in range(-7, 0) for digit in (1, 1.5, 2, 3, 4, 5, 7)] + [1.0]
SIDE = 64
SEEDS = 5

Alarm = Callable[[Tensor, Tensor, Tensor], bool]


def chapter(output: Tensor, a: Tensor, b: Tensor) -> bool:
    return not judge_product(output, a, b)["ok"]


def hunt(output: Tensor, a: Tensor, b: Tensor) -> bool:
    return judge_call(Call("aten.mm.default", [a, b], {}), {"result": output})["kind"] in FAULTS


def assert_close(output: Tensor, a: Tensor, b: Tensor) -> bool:
    try:
        torch.testing.assert_close(output, (a.double() @ b.double()).to(output.dtype))
    except AssertionError:
        return True
    return False


def smallest_seen(alarm: Alarm, dtype: torch.dtype, length: int, rows: int, device: str) -> str:
    """The smallest share by which the last `rows` of a product can be too large, and be seen with every seed."""
    step = 0
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        a, b = (torch.randn(shape, device=device).to(dtype) for shape in [(SIDE, length), (length, SIDE)])
        right, low, high = a @ b, step, len(ERRORS)
        while low < high:
            middle = low if low == step else (low + high) // 2  # most seeds need no more than the last one did
            output = right.clone()
            output[-rows:] = right[-rows:].double() * (1 + ERRORS[middle])
            low, high = (low, middle) if alarm(output, a, b) else (middle + 1, high)
        step = low
    return f"{ERRORS[step] * 100:.2g}%" if step < len(ERRORS) - 1 else "100% or more"


def healthy_products(dtype: torch.dtype, length: int, draws: int, device: str) -> str:
    draw, alarms, worst = random.Random(length), dict.fromkeys((chapter, hunt, assert_close), 0), 0.0
    torch.manual_seed(0)
    for index in range(draws):
        make = torch.randn if index % 2 else torch.rand  # terms of one sign are the harder case for a sum
        shapes = [(draw.randint(1, 96), length), (length, draw.randint(1, 96))]
        a, b = (make(shape, device=device).to(dtype) for shape in shapes)
        output = (a.mT.contiguous().mT if index % 4 < 2 else a) @ b
        worst = max(worst, judge_product(output, a, b)["worst_ratio"])
        for alarm in alarms:
            alarms[alarm] += alarm(output, a, b)
    return f"{alarms[chapter]}, {alarms[hunt]} | {worst:.2f} | {alarms[assert_close]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--draws", type=int, default=20, help="healthy products for each type and length")
    given = parser.parse_args()
    print(torch.cuda.get_device_name(given.device) if given.device != "cpu" else "CPU", "with torch", torch.__version__)
    print("A pair is a chapter's figure, then a hunt's.\n")
    print(f"| type | K | seen in all rows | seen in one row | alarms in {given.draws} | worst ratio | `assert_close` |")
    print("|---" * 7 + "|")
    for dtype in TYPES:
        for length in LENGTHS:
            seen = [
                ", ".join(smallest_seen(alarm, dtype, length, rows, given.device) for alarm in (chapter, hunt))
                for rows in (SIDE, 1)
            ]
            healthy = healthy_products(dtype, length, given.draws, given.device)
            print(f"| {str(dtype).removeprefix('torch.')} | {length:,} | {' | '.join(seen)} | {healthy} |", flush=True)


if __name__ == "__main__":
    main()
