"""Tries one cell in the stack, and keeps a journal of the answers so that a run can be continued."""

import contextlib
import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from casebook.faults.trials import failure_of
from casebook.runs.causes import Failure
from casebook.runs.records import Operators, add_up
from casebook.runs.surveyed import FAILED_STATES, CellState
from casebook.stack import Outcome, Stack
from casebook.survey.cells import Cell
from casebook.survey.reproducer import FAILURE_OF
from casebook.worker.oracle import VERSION as ORACLE_VERSION
from casebook.worker.survey.checking import check_call

_BY_FAILURE: dict[Failure | None, CellState] = {failure: state for state, failure in FAILURE_OF.items()}
_FIRST_CALL_PATIENCE = 6  # a library loads, and may compile, at its first call
_BY_STATUS: dict[str, CellState] = {
    "timed out": "too slow",
    "out of memory": "no room",
    "unsupported": "beyond the emulator",
    "skipped": "invalid",
}


class LinkLost(Exception):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.reason)
        self.outcome = outcome


@dataclass(frozen=True)
class Answer:
    state: CellState
    detail: str = ""
    seconds: float = 0.0  # of the operator alone
    notes: dict[str, Any] = field(default_factory=dict)  # a failure's fields of `Witness`
    operators: Operators | None = None
    outcome: Outcome | None = None  # None if it never ran, or ran before this run was continued
    ran: bool = True

    @property
    def failed(self) -> bool:
        return self.state in FAILED_STATES

    @property
    def judged(self) -> Outcome:
        """Its outcome as a search or a map should take it: a call that got no verdict is skipped, or timed out."""
        assert self.outcome
        has_verdict = self.failed or self.state in ("right", "too slow")
        return self.outcome if has_verdict else replace(self.outcome, status="skipped", error_kind=None)


@dataclass(frozen=True)
class Prober:
    stack: Stack
    seed: int
    memory: int

    def __call__(self, cell: Cell, fresh: bool = False, timeout: float | None = None, **options: Any) -> Answer:
        notes: dict[str, Any] = {}
        arguments = {**cell.arguments, "seed": self.seed, "memory": self.memory, **options}
        timeout = timeout or self.stack.timeout * (_FIRST_CALL_PATIENCE if cell.limit == "small" else 1)
        outcome = self.stack.probe(check_call, fresh=fresh, timeout=timeout, on_report=notes.update, **arguments)
        if outcome.status == "lost":
            raise LinkLost(outcome)
        state = self._state(outcome, reached=("output_shape" if cell.backward else "short") in notes)
        notes = notes | (outcome.value or {}) if state in FAILED_STATES else {}
        return Answer(state, outcome.reason, outcome.get("seconds", 0.0), notes, add_up([outcome.activity]), outcome)

    @staticmethod
    def _state(outcome: Outcome, reached: bool) -> CellState:
        """The cell's state. A failure counts only if the pass under test was `reached`."""
        if outcome.ok:
            on_cpu = outcome.activity is not None and not outcome.activity.on_amd
            return cast(CellState, outcome.get("untried") or ("on the CPU" if on_cpu else "right"))
        return (
            _BY_STATUS.get(outcome.status) or (_BY_FAILURE.get(failure_of(outcome)) if reached else None) or "undecided"
        )


class Journal:
    """Entries of JSON, one to a line. With no file it only remembers."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._entries = path, dict[str, Any]()
        for line in path.read_text(encoding="utf-8").splitlines() if path and path.exists() else []:
            with contextlib.suppress(ValueError):  # a line that a killed run left unfinished
                self._entries.update(json.loads(line))
        self.continues = bool(self._entries)

    def get(self, *key: object) -> Any:
        return self._entries.get(self._digest(key))

    def put(self, value: Any, *key: object) -> None:
        entry = {self._digest(key): value}
        self._entries.update(entry)
        if self._path:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(entry))

    @staticmethod
    def _digest(key: tuple[object, ...]) -> str:
        return hashlib.sha256(repr((ORACLE_VERSION, key)).encode()).hexdigest()[:20]


class Answers:
    """A cell's answer: from the journal, or else from the stack."""

    def __init__(self, probe: Prober, journal: Journal, budgets: tuple[float, ...]) -> None:
        """A cell that was too slow or too large is tried again under other `budgets`."""
        self._probe, self._journal, self._budgets = probe, journal, budgets

    def earlier(self, cell: Cell) -> Answer | None:
        key = cell.arguments, self._probe.seed
        fields = self._journal.get(*key) or self._journal.get(*key, self._budgets)
        return fields and Answer(**fields | {"operators": fields["operators"] and Operators(**fields["operators"])})

    def ask(self, cell: Cell) -> Answer:
        key = cell.arguments, self._probe.seed
        # A probe that takes the machine down with it must not do so at every continuation.
        if (starts := self._journal.get("starts", *key, self._budgets) or 0) > 1:
            answer = Answer("undecided", "two runs ended during this call")
        else:
            self._journal.put(starts + 1, "starts", *key, self._budgets)
            answer = self._probe(cell)
        fields = {name: getattr(answer, name) for name in ("state", "detail", "seconds", "notes")}
        fields["operators"] = answer.operators and answer.operators.model_dump()
        self._journal.put(fields, *key, *([self._budgets] if answer.state in ("too slow", "no room") else []))
        return answer
