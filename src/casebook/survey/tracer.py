"""Turns failing cells into faults: one for each cause, with its edge and a reproducer that was seen to fail."""

import math
from dataclasses import dataclass, replace
from typing import Any

from casebook.cases.parameters import code_digest
from casebook.faults.reproducer import prove
from casebook.faults.ruling import Ruling, rule_on, rule_on_fault, rule_on_unconfirmed
from casebook.faults.trials import Point, Trials, has_failed
from casebook.runs.records import Boundary, StackFacts
from casebook.runs.surveyed import SurveyFault, Witness
from casebook.stack import Outcome
from casebook.survey.answers import Answer, Prober
from casebook.survey.cells import ELEMENTS, LENGTHS, LIMITS, Cell
from casebook.survey.reproducer import fault_of
from casebook.worker.survey.checking import operators_beneath

Tried = list[tuple[Cell, Answer]]
_CLEARLY_WRONG = 2
_BEYOND_DOUBT = 4  # times its bound; a smaller error may pass on the next card, and makes a poor reproducer
_MOST_WRITTEN_OUT = 2**21


@dataclass(frozen=True)
class Traced:
    ruling: Ruling
    fault: SurveyFault | None  # None if no reproducer proved it
    edge_left: bool = False  # the time ended before the edge was found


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
    """Follows one failing cell. Its edge may take `seconds`, unless the cell is small."""

    def __init__(self, probe: Prober, facts: StackFacts, cell: Cell, answer: Answer, seconds: float) -> None:
        self._probe, self._facts, self._cell = probe, facts, cell
        self._failures = [(cell, answer)]
        self._trials = Trials(probe.stack, self._call, has_failed, math.inf if cell.limit == "small" else seconds)
        self._controls: list[Outcome] = []

    def trace(self) -> Traced:
        reason, boundary = "", None
        if self._cell.limit == "small":
            reason, boundary = self._contrast(self._failures[0][1]) or ("", None)
        elif self._probe.stack.evidence == "emulated":
            self._is_right(self._cell.small)  # the cheapest control
        if self._cell.axis and (edge := self._edge()):
            if edge.verdict != "reproduced":
                return Traced(edge, None)
            reason, boundary = edge.reason, edge.boundary
        return replace(self._proved(reason, boundary), edge_left=self._trials.ran_out_of_time)

    def _proved(self, reason: str, boundary: Boundary | None) -> Traced:
        cell, answer = self._clearest()
        reason = reason or f"at {cell.name}: {answer.detail}"
        if boundary and boundary.axis == cell.axis and boundary.first_bad != cell.length:
            reason += f". The error is clearer at {cell.axis} = {cell.length:,}, which the script uses"
        if answer.notes.get("worst_ratio", math.inf) < _CLEARLY_WRONG:
            reason += ", but the error is under twice its bound, which may still be rounding"
            return Traced(Ruling("inconclusive", reason, "too close to call"), None)
        fields = answer.notes | cell.arguments | {"failure": answer.state, "seed": self._probe.seed}
        seen = Witness.model_validate(fields | {"summary": answer.detail, "first_axis": cell.first_axis})
        # One place makes the plainest script. But a race spoils other places each time, so then all its repeats count.
        at_one_place = [] if seen.repeats and self._has_moved() else [seen.model_copy(update={"repeats": None})]
        for witness in at_one_place + [seen] * bool(seen.repeats):
            fault = fault_of(cell.operator, cell.backward, witness, boundary, self._facts)
            if has_failed(proof := prove(self._probe.stack, fault.script)):
                break
        if not has_failed(proof):
            return Traced(
                rule_on_unconfirmed(f"{reason}, but its reproducer did not fail ({proof.reason})", self._outcomes), None
            )
        if (ruling := rule_on_fault(reason, proof, self._controls, boundary)).verdict != "reproduced":
            return Traced(ruling, None)
        stored = {"cell": self._cell.name, "script": code_digest(fault.functions), "proof": proof.reason[:600]}
        return Traced(ruling, SurveyFault(witness=witness, operators=self._operators(), **stored))

    def _has_moved(self) -> bool:
        """Whether one call has been wrong first at different places in different tries."""
        places = {(cell.length, repr(answer.notes.get("place"))) for cell, answer in self._failures}
        return len(places) > len({length for length, _ in places})

    @property
    def _outcomes(self) -> list[Outcome]:
        return [answer.outcome for _, answer in self._failures if answer.outcome]

    def _contrast(self, failure: Answer) -> tuple[str, Boundary] | None:
        """What a small call needs in order to fail: a layout, an axis that is long enough, or a type."""
        cell = self._cell
        if cell.layout != "plain" and self._is_right(replace(cell, layout="plain")):
            reason = f"right in the plain layout; fails in the {cell.layout} one, in {cell.dtype}: {failure.detail}"
            return reason, Boundary(axis="layout", last_good="plain", first_bad=cell.layout)
        for name, axis in cell.operator.axes.items():
            if axis.thin < axis.usual and self._is_right(replace(cell, axis=name, length=axis.thin)):
                self._cell = replace(cell, axis=name, length=axis.usual)
                self._failures = []
                return None
        for dtype in cell.operator.dtypes:
            if dtype != cell.dtype and self._is_right(replace(cell, dtype=dtype)):
                reason = f"right in {dtype}; fails in {cell.dtype}, at every size tried: {failure.detail}"
                return reason, Boundary(axis="dtype", last_good=dtype, first_bad=cell.dtype)
        return None

    def _is_right(self, cell: Cell) -> bool:
        self._controls.append(self._probe(cell).judged)
        return self._controls[-1].ok

    def _call(self, point: Point, /, **options: Any) -> Outcome:
        answer = self._probe(cell := replace(self._cell, length=point[self._cell.axis]), **options)
        self._failures += [(cell, answer)] if answer.failed else []
        self._controls.append(answer.judged)
        return answer.judged

    def _edge(self) -> Ruling | None:
        """Search the long axis for its edge, and rule on it. None if the time ran out."""
        cell, trials = self._cell, self._trials
        if self._failures and self._failures[0][1].outcome:
            trials.add({cell.axis: cell.length}, self._failures[0][1].judged)
        trials.fails({cell.axis: cell.length})
        notes = self._failures[0][1].notes if self._failures else {}
        step = notes.get("step", 1) if sum(cell.elements) > _MOST_WRITTEN_OUT else 1
        good, bad = step * math.ceil(cell.operator.axes[cell.axis].thin / step), cell.length
        # Each failure costs a new worker, so the likely edges go first.
        for hint in (size // step * step for size in self._hints(notes.get("place") or [])):
            if good < hint < bad and (failed := trials.fails({cell.axis: hint})) is not None:
                good, bad = (good, hint) if failed else (hint, bad)
        edge = trials.edge(cell.axis, range(good, bad + 1, step), {}, scan=False)
        if trials.ran_out_of_time:
            return None
        ruling = rule_on(edge, controls=self._controls)
        if not self._failures or ruling.verdict in ("clean", "skipped"):
            return rule_on_unconfirmed(f"it failed once at {cell.name}, and not in a fresh process", self._outcomes)
        others = ", ".join(f"{axis} = {size}" for axis, size in cell.sizes.items() if axis != cell.axis)
        setting = f"In {cell.dtype}, {cell.layout} layout" + (f", with {others}" if others else "")
        setting += ", along its first axis" * cell.first_axis
        if ruling.boundary and cell.limit in ELEMENTS and edge.last_good:
            each = max(cell.elements) / cell.length
            setting += f". Its largest tensor then passes {_power(round(edge.last_good * each), each * step)} elements"
        return replace(ruling, reason=f"{ruling.reason.rstrip('.')}. {setting}", measurements={})

    def _hints(self, place: list[int | None]) -> list[int]:
        cell = self._cell
        limits = [LENGTHS[cell.limit]] if cell.limit in LENGTHS else []
        if cell.limit in ELEMENTS:
            gains = sorted({count / cell.length for count in cell.elements if count}, reverse=True)
            limits = [int(ELEMENTS[cell.limit] / gain) for gain in gains]
        first_wrong = [index for index in place if index is not None][:1]
        return [size + offset for size in (*limits, *first_wrong) for offset in (0, 1, -1)]

    def _clearest(self) -> tuple[Cell, Answer]:
        """The smallest call that fails beyond doubt, or else the one that fails worst."""
        failures = sorted(self._failures, key=lambda pair: pair[0].length)
        return max(failures, key=lambda pair: min(pair[1].notes.get("worst_ratio", math.inf), _BEYOND_DOUBT))

    def _operators(self) -> list[str]:
        arguments = self._cell.small.arguments
        wanted = {name: arguments[name] for name in ("call", "inputs", "sizes", "dtype", "backward")}
        return list(self._probe.stack.probe(operators_beneath, **wanted).get("operators", []))


def _power(count: int, within: float) -> str:
    exponent = round(math.log2(count))
    return f"2^{exponent}" if abs(count - 2**exponent) <= within else f"{count:,}"
