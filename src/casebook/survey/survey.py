"""What the survey's notebook calls."""

import itertools
import re
import time
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from typing import cast

from casebook.cases import all_cases
from casebook.chapter.chapter import Chapter
from casebook.faults.known import known_case
from casebook.faults.ruling import Ruling, rule_on_unconfirmed
from casebook.faults.safeguards import doubt_about_libraries
from casebook.faults.trials import Map, has_failed
from casebook.problems import CasebookError, did_you_mean
from casebook.runs.records import LEFT_TO_RESUME, Boundary, add_up
from casebook.runs.surveyed import CellState, Limit, Surveyed, SurveyFault, Untried
from casebook.stack import Outcome, Stack
from casebook.survey import picture
from casebook.survey.answers import Answers, Journal, LinkLost, Prober
from casebook.survey.cells import LIMITS, PACES, Cell, Pace
from casebook.survey.operators import BY_NAME, FAMILIES, OPERATORS, Operator
from casebook.survey.reproducer import fault_files
from casebook.survey.sweep import Budget, Sweep
from casebook.survey.tracer import Traced, Tracer, Tried, causes_among
from casebook.terminal import progress
from casebook.worker.survey.checking import memory_of

_MOST_HOST_MEMORY = 4e9
_MOST_REFUSALS = 8  # of one pass; an error that quotes its sizes differs in every cell
_SECONDS_FOR_A_PROOF = 4  # every fault gets its script, so that time is kept back from the edges
WHY_UNTRIED: dict[Untried, str] = {
    "no time": "the time budget ended first; --resume goes on",
    "no room": "they need more memory than the budget",
    "too slow": "they took too long, or would have",
    "refused": "torch declined them, which is no fault",
    "no reference": "it has several right answers, or needs a reference as large as the call",
    "behind a fault": "a smaller call, or the forward pass, already fails",
    "on the CPU": "the emulator gave them to none of AMD's libraries",
    "beyond the emulator": "the emulator lacks something that they need",
    "undecided": "something other than the operator failed",
    "invalid": "this torch has no such call",
}


def chosen_operators(text: str) -> list[Operator]:
    families = {family.replace(" ", "_"): family for family in FAMILIES}
    names = _chosen(text, [*families, *BY_NAME], "operator or family")
    return [it for it in OPERATORS if not names or it.name in names or it.family in map(families.get, names)]


def _chosen(text: str, known: list[str], what: str) -> list[str]:
    names = re.findall(r"[^\s,]+", text)
    for name in names:
        if name not in known:
            raise CasebookError(f'The survey has no {what} "{name}". {did_you_mean(name, known)}')
    return names


class Survey:
    """One survey. Empty `operators` and `limits` mean all, and a budget of 0 means one that suits the device."""

    def __init__(
        self, case: Chapter, stack: Stack, operators: str, limits: str, gigabytes: float, minutes: float, seed: int
    ) -> None:
        self.operators = chosen_operators(operators)
        self._case, self._stack = case, stack
        self._tried: dict[str, Tried] = defaultdict(list)  # by check
        self._traced: dict[str, list[Traced]] = {}
        kind = "emulator" if case.emulated else "cpu" if case.device == "cpu" else "gpu"
        self._pace = PACES[kind]
        reading = stack.probe(memory_of)
        self._obstacle = None if reading.ok else reading  # why the stack could not go on
        free = reading.get("free", 0)
        memory = int(gigabytes * 1e9 or (0.8 * free if kind == "gpu" else min(free / 2, _MOST_HOST_MEMORY)))
        chosen = cast(tuple[Limit, ...], tuple(_chosen(limits, list(LIMITS), "limit")) or LIMITS)
        self._budget = Budget(60 * (minutes or self._pace.minutes), memory, chosen, time.monotonic())
        self._probe, self._journal = Prober(stack, seed, memory), Journal(case.journal)
        self._answers = Answers(self._probe, self._journal, (gigabytes, stack.timeout))

    def run(self) -> None:
        if self._obstacle:
            return
        try:
            if self._journal.continues:  # the edges that an earlier run left come before any new cell
                self._sweep_and_trace(replace(self._pace, planned=0))
            if not self._tried or not self._budget.spent(self._pace.latest):
                self._sweep_and_trace(self._pace)
        except LinkLost as lost:
            self._obstacle = lost.outcome

    def _sweep_and_trace(self, pace: Pace) -> None:
        sweep = Sweep(self._stack, self._answers, pace, self._budget)
        self._tried, self._traced = defaultdict(list), {}
        try:
            sweep.run(self.operators, self._probe.seed)
        finally:
            for cell, answer in sweep.found.values():
                self._tried[cell.check].append((cell, answer))
        causes = [(check, cause) for check, tried in self._tried.items() for cause in causes_among(tried)]
        # A wrong value points at its edge, and a quick call is quick to bisect.
        causes.sort(key=lambda pair: (pair[1][0][1].state != "wrong", pair[1][0][1].seconds))
        for place, (check, cause) in enumerate(causes):
            self._traced.setdefault(check, []).append(self._trace(cause, waiting=len(causes) - place - 1))

    @property
    def _edges_left(self) -> int:
        return sum(it.edge_left for traced in self._traced.values() for it in traced)

    def _trace(self, cause: Tried, waiting: int) -> Traced:
        cell, answer = cause[0]
        key = "traced", cell.arguments, self._probe.seed
        if kept := self._journal.get(*key):
            edge = kept["boundary"] and Boundary(**kept["boundary"])
            traced = Traced(
                Ruling(kept["verdict"], kept["reason"], kept.get("cause"), edge),
                kept["fault"] and SurveyFault(**kept["fault"]),
            )
        else:
            progress(f"Tracing {cell.check}")
            seconds = self._budget.left - (waiting + 1) * _SECONDS_FOR_A_PROOF
            traced = Tracer(self._probe, self._case.facts, cell, answer, seconds).trace()
            if not traced.edge_left:
                dumped = {"boundary": traced.ruling.boundary, "fault": traced.fault}
                self._journal.put(asdict(traced.ruling) | {k: v and v.model_dump() for k, v in dumped.items()}, *key)
        others = [other.name for other, _ in cause[1:]]
        more = "One more cell fails:" if len(others) == 1 else f"{len(others)} more cells fail, such as"
        sentences = [traced.ruling.reason, *(f"{more} {name}" for name in others[:1])]
        traced, about_case = self._with_known_case(traced)
        reason = " ".join(sentence.rstrip(".") + "." for sentence in [*sentences, *about_case])
        return replace(traced, ruling=replace(traced.ruling, reason=reason))

    def _with_known_case(self, traced: Traced) -> tuple[Traced, list[str]]:
        if not (fault := traced.fault):
            return traced, []
        edge, witness = traced.ruling.boundary, fault.witness
        good, bad = (edge.last_good, edge.first_bad) if edge else (None, None)
        edges = [(good, bad)] if isinstance(good, int) and isinstance(bad, int) else []
        others = [size for axis, size in witness.sizes.items() if axis != witness.axis]
        error = "" if witness.failure == "wrong" else fault.proof
        known = known_case(all_cases(), self._case.facts, fault.operators, witness.dtype, edges, others, error)
        if not known:
            return traced, []
        sentences = [f"It matches the known case {known.case.name}", *filter(None, [known.caveat])]
        return replace(traced, fault=fault.model_copy(update={"known_case": known.case.name})), sentences

    def show(self) -> None:
        """The picture of operators by limits."""
        passes = [self._surveyed(tried) for tried in self._tried.values()]
        if not passes:
            reason = self._obstacle.reason if self._obstacle else "no call was made"
            self._case.say(f"No picture here: {reason}.", evidence="device")
            return
        caption = picture.describe(passes)
        self._case.figure(picture.draw_survey, passes, caption=caption, alt=picture.ALT + caption, evidence="device")

    def record(self) -> None:
        """Record a finding for each pass of each operator, and one more for each further fault."""
        for check, tried in self._tried.items():
            surveyed, traced = self._surveyed(tried), self._traced.get(check, [])
            operators = add_up(answer.operators for _, answer in tried)
            for place, it in enumerate(sorted(traced, key=lambda it: not it.fault) or [Traced(_ruling(tried), None)]):
                own = surveyed if not place else Surveyed(operator=surveyed.operator, backward=surveyed.backward)
                name = f"{check}, fault {place + 1}" if place else check
                own = own.model_copy(update={"fault": it.fault})
                finding = self._case.record_ruling(
                    name, self._stack.evidence, it.ruling, operators=operators, survey=own
                )
                self._case.offer(fault_files(finding, self._case.facts))
        if self._tried and not any(answer.failed for tried in self._tried.values() for _, answer in tried):
            self._case.say("This run found no fault in the cells that it tried.", evidence="device")

    def record_coverage(self) -> None:
        """Say what was not tried, and why."""
        answers = [answer for tried in self._tried.values() for _, answer in tried]
        untried = Counter(answer.state for answer in answers if answer.state in WHY_UNTRIED)
        if rows := [{"cells": untried[state], "why": why} for state, why in WHY_UNTRIED.items() if untried[state]]:
            self._case.table(rows, f"Of {len(answers):,} cells, these got no verdict.", evidence="device")
        refusals = [
            {"pass": check, "cell": cell, "what torch said": text}
            for check, tried in self._tried.items()
            for cell, text in self._surveyed(tried).refusals.items()
        ]
        if refusals:
            self._case.table(refusals, "The calls that torch refused.", evidence="device")
        parts = [f"{count:,} {state}" for state, count in untried.most_common()]
        reason = f"{untried.total():,} of {len(answers):,} cells got no verdict: {', '.join(parts)}"
        left = {LEFT_TO_RESUME: untried["no time"] + self._edges_left}
        if self._obstacle:
            self._case.record("the survey", self._obstacle)
        elif untried or self._edges_left:
            self._case.conclude("cells not tried", "device", "skipped", reason, control=None, **left)

    def show_map(self) -> None:
        """Right and wrong over two axes: around a fault's edge, or else for the first operator that has two."""
        if self._obstacle or self._budget.spent() or not (chosen := self._to_map()):
            self._case.say("This run has no map, for want of time or of an operator with two axes.", evidence="device")
            return
        cell, lengths = chosen
        other, usual = next((axis, size) for axis, size in reversed(cell.sizes.items()) if axis != cell.axis)
        widths = [usual // 2, usual, usual + usual // 2, 2 * usual]
        outcomes = {}
        for length, width in itertools.product(lengths, widths):
            fits = cell.bytes_needed(self._pace) * length * width <= self._budget.memory * cell.length * usual
            sizes = cell.sizes | {cell.axis: length, other: width}
            too_large = Outcome("skipped", evidence=self._stack.evidence)
            outcomes[length, width] = self._probe(cell, sizes=sizes).judged if fits else too_large
        found = Map({cell.axis: lengths, other: widths}, outcomes, has_failed)
        self._case.show_map(
            found, f"the {'backward' if cell.backward else 'forward'} pass of `{cell.operator.call}`, in {cell.dtype}"
        )

    def _to_map(self) -> tuple[Cell, list[int]] | None:
        cells = {(cell.check, cell.name): (cell, answer) for tried in self._tried.values() for cell, answer in tried}
        around = []
        for check, traced in self._traced.items():
            for it in traced:
                edge = it.ruling.boundary
                if (
                    it.fault
                    and edge
                    and isinstance(good := edge.last_good, int)
                    and isinstance(bad := edge.first_bad, int)
                ):
                    cell = cells.get((check, it.fault.cell), (None,))[0]
                    if cell and cell.axis and len(cell.sizes) > 1:
                        around.append((cell, sorted({max(good // 2, 1), good // 2 + 1, good * 3 // 4 + 1, good, bad})))
        right = [cell for cell, answer in cells.values() if answer.state == "right" and cell.limit == "odd"]
        plain = [(cell, [33, 256, 257, 4097]) for cell in right if len(cell.sizes) > 1]
        return min(around, key=lambda pair: (pair[0].backward, len(pair[0].sizes)), default=None) or next(
            iter(plain), None
        )

    @staticmethod
    def _surveyed(tried: Tried) -> Surveyed:
        cells: dict[CellState, list[str]] = defaultdict(list)
        unreached: dict[Limit, Counter[Untried]] = defaultdict(Counter)
        for cell, answer in tried:
            if answer.ran:
                cells[answer.state].append(cell.name)
            else:
                unreached[cell.limit][cast(Untried, answer.state)] += 1
        first: Cell = tried[0][0]
        refused = [(cell, answer) for cell, answer in tried if answer.ran and answer.state == "refused"]
        refusals: dict[str, str] = {}
        for cell, answer in refused:
            if answer.detail not in refusals.values() and len(refusals) < _MOST_REFUSALS:
                refusals[cell.name] = answer.detail
        return Surveyed.model_validate(
            {"operator": first.operator.name, "backward": first.backward, "cells": cells, "unreached": unreached}
            | {"refusals": refusals}
        )


def _ruling(tried: Tried) -> Ruling:
    """Rule on a pass that has no traced fault."""
    for cell, answer in tried:
        if answer.failed or (answer.ran and answer.state == "undecided"):
            return rule_on_unconfirmed(f"at {cell.name}: {answer.detail}", [answer.outcome] if answer.outcome else [])
    if right := [cell for cell, answer in tried if answer.state == "right"]:
        reached = {cell.limit for cell in right}
        missed = [limit for limit in LIMITS if limit in {cell.limit for cell, _ in tried} - reached]
        reason = f"right in {len(right)} of its {len(tried)} cells"
        if hidden := [cell for cell, answer in tried if answer.state == "behind a fault"]:
            return Ruling(
                "inconclusive",
                f"{reason}, but not tried where the forward pass fails, as at {hidden[0].name}",
                "out of reach",
            )
        reason += f"; none of those at {', '.join(missed)} got a verdict" if missed else ""
        return Ruling("clean", reason).doubted(doubt_about_libraries(answer.operators for _, answer in tried))
    answer = tried[0][1]
    why = WHY_UNTRIED[cast(Untried, answer.state)]
    if answer.state == "too slow":  # so small a call has hung
        return Ruling("inconclusive", answer.detail or why, "time-out")
    return Ruling(
        "skipped",
        f"no cell got a verdict: {why}" + (f" ({answer.detail})" if answer.state != "on the CPU" else ""),
        "unavailable",
    )
