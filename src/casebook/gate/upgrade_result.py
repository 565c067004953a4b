"""What `check-upgrade` found: its ledger, and the views of it for a person and for a program."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import get_args

from casebook.faults.ledger import Entry, Ledger
from casebook.gate.acceptances import Acceptance, reason_to_accept
from casebook.gate.changes import stack_differences
from casebook.gate.costs import Growth
from casebook.gate.regressions import Regression, RegressionKind
from casebook.gate.reports import GateReport
from casebook.runs.records import StackFacts

_MOST_FIRST_CALLS = 5


@dataclass(frozen=True)
class Timing:
    rounds: int = 0
    seconds: tuple[float, float] | None = None  # in warm calls: on the old stack, and on the new
    first_calls: Sequence[Growth] = ()


@dataclass(frozen=True)
class Measured:
    """What one way of running the script has shown."""

    regressions: Sequence[Regression] = ()
    entries: Sequence[Entry] = ()  # what passed and what was left unchecked, each under a kind of regression
    on_both: Sequence[Regression] = ()  # faults that the old stack has too
    timing: Timing | None = None
    peak_bytes: tuple[int, int] | None = None  # on the old stack, and on the new


@dataclass(frozen=True)
class UpgradeResult:
    old: StackFacts
    new: StackFacts | None  # None if it did not start
    parts: list[Measured]
    acceptances: list[Acceptance]

    @property
    def _faults(self) -> list[tuple[str, Regression, str]]:
        """Each regression with its key in the JSON, and why it does not close the gate."""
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
    def _timing(self) -> Timing:
        return next((part.timing for part in self.parts if part.timing), Timing())

    def as_json(self) -> dict[str, object]:
        faults: dict[str, list[object]] = {"regressions": [], "accepted": [], "on_both": []}
        for key, regression, excuse in self._faults:
            faults[key].append(asdict(regression) | ({"reason": excuse} if key == "accepted" else {}))
        stacks = {"old": self.old.model_dump(), "new": self.new and self.new.model_dump()}
        gaps = {"unchecked": self._unchecked, "problems": self.ledger.problems}
        first_calls = [
            {"op": it.op, "layer": it.site.layer, "location": it.site.location, "old": it.old, "new": it.new}
            for it in self._timing.first_calls
        ]
        peak_bytes = next((part.peak_bytes for part in self.parts if part.peak_bytes), None)
        figures = vars(self._timing) | {"first_calls": first_calls, "peak_bytes": peak_bytes}
        return {**faults, **gaps, **figures, **stacks, **self.ledger.as_json()}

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
        shown = self._timing.first_calls[:_MOST_FIRST_CALLS]
        return [f"First calls of {it.op}, beyond warm ones: {it.old:.2f} s, then {it.new:.2f} s." for it in shown]
