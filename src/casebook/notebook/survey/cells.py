"""The survey's cells, each one call of one operator, and the order in which they are worth trying."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from casebook.notebook.survey.operators import Operator
from casebook.runs.surveyed import Limit
from casebook.worker.survey.calls import PERIOD

LIMITS: tuple[Limit, ...] = get_args(Limit)
LENGTHS: dict[Limit, int] = {"2^16": 2**16, "2^20": 2**20, "2^24": 2**24}  # of one axis: 65,536 tiles of 1, 16 and 256
ELEMENTS: dict[Limit, int] = {"2^31": 2**31, "2^32": 2**32}  # of the largest tensor
_EAGERNESS: dict[Limit, float] = {"2^16": 0.3, "2^20": 0.7}  # so that even a CPU takes every operator past a grid
_MOST_BY_DEFAULT = 512
_SHORT_LENGTH, _PER_SHORT_ELEMENT = 80, 6e-8  # the reference, which the CPU makes about a dozen times

Gains = dict[tuple[str, bool], list[float]]  # by axis and thinness: the elements that each tensor gains for an index


@dataclass(frozen=True)
class Pace:
    """Rough times, which fix the plan before it runs. So two runs on one kind of device try the same cells."""

    per_probe: float
    per_element: float
    minutes: float
    planned: float  # the share of the time that the plan fills. The rest is for a slow stack, and for tracing faults
    workspace: float  # how much more than its inputs and results a call may need
    narrow: float = 1.0  # how much longer float16 and bfloat16 take
    felt_effort: float = 1.0  # the power to which an operator's effort counts: a GPU mostly waits for its memory
    convolutions: float = 1.0  # how much longer they take than their effort says


PACES = {
    "cpu": Pace(0.006, 1.2e-9, minutes=3.5, planned=0.6, workspace=3, narrow=2),
    "gpu": Pace(0.008, 5e-12, minutes=8, planned=0.4, felt_effort=0.5, workspace=1.3),
    "emulator": Pace(0.15, 6e-9, minutes=15, planned=0.5, workspace=3, convolutions=40),
}


@dataclass(frozen=True)
class Cell:
    operator: Operator
    backward: bool
    limit: Limit = "small"
    axis: str = ""
    length: int = 0
    dtype: str = "float32"
    layout: str = "plain"
    elements: tuple[float, ...] = ()  # of each input, then the output

    @property
    def check(self) -> str:
        return check_name(self.operator.name, self.backward)

    @property
    def name(self) -> str:
        along = f" {self.axis}={self.length}" if self.axis else ""
        return f"{self.limit}{along} {self.dtype} {self.layout}"

    @property
    def sizes(self) -> dict[str, int]:
        others = sizes_of(self.operator, thin=self.limit in LENGTHS)
        return others | {self.axis: self.length} if self.axis else others

    @property
    def arguments(self) -> dict[str, Any]:
        """For `check_call`."""
        call = {"call": self.operator.call, "inputs": self.operator.inputs, "room": self.operator.room}
        return call | {name: getattr(self, name) for name in ("sizes", "axis", "dtype", "layout", "backward")}

    @property
    def small(self) -> "Cell":
        return Cell(self.operator, self.backward, dtype=self.dtype, layout=self.layout)

    def bytes_needed(self, pace: Pace) -> float:
        width = (4 if self.dtype == "float32" else 2) * (2 if self.backward else 1)
        widths = [width if it.is_float else 1 if it.values == "mask" else 8 for it in self.operator.tensors]
        return pace.workspace * sum(count * each for count, each in zip(self.elements, [*widths, width], strict=False))

    def seconds(self, pace: Pace) -> float:
        short = sum(self.elements) * min(_SHORT_LENGTH / max(self.length, 1), 1)
        on_cpu = short * _PER_SHORT_ELEMENT * self.operator.effort**0.5
        return (self.seconds_on_device(pace) + on_cpu) * (2 if self.backward else 1)

    def seconds_on_device(self, pace: Pace) -> float:
        """Of the forward pass."""
        effort = self.operator.effort**pace.felt_effort * (pace.narrow if self.dtype != "float32" else 1)
        effort *= pace.convolutions if self.operator.family == "convolutions" else 1
        return pace.per_probe + sum(self.elements) * effort * pace.per_element


def check_name(operator: str, backward: bool) -> str:
    return f"{operator} {'backward' if backward else 'forward'}"


def sizes_of(operator: Operator, thin: bool) -> dict[str, int]:
    return {name: axis.thin if thin else axis.usual for name, axis in operator.axes.items()}


def ranked_cells(operator: Operator, gains: Gains, pace: Pace) -> Iterator[tuple[float, Cell]]:
    """Every cell, with its rank: the root of its time, and more for each way in which it repeats an earlier cell."""
    for layout, backward in itertools.product(operator.layouts, (False, True)):
        for dtype in operator.dtypes:
            repeats: float = 1 if dtype == "float32" or layout == "plain" else 3
            yield math.sqrt(pace.per_probe) * repeats, Cell(operator, backward, dtype=dtype, layout=layout)
        for place, axis in enumerate(operator.axes):
            rank = 0.0
            for cell in _along(Cell(operator, False, axis=axis, layout=layout), gains):
                # The largest calls take long, but it is there that the most is found.
                rank = max(rank, math.sqrt(cell.seconds_on_device(pace)) / (4 if cell.limit in ELEMENTS else 1))
                first = "float16" if cell.limit in ELEMENTS and "float16" in operator.dtypes else "float32"
                for dtype in operator.dtypes:
                    repeats = (2.5 if place else 1) * (1 if dtype == first else 4) * (1 if layout == "plain" else 5)
                    repeats = _EAGERNESS.get(cell.limit, 1) if repeats == 1 else repeats
                    yield rank * repeats, replace(cell, dtype=dtype, backward=backward)


def _along(line: Cell, gains: Gains) -> Iterator[Cell]:
    declared = line.operator.axes[line.axis]
    most = declared.most or _MOST_BY_DEFAULT
    lengths: list[tuple[Limit, int]] = [("odd", 33), ("odd", most // 2 + 1), ("round", most)]
    usual, thin = (gains.get((line.axis, thin), []) for thin in (False, True))
    if usual and not declared.most:
        lengths += [(limit, _just_past(size)) for limit, size in LENGTHS.items() if size * max(thin) < ELEMENTS["2^31"]]
        lengths += [(limit, _just_past(math.ceil(size / max(usual)))) for limit, size in ELEMENTS.items()]
    for limit, length in lengths:
        each = thin if limit in LENGTHS else usual
        yield replace(line, limit=limit, length=length, elements=tuple(gain * length for gain in each))


def _just_past(limit: int) -> int:
    """Whole periods keep a mean the same, and an even length suits two groups. The call's last end spans the limit."""
    return (limit // (2 * PERIOD) + 1) * 2 * PERIOD
