"""The survey's cells, each one call of one operator, and the order in which they are worth trying."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from casebook.runs.surveyed import Limit
from casebook.survey.operators import ALONG_FIRST_AXIS, SLOW_ON_A_GPU, Operator
from casebook.worker.survey.workload import PERIOD

LIMITS: tuple[Limit, ...] = get_args(Limit)
LENGTHS: dict[Limit, int] = {"2^16": 2**16, "2^20": 2**20, "2^24": 2**24}  # of one axis: 65,536 tiles of 1, 16 and 256
ELEMENTS: dict[Limit, int] = {"2^31": 2**31, "2^32": 2**32}  # of the largest tensor
MEASURED_AT: tuple[Limit, ...] = ("odd", "2^16", "2^31")  # one limit of each kind, since a kind shares its other sizes
_EAGERNESS: dict[Limit, float] = {"2^16": 0.3, "2^20": 0.7}  # so that even a CPU takes every operator past a grid
_MOST_BY_DEFAULT = 512
_SHORT_LENGTH, _PER_SHORT_ELEMENT = 80, 6e-8  # the reference, which the CPU makes about a dozen times

# Kernels often find a picture's plane with 64 bits, and a pixel in it with 32. Only one huge picture tries the second.
_ONE_PICTURE = {"batch": 1, "channels": 2, "filters": 2}

_DRAWS = 3  # of other sizes, beside each long axis: a narrow, a middling and a wide one
_MOST_DRAWN = 2**17  # the product of drawn sizes and the long axis's usual one, which keeps the reference quick

Gains = dict[Limit, list[float]]  # the elements that each tensor gains for an index of the long axis


@dataclass(frozen=True)
class Pace:
    """Rough times, which fix the plan before it runs. So two runs on one kind of device try the same cells."""

    per_probe: float
    per_element: float
    minutes: float
    planned: float  # the share of the time that the plan fills
    latest: float  # the share after which a slow stack's plan is cut short. The rest is for tracing faults
    workspace: float  # how much more than its inputs and results a call may need
    narrow: float = 1.0  # how much longer float16 and bfloat16 take
    felt_effort: float = 1.0  # the power to which an operator's effort counts: a GPU mostly waits for its memory
    convolutions: float = 1.0  # how much longer they take than their effort says


PACES = {
    "cpu": Pace(0.006, 1.2e-9, minutes=3.5, planned=0.6, latest=0.9, workspace=3, narrow=2),
    "gpu": Pace(0.008, 5e-12, minutes=9, planned=0.3, latest=0.72, felt_effort=0.5, workspace=1.3),
    "emulator": Pace(0.15, 6e-9, minutes=15, planned=0.5, latest=0.75, workspace=3, convolutions=40),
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
    drawn: tuple[tuple[str, int], ...] = ()  # the other sizes, where they come from the seed
    first_axis: bool = False

    @property
    def check(self) -> str:
        return check_name(self.operator.name, self.backward)

    @property
    def name(self) -> str:
        along = f" {self.axis}={self.length}" if self.axis else ""
        return f"{self.limit}{along} {self.dtype} {self.layout}{self.variation}"

    @property
    def variation(self) -> str:
        return "".join(f" {axis}={size}" for axis, size in self.drawn) + " first-axis" * self.first_axis

    @property
    def sizes(self) -> dict[str, int]:
        axes = self.operator.axes
        others = {name: axis.thin if self.limit in LENGTHS else axis.usual for name, axis in axes.items()}
        if self.limit in ELEMENTS and self.axis == self.operator.picture_axis:
            others = {name: _ONE_PICTURE.get(name, size) for name, size in others.items()}
        return others | dict(self.drawn) | {self.axis: self.length} if self.axis else others

    @property
    def arguments(self) -> dict[str, Any]:
        """The cell as arguments of `check_call`."""
        operator = self.operator.along_first_axis() if self.first_axis else self.operator
        call = {"call": operator.call, "inputs": operator.inputs, "room": operator.room}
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
        """Roughly how long the forward pass takes on the device."""
        effort = self.operator.effort**pace.felt_effort * (pace.narrow if self.dtype != "float32" else 1)
        effort *= pace.convolutions if self.operator.family == "convolutions" else 1
        return pace.per_probe + sum(self.elements) * effort * pace.per_element


def check_name(operator: str, backward: bool) -> str:
    return f"{operator} {'backward' if backward else 'forward'}"


def lines_of(operator: Operator, seed: int) -> list[Cell]:
    """A cell with no length yet for each long axis: with the usual sizes beside it, and then with drawn ones."""
    lines = [Cell(operator, False, axis=axis) for axis in operator.axes]
    if len(lines) > 1:
        lines += [
            drawn for line in lines for drawn in _drawn_lines(line, random.Random(f"{seed} {line.check} {line.axis}"))
        ]
    return lines


def _drawn_lines(line: Cell, chance: random.Random) -> Iterator[Cell]:
    """Libraries choose kernels by shape. So one other axis ranges widely, and the rest stay near their usual sizes."""
    operator = line.operator
    others = {name: axis for name, axis in operator.axes.items() if name != line.axis}
    for draw in chance.sample(range(_DRAWS), _DRAWS):
        sizes = {name: _size_near(name, chance.uniform(it.thin, 1.5 * it.usual), chance) for name, it in others.items()}
        name, axis = chance.choice(list(others.items()))
        rest = math.prod(sizes.values()) // sizes[name] * operator.axes[line.axis].usual
        most = min(max(_MOST_DRAWN / rest, axis.usual), axis.most or math.inf)
        sizes[name] = _size_near(name, axis.thin * (most / axis.thin) ** ((draw + chance.random()) / _DRAWS), chance)
        drawn = tuple(
            (name, min(max(size, others[name].thin), others[name].most or size)) for name, size in sizes.items()
        )
        dtype, layout = chance.choice(operator.dtypes), chance.choice(["plain"] * 3 + operator.layouts)
        varied = replace(line, drawn=drawn, dtype=dtype, layout=layout)
        yield varied
        if operator.name in ALONG_FIRST_AXIS:
            yield replace(varied, first_axis=True)


def _size_near(axis: str, size: float, chance: random.Random) -> int:
    """A power of two, or a size that leaves a tile partly filled."""
    power = 2 ** round(math.log2(size))
    near = chance.choice([power, power, power + 1, power * 3 // 2])
    return near + near % 2 if axis == "channels" else near  # for two groups


def ranked_cells(operator: Operator, lines: dict[Cell, Gains], pace: Pace) -> Iterator[tuple[float, Cell]]:
    """Every cell, with its rank: the root of its time, and more for each way in which it repeats an earlier cell."""
    first_draws = {line.axis: line.drawn for line in reversed(lines) if line.drawn}
    for layout, backward in itertools.product(operator.layouts, (False, True)):
        for dtype in operator.dtypes:
            repeats: float = 1 if dtype == "float32" or layout == "plain" else 3
            yield math.sqrt(pace.per_probe) * repeats, Cell(operator, backward, dtype=dtype, layout=layout)
        for line, gains in lines.items():
            if line.drawn and line.layout != layout:
                continue
            rank = 0.0
            for cell in _along(replace(line, layout=layout), gains):
                # The largest calls take long, but it is there that the most is found.
                is_promising = cell.limit in ELEMENTS and operator.name not in SLOW_ON_A_GPU
                rank = max(rank, math.sqrt(cell.seconds_on_device(pace)) / (4 if is_promising else 1))
                first = "float16" if cell.limit in ELEMENTS and "float16" in operator.dtypes else line.dtype
                is_new = line.axis == next(iter(operator.axes)) or _is_one_quick_picture(cell, backward)
                for dtype in [first] if line.drawn else operator.dtypes:
                    repeats = (1 if is_new else 2.5) * (1 if dtype == first else 4)
                    repeats *= _repeats_of_shape(cell, first_draws.get(line.axis, ()))
                    repeats = _EAGERNESS.get(cell.limit, 1) if repeats == 1 else repeats
                    yield rank * repeats, replace(cell, dtype=dtype, backward=backward)


def _repeats_of_shape(cell: Cell, first_draw: tuple[tuple[str, int], ...]) -> float:
    """The usual sizes go first, but at 2^31 the first drawn ones do, as 2^32 tries the usual ones past both limits."""
    if cell.drawn:
        return 2 if cell.drawn != first_draw else 1 if cell.limit == "2^31" else 1.3
    return 5 if cell.layout != "plain" else 1.3 if first_draw and cell.limit == "2^31" else 1


def _is_one_quick_picture(cell: Cell, backward: bool) -> bool:
    """A result that does not grow with the picture, such as a weight's gradient, is summed by only a few threads."""
    if cell.limit != "2^32" or cell.axis != cell.operator.picture_axis or cell.operator.family == "norms":
        return False
    return all(cell.elements if backward else cell.elements[-1:])


def _along(line: Cell, gains: Gains) -> Iterator[Cell]:
    declared = line.operator.axes[line.axis]
    most = declared.most or _MOST_BY_DEFAULT
    lengths: list[tuple[Limit, int]] = [("odd", 33), ("odd", most // 2 + 1), ("round", most)]
    lengths = lengths[1:2] if line.drawn else lengths
    usual, thin, largest = (gains[limit] for limit in MEASURED_AT)
    if not declared.most:
        lengths += [(limit, _just_past(size)) for limit, size in LENGTHS.items() if size * max(thin) < ELEMENTS["2^31"]]
        lengths += [(limit, _just_past(math.ceil(size / max(largest)))) for limit, size in ELEMENTS.items()]
    for limit, length in lengths:
        each = thin if limit in LENGTHS else largest if limit in ELEMENTS else usual
        yield replace(line, limit=limit, length=length, elements=tuple(gain * length for gain in each))


def _just_past(limit: int) -> int:
    """Whole periods keep a mean the same, and an even length suits two groups. The call's last end spans the limit."""
    return (limit // (2 * PERIOD) + 1) * 2 * PERIOD
