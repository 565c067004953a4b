"""What `check-upgrade` finds, for a person and for a program."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, get_args

from casebook.faults.ledger import Entry, Ledger
from casebook.gate.acceptances import Acceptance, reason_to_accept
from casebook.gate.changes import stack_differences
from casebook.gate.costs import FIRST_CALL_SECONDS, Growth, Round, Slowdown
from casebook.gate.reports import GateReport
from casebook.hunt.watch.alarm import Alarm
from casebook.hunt.watch.listener import Watched
from casebook.hunt.watch.session import ScriptStopped
from casebook.runs.records import StackFacts
from casebook.worker.watch.messages import Place

RegressionKind = Literal["wrong", "crash", "slower", "memory"]
_MOST_FIRST_CALLS = 5


@dataclass(frozen=True)
class Regression:
    kind: RegressionKind
    summary: str
    op: str | None = None
    layer: str | None = None
    location: str | None = None  # for a backward operator, the line whose gradient it computes
    code: str | None = None
    old: float | None = None  # seconds or bytes
    new: float | None = None

    @property
    def where(self) -> str:
        layer, line = self.layer and f"in {self.layer}", self.location and f"at {self.location}"
        return " ".join(filter(None, [self.op or "the script", layer, line]))


def _at_place(regression: Regression, op: str, place: Place) -> Regression:
    line = place["forward"] or place["line"]
    regression = replace(regression, op=op, layer=place["layer"])
    return replace(regression, location=line["location"], code=line["code"]) if line else regression


def _at_growth(kind: RegressionKind, summary: str, growth: Growth) -> Regression:
    site = growth.site
    summary += " It grew most in the backward pass of this line." * site.backward
    summary += f" The old stack ran {', '.join(growth.replaces)} there." if growth.replaces else ""
    place = site.layer or None, site.location or None, site.code or None
    return Regression(kind, summary, growth.op, *place, growth.old, growth.new)


def from_alarm(alarm: Alarm) -> Regression:
    summary = f"{alarm.headline}: {alarm.summary}."
    return _at_place(Regression("wrong" if alarm.returns else "crash", summary), alarm.name, alarm.place)


def from_ending(watched: Watched, while_measured: ScriptStopped | None) -> Regression:
    if watched.ending == "finished":
        return Regression("crash", f"It failed in one run and not in the next. {while_measured}")
    regression = Regression("memory" if watched.out_of_memory else "crash", watched.account, location=watched.location)
    return _at_place(regression, call["name"], call["place"]) if (call := watched.last_call) else regression


def from_slowdown(slowdown: Slowdown, rounds: int) -> Regression:
    growth = slowdown.growth
    what = "The Python code before it takes" if slowdown.before_the_operator else "Its warm calls take"
    ratio = f", {growth.new / growth.old:.1f} times as long" if growth.old else ""
    agreed = f"The old stack beat that in {slowdown.quicker_rounds} of {rounds} rounds."
    return _at_growth(
        "slower", f"{what} {growth.new:.3g} s in all, up from {growth.old:.3g} s{ratio}. {agreed}", growth
    )


def from_first_calls(in_every_round: list[Growth]) -> list[Regression]:
    return [
        _at_growth("slower", f"Its first calls take {it.new:.3g} s in every run, up from {it.old:.3g} s.", it)
        for it in in_every_round
        if it.new >= max(2 * it.old, it.old + FIRST_CALL_SECONDS)
    ]


def from_memory(measured: Round, culprit: Growth | None) -> Regression:
    old, new = measured.old["peak"], measured.new["peak"]
    summary = f"The peak of {'GPU ' * measured.new['gpu']}memory is {megabytes(new)}, up from {megabytes(old)}."
    if not culprit:
        return Regression("memory", f"{summary} No one operator accounts for that.", old=old, new=new)
    summary += f" This operator takes {megabytes(culprit.new - culprit.old)} more."
    return replace(_at_growth("memory", summary, culprit), old=old, new=new)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


@dataclass
class UpgradeCheck:
    old: StackFacts
    new: StackFacts | None  # None if it did not start
    regressions: list[Regression] = field(default_factory=list)
    gaps: list[Entry] = field(default_factory=list)  # what was not checked, each under a kind of regression
    on_both: list[Regression] = field(default_factory=list)  # faults that the old stack has too
    accepted: dict[Regression, str] = field(default_factory=dict)
    first_calls: list[Growth] = field(default_factory=list)  # in the first round
    rounds: int = 0
    seconds: tuple[float, float] | None = None  # in warm calls, old and new
    peak_bytes: tuple[int, int] | None = None
    passes: dict[RegressionKind, str] = field(default_factory=dict)  # what was measured, of each kind that was

    def leave_unchecked(self, kinds: tuple[RegressionKind, ...], reason: str, counts: bool = False) -> None:
        self.gaps += [Entry(kind, reason.split(": ")[0], reason=reason, counts=counts) for kind in kinds]

    @property
    def ledger(self) -> Ledger:
        """A kind of regression passes only if it was measured, and nothing of it failed or is in doubt."""
        entries = [Entry(it.kind, it.where, "failed", it.summary) for it in self.regressions]
        known = {it: f"accepted ({why})" for it, why in self.accepted.items()}
        known |= dict.fromkeys(self.on_both, "the fault is on both stacks")
        entries += [
            Entry(it.kind, it.where, "failed", f"{why}: {it.summary}", counts=False) for it, why in known.items()
        ]
        entries += self.gaps
        for kind in get_args(RegressionKind):
            own = [entry for entry in entries if entry.subject == kind]
            if kind in self.passes and not any(entry.counts or entry.state == "failed" for entry in own):
                entries.append(Entry(kind, "the script", "passed", self.passes[kind]))
            elif not own:
                entries.append(Entry(kind, "the script", reason=f'Regressions of the kind "{kind}" were not checked.'))
        return Ledger(entries)

    @property
    def _unchecked(self) -> list[str]:
        return list(dict.fromkeys(gap.reason for gap in self.gaps if not gap.counts))

    def accept(self, acceptances: list[Acceptance]) -> None:
        reasons = {it: reason_to_accept(asdict(it), acceptances) for it in self.regressions}
        self.accepted = {regression: reason for regression, reason in reasons.items() if reason}
        self.regressions = [regression for regression in self.regressions if regression not in self.accepted]
        if any(regression.kind == "crash" for regression in self.accepted):
            self.leave_unchecked(("wrong",), "The crash is accepted, but nothing after it was checked.", counts=True)

    def as_json(self) -> dict[str, Any]:
        first_calls = [
            {"op": it.op, "layer": it.site.layer, "location": it.site.location, "old": it.old, "new": it.new}
            for it in self.first_calls
        ]
        return {
            "regressions": [asdict(regression) for regression in self.regressions],
            "unchecked": self._unchecked,
            "problems": self.ledger.problems,
            "accepted": [asdict(regression) | {"reason": reason} for regression, reason in self.accepted.items()],
            "on_both": [asdict(fault) for fault in self.on_both],
            "first_calls": first_calls,
            "rounds": self.rounds,
            "seconds": self.seconds,
            "peak_bytes": self.peak_bytes,
            "old": self.old.model_dump(),
            "new": self.new and self.new.model_dump(),
            **self.ledger.as_json(),
        }

    def as_report(self) -> GateReport:
        new = self.new.label if self.new else "a stack that does not start"
        return GateReport(
            "check-upgrade", self.old.label, new, self.ledger, self._differences() + self._first_call_lines()
        )

    def as_text(self) -> str:
        lines = self._differences()
        labelled = [(it.kind, it) for it in self.regressions] + [("accepted", it) for it in self.accepted]
        for label, it in [*labelled, *(("on both stacks", fault) for fault in self.on_both)]:
            lines += ["", f"{label}: {it.where}", *(f"    {text}" for text in (it.code, it.summary) if text)]
        lines += ["", *(text for kind, text in self.passes.items() if kind != "crash"), *self._first_call_lines()]
        lines += ["Not checked:", *(f"    {text}" for text in self._unchecked)] if self._unchecked else []
        lines += ["This is not a ROCm result."] if self.old.is_control and self.new and self.new.is_control else []
        return "\n".join(lines).strip("\n")

    def _differences(self) -> list[str]:
        differences = stack_differences(self.old, self.new) if self.new else {}
        return [f"{name}: {old or 'none'}, then {new or 'none'}" for name, (old, new) in differences.items()]

    def _first_call_lines(self) -> list[str]:
        shown = self.first_calls[:_MOST_FIRST_CALLS]
        return [f"First calls of {it.op}, beyond warm ones: {it.old:.2f} s, then {it.new:.2f} s." for it in shown]
