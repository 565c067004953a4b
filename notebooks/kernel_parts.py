"""Takes one call apart on the book's emulator: its kernel, its machine code, and what each workgroup writes."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

from casebook.worker.emulators import own_emulator
from casebook.worker.launches import list_launches
from casebook.worker.oracle import UNWRITTEN


def look_inside(work: Callable[[], Any]) -> dict[str, Any]:
    """`work()` returns a tensor from one launch. `writers` holds the number of the workgroup that wrote each value."""
    if not (gpu := own_emulator()):
        return {"skip": "only the emulator can look inside a kernel. Pass --emulate gfx1201"}
    if len(launches := list_launches(work)) != 1:
        return {"skip": f"here the call makes {len(launches)} launches of AMD's kernels, and this lesson follows one"}
    writers = np.full(work().shape, -1)
    for first in range(math.prod(launches[0]["grid"])):
        with gpu.starting_at_workgroup(first):
            writers[(work() != UNWRITTEN).cpu().numpy()] = first
    return {**launches[0], **gpu.latest_kernel, "writers": writers}
