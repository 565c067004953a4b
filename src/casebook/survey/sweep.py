"""Goes through the cells, broad and cheap ones first, as far as the budgets allow."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from casebook.runs.surveyed import Limit
from casebook.stack import Stack
from casebook.survey.answers import Answer, Answers
from casebook.survey.cells import (
    ELEMENTS,
    LENGTHS,
    LIMITS,
    MEASURED_AT,
    Cell,
    Gains,
    Pace,
    lines_of,
    ranked_cells,
)
from casebook.survey.operators import Operator
from casebook.terminal import progress
from casebook.worker.survey.checking import measure_growth

_LONGEST_LEAP = 64  # a call this many times smaller is mostly overhead, and predicts nothing
_PROGRESS_SECONDS = 20
_PASSED_ON = ("refused", "too slow", "no room", "no reference", "on the CPU", "beyond the emulator", "undecided")


@dataclass(frozen=True)
class Budget:
    seconds: float
    memory: int
    limits: tuple[Limit, ...]
    started: float

    @property
    def left(self) -> float:
        return self.started + self.seconds - time.monotonic()

    def spent(self, share: float = 1.0) -> bool:
        return time.monotonic() - self.started > share * self.seconds


class Sweep:
    def __init__(self, stack: Stack, answers: Answers, pace: Pace, budget: Budget) -> None:
        self.found: dict[tuple[str, str], tuple[Cell, Answer]] = {}  # by check and cell
        self._lines: dict[tuple[str, str], list[tuple[Cell, Answer]]] = defaultdict(list)  # by check and axis
        self._stack, self._answers, self._pace, self._budget = stack, answers, pace, budget
        self._told = time.monotonic()

    def run(self, operators: list[Operator], seed: int) -> None:
        """Try the cells in order of rank. Each operator's first call is made whatever the time."""
        for operator in operators:
            for cell in (Cell(operator, backward) for backward in (False, True)):
                self._note(cell, self._settled(cell) or self._answers.ask(cell))
        ranked = [pair for it in operators for pair in ranked_cells(it, self._measured(it, seed), self._pace)]
        allowance = self._pace.planned * self._budget.seconds
        for _, cell in sorted(ranked, key=lambda pair: pair[0]):
            if cell.limit not in ("small", *self._budget.limits) or self._answer_to(cell):
                continue
            if not (answer := self._settled(cell)):
                allowance -= cell.seconds(self._pace)
                in_time = allowance > 0 and not self._budget.spent(self._pace.latest)
                answer = self._answers.ask(cell) if in_time else Answer("no time", ran=False)
            self._note(cell, answer)

    def _measured(self, operator: Operator, seed: int) -> dict[Cell, Gains]:
        lines = lines_of(operator, seed)
        keys = [(line, limit) for line in lines for limit in MEASURED_AT]
        cells = [replace(line, limit=limit, length=operator.axes[line.axis].thin) for line, limit in keys]
        variants = [(cell.sizes, cell.axis) for cell in cells]
        outcome = self._stack.probe(measure_growth, call=operator.call, inputs=operator.inputs, variants=variants)
        # Where the CPU cannot even measure it, the sizes of its inputs will do.
        guesses = [[math.prod(sizes.values()) / sizes[axis]] * (len(operator.tensors) + 1) for sizes, axis in variants]
        gains = dict(zip(keys, outcome.get("gains", guesses), strict=True))
        return {line: {limit: gains[line, limit] for limit in MEASURED_AT} for line in lines}

    def _settled(self, cell: Cell) -> Answer | None:
        """An answer that needs no probe."""
        if earlier := self._answers.earlier(cell):
            return earlier
        first = Cell(cell.operator, cell.backward)
        if (answer := self._answer_to(first)) and answer.state in ("invalid", "on the CPU", "too slow"):
            return Answer(answer.state, answer.detail, ran=False)
        is_large = cell.limit in LENGTHS or cell.limit in ELEMENTS
        along = self._lines[cell.check, cell.axis] if is_large else []
        if cell.drawn and any(
            it.failed and LIMITS.index(other.limit) <= LIMITS.index(cell.limit) for other, it in along
        ):
            return Answer("behind a fault", ran=False)
        below = [pair for pair in along if pair[0].variation == cell.variation and _is_large_and_below(pair[0], cell)]
        on_line = [answer for other, answer in below if (other.dtype, other.layout) == (cell.dtype, cell.layout)]
        for answer in filter(None, [self._answer_to(cell.small), self._answer_to(replace(cell, backward=False))]):
            on_line.append(answer)
        for answer in on_line:
            if answer.failed or answer.state == "behind a fault":
                return Answer("behind a fault", ran=False)
            if answer.state in _PASSED_ON:
                return Answer(answer.state, answer.detail, ran=False)
        if cell.bytes_needed(self._pace) > self._budget.memory:
            return Answer("no room", ran=False)
        return Answer("too slow", ran=False) if self._would_be_slow(cell, below) else None

    def _would_be_slow(self, cell: Cell, below: list[tuple[Cell, Answer]]) -> bool:
        """Whether smaller cells predict a time-out. It takes the hopeful guess, which costs one time-out at worst."""
        leaps = [(min(sum(cell.elements) / sum(it.elements), cell.length / it.length), answer) for it, answer in below]
        times = [leap * answer.seconds for leap, answer in leaps if answer.state == "right" and leap <= _LONGEST_LEAP]
        if times:
            return min(times) > self._stack.timeout * self._stack.patience / 2
        return any(answer.state == "too slow" for _, answer in below)

    def _answer_to(self, cell: Cell) -> Answer | None:
        return self.found.get((cell.check, cell.name), (cell, None))[1]

    def _note(self, cell: Cell, answer: Answer) -> None:
        self.found[cell.check, cell.name] = cell, answer
        if answer.state != "no time":
            self._lines[cell.check, cell.axis].append((cell, answer))
        if answer.failed:
            progress(f"{cell.check}, {cell.name}: {answer.detail}")
        elif time.monotonic() - self._told > _PROGRESS_SECONDS:
            self._told = time.monotonic()
            progress(f"{sum(it.ran for _, it in self.found.values()):,} calls so far")


def _is_large_and_below(other: Cell, cell: Cell) -> bool:
    return LIMITS.index("2^16") <= LIMITS.index(other.limit) < LIMITS.index(cell.limit) and other.length < cell.length
