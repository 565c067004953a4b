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
_MOST_BY_DEFAULT = 512

Gains = dict[tuple[str, bool], list[float]]  # by axis and thinness: the elements that each tensor gains for an index


@dataclass(frozen=True)
class Pace:
    """Rough times, which fix the plan before it runs. So two runs on one kind of device try the same cells."""

    per_probe: float
    per_element: float
    minutes: float
    workspace: float  # how much more than its inputs and results a call may need
    narrow: float = 1.0  # how much longer float16 and bfloat16 take


PACES = {
    "cpu": Pace(0.012, 1.2e-9, minutes=3.5, workspace=3, narrow=2),
    "gpu": Pace(0.015, 5e-12, minutes=8, workspace=1.3),
    "emulator": Pace(0.15, 6e-9, minutes=15, workspace=3),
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
        work = sum(self.elements) * self.operator.effort * (pace.narrow if self.dtype != "float32" else 1)
        return (pace.per_probe + work * pace.per_element) * (2 if self.backward else 1)


def check_name(operator: str, backward: bool) -> str:
    return f"{operator} {'backward' if backward else 'forward'}"


def sizes_of(operator: Operator, thin: bool) -> dict[str, int]:
    return {name: axis.thin if thin else axis.usual for name, axis in operator.axes.items()}


def ranked_cells(operator: Operator, gains: Gains, pace: Pace) -> Iterator[tuple[float, Cell]]:
    """Every cell, with its rank: its time, and more for each way in which it repeats a cell that comes earlier."""
    for backward, layout in itertools.product((False, True), operator.layouts):
        for dtype in operator.dtypes:
            small = Cell(operator, backward, dtype=dtype, layout=layout)
            yield small.seconds(pace) * (1 if dtype == "float32" or layout == "plain" else 4), small
        for place, axis in enumerate(operator.axes):
            rank = 0.0
            for cell in _along(Cell(operator, backward, axis=axis, layout=layout), gains):
                # The largest calls take long, but it is there that the most is found.
                rank = max(rank, cell.seconds(pace) / (8 if cell.limit in ELEMENTS else 1))
                first = "float16" if cell.limit in ELEMENTS and "float16" in operator.dtypes else "float32"
                for dtype in operator.dtypes:
                    repeats = (4 if place else 1) * (1 if dtype == first else 6) * (1 if layout == "plain" else 6)
                    yield rank * repeats, replace(cell, dtype=dtype)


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
