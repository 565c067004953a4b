"""Runs an alarm's call alone in the stack, and finds out whether it fails there, and how often."""

from dataclasses import dataclass, field, replace
from typing import Any

from casebook.faults.ruling import Ruling, rule_on_fault
from casebook.faults.trials import Point, failure_of
from casebook.hunt.watch.alarm import Alarm
from casebook.search import Rate, runs_to_rule_out
from casebook.stack import Outcome, Stack
from casebook.worker.replay.probes import replay_call
from casebook.worker.replay.recipe import Recipe, Variation

SLOW_SECONDS = 0.25  # a replay that takes longer is repeated only where it must be
_MOST_TRIES = 400
_CONTROL_SIZES = (8, 1, 64)


@dataclass(frozen=True)
class Replay:
    """An alarm's call, ready to be made again."""

    stack: Stack
    alarm: Alarm
    recipe: Recipe
    folder: str  # the session's, on the stack's machine
    tries: int = 1  # how many it takes to rule the fault out
    rate: Rate | None = None  # where the same inputs fail only now and then
    controls: list[Outcome] = field(default_factory=list)  # each call on the stack's device that was right

    def run(self, variation: Variation, **options: Any) -> Outcome:
        """The options go to `Stack.probe`, and the rest of them to `check_operator`."""
        outcome = self.stack.probe(
            replay_call,
            recipe=self.recipe,
            variation={"values": self.alarm.values, **variation},
            saved=self.alarm.saved,
            folder=self.folder,
            **{"tries": self.tries, **options},
        )
        if outcome.get("failures"):  # the worker says "ok" of it, so as not to be replaced
            return replace(outcome, status="wrong")
        if outcome.status == "skipped" and not self.alarm.returns:  # it returned, though it cannot be judged
            return replace(outcome, status="ok")
        if outcome.ok and "device" not in variation:
            self.controls.append(replace(outcome, value=None))
        return outcome

    def at(self, sizes: Point, /, **options: Any) -> Outcome:
        return self.run({"sizes": dict(sizes)}, **options)

    def shows_fault(self, outcome: Outcome) -> bool:
        return failure_of(outcome) == self.alarm.failure

    def alone(self) -> Outcome:
        """The script's call in a fresh process, with other seeds until it fails."""
        return self.run({}, fresh=True, tries=_MOST_TRIES, seconds=10.0)

    def ruling(self, failure: Outcome) -> Ruling:
        """Rule on the call's failure alone. If that needs a control, the cheapest calls are tried first."""
        for most in _CONTROL_SIZES:
            if self.controls or self.stack.evidence != "emulated":
                break
            self.at({axis: min(size, most) for axis, size in self.recipe["sizes"].items()})
        return rule_on_fault(self.alarm.summary, failure, self.controls)

    def calibrated(self, failure: Outcome) -> "Replay":
        """This replay with enough tries to rule the fault out, where only some values show it or it comes and goes."""
        if not self.alarm.returns:
            return self
        runs, same_inputs = failure.get("runs"), {"same_seed": True, "seed": failure.get("seed")}
        again = None if self.stack.evidence == "emulated" else self.run({}, tries=12, seconds=0.7, **same_inputs)
        if not (again and again.finished and again.get("failures") < again.get("runs")):
            return replace(self, tries=_tries_for(1 / runs))
        again = self.run({}, tries=_MOST_TRIES, seconds=3.0, **same_inputs)
        rate = Rate(1 + again.get("failures", 0), runs + again.get("runs", 0))
        return replace(self, tries=_tries_for(rate.interval[0]), rate=rate)


def _tries_for(rate: float) -> int:
    return min(runs_to_rule_out(rate, 0.999), _MOST_TRIES)
