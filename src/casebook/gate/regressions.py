"""The regressions that `check-upgrade` can find, each with its place in the script."""

from dataclasses import dataclass, replace
from typing import Literal

from casebook.gate.costs import FIRST_CALL_SECONDS, Growth, Round, Slowdown
from casebook.hunt.watch.alarm import Alarm
from casebook.hunt.watch.listener import Watched
from casebook.hunt.watch.session import ScriptStopped
from casebook.worker.watch.messages import Place

RegressionKind = Literal["wrong", "crash", "slower", "memory"]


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
