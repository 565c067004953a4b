"""Turns failing cells into faults: one for each cause, with its edge and a reproducer that was seen to fail."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from casebook.cases.parameters import code_digest
from casebook.faults.checks import Edge, Ruling
from casebook.faults.safeguards import doubt_about_fault
from casebook.runs.records import Boundary
from casebook.runs.surveyed import SurveyFault, Witness
from casebook.search import search
from casebook.stack import Outcome
from casebook.survey.cells import ELEMENTS, LENGTHS, LIMITS, Cell
from casebook.survey.scripts import reproducer_functions
from casebook.survey.trying import Answer, Prober, has_failed
from casebook.worker.survey.checking import operators_beneath, run_reproducer

Tried = list[tuple[Cell, Answer]]
_CLEARLY_WRONG = 2
_BEYOND_DOUBT = 4  # times its bound; a smaller error may pass on the next card, and makes a poor reproducer
_MOST_WRITTEN_OUT = 2**21


@dataclass(frozen=True)
class Traced:
    ruling: Ruling
    fault: SurveyFault | None  # None if no reproducer proved it
    edge_left: bool = False  # the time ended before the edge was found


class _OutOfTime(Exception):
    pass


def causes_among(tried: Tried) -> list[Tried]:
    """One pass's failing cells, grouped. Failures at limits of one kind, or that a small call has too, are one."""
    groups: list[Tried] = []
    for cell, answer in sorted(
        (pair for pair in tried if pair[1].failed), key=lambda pair: LIMITS.index(pair[0].limit)
    ):
        group = next((group for group in groups if _explains(group[0][0], cell)), None)
        if group is None:
            groups.append(group := [])
        group.append((cell, answer))
    return groups


def _explains(first: Cell, later: Cell) -> bool:
    if first.limit == "small" and first.layout in ("plain", later.layout) and first.dtype in ("float32", later.dtype):
        return True
    kinds = [("small",), ("odd", "round"), tuple(LENGTHS), tuple(ELEMENTS)]
    return any(first.limit in kind and later.limit in kind for kind in kinds)


class Tracer:
    """Follows one failing cell."""

    def __init__(self, probe: Prober, cell: Cell, answer: Answer, has_time: Callable[[], bool]) -> None:
        self._probe, self._cell, self._has_time = probe, cell, has_time
        self._edge_left = False
        self._answers = {cell.length: answer}
        self._outcomes: list[Outcome] = [answer.outcome] if answer.outcome else []

    def trace(self) -> Traced:
        return replace(self._proved(), edge_left=self._edge_left)

    def _proved(self) -> Traced:
        first = self._answers[self._cell.length]
        ruling = Ruling("reproduced", f"at {self._cell.name}: {first.detail}")
        if self._cell.limit == "small":
            ruling = self._contrast(first) or ruling
        if self._cell.axis:
            try:
                ruling = self._edge()
            except _OutOfTime:
                self._edge_left = True
                self._ask(self._cell.small)  # an emulated fault needs a control
        if ruling.verdict != "reproduced":
            return Traced(ruling, None)
        cell, answer = self._clearest(first)
        if answer.notes.get("worst_ratio", math.inf) < _CLEARLY_WRONG:
            return Traced(ruling.doubted("the error is under twice its bound, which may still be rounding"), None)
        fields = answer.notes | cell.arguments | {"failure": answer.state, "seed": self._probe.seed}
        witness = Witness.model_validate(fields | {"summary": answer.detail})
        functions = reproducer_functions(cell.operator, cell.backward, witness)
        proof = self._probe.stack.probe(run_reproducer, fresh=True, functions=functions)
        if not has_failed(proof):
            return Traced(ruling.doubted(f"its reproducer did not fail ({proof.reason})"), None)
        if proof.evidence == "emulated" and (doubt := doubt_about_fault(proof, self._outcomes)):
            return Traced(ruling.doubted(doubt), None)
        fault = SurveyFault(
            witness=witness, cell=self._cell.name, script=code_digest(functions), proof=proof.reason[:600]
        )
        return Traced(ruling, fault.model_copy(update={"operators": self._operators()}))

    def _contrast(self, failure: Answer) -> Ruling | None:
        """What a small call needs in order to fail: a layout, an axis that is long enough, or a type."""
        cell = self._cell
        if cell.layout != "plain" and self._is_right(replace(cell, layout="plain")):
            reason = f"right in the plain layout; fails in the {cell.layout} one, in {cell.dtype}: {failure.detail}"
            return Ruling("reproduced", reason, Boundary(axis="layout", last_good="plain", first_bad=cell.layout))
        for name, axis in cell.operator.axes.items():
            thinner = replace(cell, axis=name, length=axis.thin)
            if axis.thin < axis.usual and self._is_right(thinner):
                self._cell, self._answers = replace(thinner, length=axis.usual), {}
                return None
        for dtype in cell.operator.dtypes:
            if dtype != cell.dtype and self._is_right(replace(cell, dtype=dtype)):
                reason = f"right in {dtype}; fails in {cell.dtype}, at every size tried: {failure.detail}"
                return Ruling("reproduced", reason, Boundary(axis="dtype", last_good=dtype, first_bad=cell.dtype))
        return None

    def _is_right(self, cell: Cell) -> bool:
        return self._ask(cell).state == "right"

    def _ask(self, cell: Cell, fresh: bool = False) -> Answer:
        answer = self._probe(cell, fresh)
        self._outcomes.append(answer.judged)
        return answer

    def _fails(self, length: int, fresh: bool = False) -> bool | None:
        if fresh or length not in self._answers:
            if self._cell.limit != "small" and not self._has_time():
                raise _OutOfTime
            self._answers[length] = self._ask(replace(self._cell, length=length), fresh)
        answer = self._answers[length]
        return answer.failed or (False if answer.state == "right" else None)

    def _edge(self) -> Ruling:
        cell = self._cell
        self._fails(cell.length)
        notes = self._answers[cell.length].notes
        step = notes.get("step", 1) if sum(cell.elements) > _MOST_WRITTEN_OUT else 1
        good, bad = step * math.ceil(cell.operator.axes[cell.axis].thin / step), cell.length
        # Each failure costs a new worker, so the likely edges go first.
        for hint in (size // step * step for size in self._hints(notes.get("place") or [])):
            if good < hint < bad and (failed := self._fails(hint)) is not None:
                good, bad = (good, hint) if failed else (hint, bad)
        found = search(range(good, bad + 1, step), self._fails, scan=False)
        ruling = Edge(cell.axis, self._probe.stack.evidence, found, self._outcomes, has_failed).ruling()
        others = ", ".join(f"{axis} = {size}" for axis, size in cell.sizes.items() if axis != cell.axis)
        setting = f"In {cell.dtype}, {cell.layout} layout" + (f", with {others}" if others else "")
        if ruling.boundary and cell.limit in ELEMENTS and found.last_good:
            each = max(cell.elements) / cell.length
            setting += f". Its largest tensor then passes {_power(round(found.last_good * each), each * step)} elements"
        if ruling.verdict == "clean":
            return Ruling("inconclusive", f"it failed once at {cell.name}, and was right in a fresh process")
        return replace(ruling, reason=f"{ruling.reason.rstrip('.')}. {setting}")

    def _hints(self, place: list[int | None]) -> list[int]:
        cell = self._cell
        limits = [LENGTHS[cell.limit]] if cell.limit in LENGTHS else []
        if cell.limit in ELEMENTS:
            gains = sorted({count / cell.length for count in cell.elements if count}, reverse=True)
            limits = [int(ELEMENTS[cell.limit] / gain) for gain in gains]
        first_wrong = [index for index in place if index is not None][:1]
        return [size + offset for size in (*limits, *first_wrong) for offset in (0, 1, -1)]

    def _clearest(self, first: Answer) -> tuple[Cell, Answer]:
        """The smallest call that fails beyond doubt, or else the one that fails worst."""
        failures = {length: answer for length, answer in sorted(self._answers.items()) if answer.failed}
        failures = failures or {self._cell.length: first}
        length = max(failures, key=lambda it: min(failures[it].notes.get("worst_ratio", math.inf), _BEYOND_DOUBT))
        return replace(self._cell, length=length), failures[length]

    def _operators(self) -> list[str]:
        arguments = self._cell.small.arguments
        wanted = {name: arguments[name] for name in ("call", "inputs", "sizes", "dtype", "backward")}
        return list(self._probe.stack.probe(operators_beneath, **wanted).get("operators", []))


def _power(count: int, within: float) -> str:
    exponent = round(math.log2(count))
    return f"2^{exponent}" if abs(count - 2**exponent) <= within else f"{count:,}"
