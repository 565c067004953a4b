"""Runs a fault's call alone in the stack, and finds out whether it fails there, and how often."""

from dataclasses import replace
from typing import Any

from casebook.faults.safeguards import NO_REPLAY, doubt_about_fault
from casebook.search import Rate, runs_to_rule_out
from casebook.stack import Outcome, Stack
from casebook.watching.faults import Fault
from casebook.worker.replay.probes import replay_call
from casebook.worker.replay.recipe import Variation

SLOW_SECONDS = 0.25  # a replay that takes longer is repeated only where it must be
_MOST_TRIES = 400


class Replayer:
    def __init__(self, stack: Stack, fault: Fault, folder: str) -> None:
        """`folder` is the session's, on the stack's machine."""
        assert fault.recipe
        self.stack, self.fault, self.recipe, self._folder = stack, fault, fault.recipe, folder
        self._failure: Outcome | None = None  # the script's call, replayed alone
        self._passes: list[Outcome] = []

    def replay(self, variation: Variation, fresh: bool = False, **options: Any) -> Outcome:
        """`options` go to `check_operator`."""
        outcome = self.stack.probe(
            replay_call,
            fresh=fresh,
            recipe=self.recipe,
            variation={"values": self.fault.values, **variation},
            saved=self.fault.saved,
            folder=self._folder,
            **{"tries": self.fault.tries, **options},
        )
        if outcome.ok and not outcome.get("failures") and "device" not in variation:
            self._passes.append(replace(outcome, value=None))
        return outcome

    def shows_fault(self, outcome: Outcome) -> bool | None:
        """None where there is no telling: it failed in another way, or the operator does not take that size."""
        if outcome.status == "crashed":
            return True if self.fault.kind == "crash" else None
        if outcome.stack_raised:
            return True if self.fault.kind == "error" else None
        if not self.fault.returns:  # any call that returns is free of this fault, even one that cannot be judged
            return False if outcome.status in ("ok", "skipped") else None
        return bool(outcome.get("failures")) if outcome.ok else None

    @property
    def doubt(self) -> str:
        """Why the fault does not count, if the stack is emulated and it does not."""
        if self.stack.evidence != "emulated":
            return ""
        return doubt_about_fault(self._failure, self._passes) if self._failure else NO_REPLAY

    def confirm(self) -> None:
        """See whether the call fails alone in a fresh process, and whether it does so every time."""
        fault = self.fault
        fault.sizes = dict(self.recipe["sizes"])
        first = self.replay({}, fresh=True, tries=_MOST_TRIES, seconds=10.0)
        fault.replayed = bool(self.shows_fault(first))
        if first.activity:
            fault.libraries = sorted({name.lower() for names in first.activity.on_amd.values() for name in names})
        if not fault.replayed:
            what = (
                f"was right in all of {first.get('runs'):,} tries" if first.ok else f"gave no answer ({first.reason})"
            )
            cause = "It may need what the script did before it, or strike only rarely."
            fault.remarks.append(f"Replayed alone, the call {what}. {cause}")
            return
        self._failure = first
        if fault.returns:
            fault.verdict = first.value
            # Where only some values show it, one seed that passes proves nothing.
            fault.tries = min(runs_to_rule_out(1 / first.get("runs"), 0.999), _MOST_TRIES)
            self._measure_rate(first)

    def _measure_rate(self, first: Outcome) -> None:
        """If the same inputs fail only now and then, each later replay needs enough tries to rule the fault out."""
        fault = self.fault
        again = self.replay({}, tries=12, seconds=0.7, same_seed=True, seed=first.get("seed"))
        if again.ok and again.get("failures") < again.get("runs"):
            again = self.replay({}, tries=_MOST_TRIES, seconds=3.0, same_seed=True, seed=first.get("seed"))
            fault.rate = Rate(1 + again.get("failures", 0), first.get("runs") + again.get("runs", 0))
            fault.tries = min(runs_to_rule_out(fault.rate.interval[0], 0.999), _MOST_TRIES)
            fault.remarks.append(f"On the same inputs it comes and goes, as a race does: {fault.rate}.")
