"""What `check-upgrade` found: its ledger, and the views of it for a person and for a program."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

from casebook.faults.ledger import Entry, Ledger
from casebook.gate.acceptances import Acceptance, reason_to_accept
from casebook.gate.changes import stack_differences
from casebook.gate.regressions import Regression, RegressionKind
from casebook.gate.reports import GateReport
from casebook.runs.records import StackFacts

_MOST_FIRST_CALLS = 5


@dataclass(frozen=True)
class Measured:
    """What one way of running the script has shown."""

    regressions: Sequence[Regression] = ()
    entries: Sequence[Entry] = ()  # what passed and what was left unchecked, each under a kind of regression
    on_both: Sequence[Regression] = ()  # faults that the old stack has too
    figures: Mapping[str, Any] = field(default_factory=dict)  # keys of the JSON


@dataclass(frozen=True)
class UpgradeResult:
    old: StackFacts
    new: StackFacts | None  # None if it did not start
    parts: list[Measured]
    acceptances: list[Acceptance]

    @property
    def _faults(self) -> list[tuple[str, Regression, str]]:
        """Each with its key in the JSON, and why it does not close the gate."""
        fresh = [(it, reason_to_accept(asdict(it), self.acceptances)) for part in self.parts for it in part.regressions]
        faults = [("accepted" if reason else "regressions", it, reason or "") for it, reason in fresh]
        return faults + [("on_both", it, "the fault is on both stacks") for part in self.parts for it in part.on_both]

    @property
    def ledger(self) -> Ledger:
        """A kind of regression passes only if it was measured, and nothing of it failed or is in doubt."""
        entries = [
            Entry(it.kind, it.where, "failed", f"{excuse}: {it.summary}" if excuse else it.summary, counts=not excuse)
            for _, it, excuse in self._faults
        ]
        entries += [entry for part in self.parts for entry in part.entries]
        spoilt = {it.subject for it in entries if it.state == "failed" or (it.state == "unchecked" and it.counts)}
        missing = [kind for kind in get_args(RegressionKind) if kind not in {entry.subject for entry in entries}]
        entries += [Entry(kind, "the script", reason=f'The check for "{kind}" was never reached.') for kind in missing]
        return Ledger([entry for entry in entries if entry.state != "passed" or entry.subject not in spoilt])

    @property
    def _unchecked(self) -> list[str]:
        return list(dict.fromkeys(entry.reason for entry in self.ledger.excused("unchecked")))

    @property
    def _figures(self) -> dict[str, Any]:
        figures = {"first_calls": [], "rounds": 0, "seconds": None, "peak_bytes": None}
        return figures | {key: value for part in self.parts for key, value in part.figures.items()}

    def as_json(self) -> dict[str, Any]:
        faults: dict[str, list[Any]] = {"regressions": [], "accepted": [], "on_both": []}
        for key, regression, excuse in self._faults:
            faults[key].append(asdict(regression) | ({"reason": excuse} if key == "accepted" else {}))
        stacks = {"old": self.old.model_dump(), "new": self.new and self.new.model_dump()}
        gaps = {"unchecked": self._unchecked, "problems": self.ledger.problems}
        return {**faults, **gaps, **self._figures, **stacks, **self.ledger.as_json()}

    def as_report(self) -> GateReport:
        new = self.new.label if self.new else "a stack that does not start"
        return GateReport("check-upgrade", self.old.label, new, self.ledger, self._differences + self._first_calls)

    def as_text(self) -> str:
        lines = self._differences
        for key, it, _ in self._faults:
            label = {"regressions": it.kind, "accepted": "accepted", "on_both": "on both stacks"}[key]
            lines += ["", f"{label}: {it.where}", *(f"    {text}" for text in (it.code, it.summary) if text)]
        measures = [it for part in self.parts for it in part.entries if it.state == "passed" and it.subject != "crash"]
        lines += ["", *(entry.reason for entry in measures), *self._first_calls]
        lines += ["Not checked:", *(f"    {text}" for text in self._unchecked)] if self._unchecked else []
        lines += ["This is not a ROCm result."] if self.old.is_control and self.new and self.new.is_control else []
        return "\n".join(lines).strip("\n")

    @property
    def _differences(self) -> list[str]:
        differences = stack_differences(self.old, self.new) if self.new else {}
        return [f"{name}: {old or 'none'}, then {new or 'none'}" for name, (old, new) in differences.items()]

    @property
    def _first_calls(self) -> list[str]:
        shown = self._figures["first_calls"][:_MOST_FIRST_CALLS]
        return [
            f"First calls of {it['op']}, beyond warm ones: {it['old']:.2f} s, then {it['new']:.2f} s." for it in shown
        ]
