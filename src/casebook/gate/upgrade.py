"""Runs one script on two stacks, and finds what has become wrong, crashes, is slower or needs more memory."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from casebook.cases import all_cases
from casebook.gate import costs
from casebook.gate.changes import hardware_gap
from casebook.gate.costs import Round
from casebook.gate.regressions import (
    Regression,
    RegressionKind,
    UpgradeCheck,
    from_alarm,
    from_ending,
    from_first_calls,
    from_memory,
    from_slowdown,
    megabytes,
)
from casebook.hunt.result import entry_for
from casebook.hunt.stages import confirmed, first_trace
from casebook.hunt.watch.alarm import Alarm
from casebook.hunt.watch.gaps import coverage, gaps_in, untested_cases
from casebook.hunt.watch.listener import Watched
from casebook.hunt.watch.script import read_script
from casebook.hunt.watch.session import ScriptStopped, Session, script_stack
from casebook.problems import CasebookError
from casebook.runs.records import StackFacts
from casebook.stack.link import StackCrashed
from casebook.terminal import progress
from casebook.worker.watch.messages import Measure, Readings

_COSTS: tuple[RegressionKind, ...] = ("slower", "memory")


@dataclass(frozen=True)
class _Side:
    facts: StackFacts
    session: Session


@contextlib.contextmanager
def _opened(python: str, device: str, script: Path, source: bytes) -> Iterator[_Side]:
    # Every optimiser imports torch._dynamo, which would cost each of the many runs seconds.
    with (
        script_stack(python, device, "torch._dynamo") as (stack, facts),
        contextlib.closing(Session(stack, script, source, io.StringIO())) as session,
    ):
        yield _Side(facts, session)


def check_upgrade(
    script: Path, arguments: list[str], old: str, new: str, device: str, seconds: float, allow_differences: bool
) -> UpgradeCheck:
    """`old` and `new` are the commands that start each stack's Python."""
    source = read_script(script)
    with contextlib.ExitStack() as sides:
        before = sides.enter_context(_opened(old, device, script, source))
        try:
            after = sides.enter_context(_opened(new, device, script, source))
        except StackCrashed as error:
            found = UpgradeCheck(before.facts, None, [Regression("crash", str(error))])
            found.leave_unchecked(("wrong", *_COSTS), "The script never started.")
            return found
        progress(f"Old: {before.facts.label}\nNew: {after.facts.label}")
        if (gap := hardware_gap(before.facts, after.facts)) and not allow_differences:
            raise CasebookError(f"{gap}, so this is no upgrade; --allow-differences compares them anyway.")
        return _Trial(before, after, arguments, seconds, allow_differences).run()


class _Trial:
    def __init__(self, old: _Side, new: _Side, arguments: list[str], seconds: float, allow_differences: bool) -> None:
        self._old, self._new, self._arguments, self._seconds = old, new, arguments, seconds
        self._allow_differences = allow_differences
        self._steps: int | None = None  # where every run stops, once the first has been stopped
        self._found = UpgradeCheck(old.facts, new.facts)

    def run(self) -> UpgradeCheck:
        failure = None
        if self._old.facts.emulator or self._new.facts.emulator:
            self._found.leave_unchecked(_COSTS, "Time and memory: an emulator's are no card's.")
        else:
            try:
                self._compare_time()  # first, while a library's caches on disk may still be cold
                self._compare_memory()
            except ScriptStopped as stopped:
                failure = stopped
                self._found.leave_unchecked(
                    _COSTS, "Time and memory: the script did not run to its end on the new stack."
                )
        self._compare_values(failure)
        return self._found

    def _round(self, measure: Measure, new_first: bool = False) -> Round:
        def on_new() -> Readings:
            return self._new.session.measure(measure, self._arguments, self._seconds, self._steps)

        new = on_new() if new_first else None
        try:
            old = self._old.session.measure(measure, self._arguments, self._seconds, self._steps)
        except ScriptStopped as stopped:
            raise CasebookError(_no_baseline(str(stopped))) from None
        if old["stopped"]:
            self._steps = old["steps"]
        elif self._steps is None:
            self._steps = 2**62  # the new stack must get as far, however slow it is
        return Round(old, new or on_new())

    def _compare_time(self) -> None:
        found, rounds = self._found, list[Round]()
        while costs.needs_another(rounds):
            progress(f"Timing, round {len(rounds) + 1}")
            rounds.append(self._round("time", new_first=len(rounds) % 2 == 1))
        if rounds[0].old["gpu"] and not rounds[0].new["gpu"] and not self._allow_differences:
            found.leave_unchecked(
                ("slower",), "The script uses the GPU on the old stack, and not on the new one.", counts=True
            )
        if rounds[0].old["stopped"]:
            found.leave_unchecked(
                _COSTS, "Time and memory late in the script: it was stopped once it only repeated itself."
            )
        for reason in dict.fromkeys([*rounds[0].old["unmeasured"], *rounds[0].new["unmeasured"]]):
            found.leave_unchecked(("slower",), reason)
        found.rounds, found.first_calls = len(rounds), costs.first_calls(rounds[:1])
        found.seconds = costs.whole_seconds([it.old for it in rounds]), costs.whole_seconds([it.new for it in rounds])
        for slowdown in costs.slowdowns(rounds):
            regression = from_slowdown(slowdown, len(rounds))
            if slowdown.verdict == "slower":
                found.regressions.append(regression)
            else:
                found.leave_unchecked(
                    ("slower",),
                    f"The timings are too noisy to clear {regression.op}: {regression.summary}",
                    counts=True,
                )
        found.regressions += from_first_calls(costs.first_calls(rounds))
        old, new = found.seconds
        found.passes["slower"] = f"Time in warm calls: {old:.3g} s, then {new:.3g} s; the best of {len(rounds)} rounds."

    def _compare_memory(self) -> None:
        progress("Measuring memory")
        measured = self._round("memory")
        if not ("peak" in measured.old and "peak" in measured.new) or measured.old["gpu"] != measured.new["gpu"]:
            self._found.leave_unchecked(
                ("memory",), "Memory: it is read only on a GPU that both stacks use, or on Linux."
            )
            return
        if measured.new["gpu"]:
            self._found.leave_unchecked(("memory",), "The host's memory: only the GPU's was read.")
        if costs.is_larger(measured) and costs.is_larger(measured := self._round("memory")):
            self._found.regressions.append(from_memory(measured, costs.memory_culprit(measured)))
        self._found.peak_bytes = measured.old["peak"], measured.new["peak"]
        self._found.passes["memory"] = f"Peak memory: {', then '.join(map(megabytes, self._found.peak_bytes))}."

    def _watch(self, side: _Side, name: str) -> Watched:
        progress(f"Checking values on the {name} stack")
        return side.session.run(self._arguments, self._seconds, seconds_after_fault=self._seconds)

    def _compare_values(self, failure: ScriptStopped | None) -> None:
        found, new = self._found, self._watch(self._new, "new")
        ended_badly = new.ending in ("failed", "died") or failure is not None
        old = self._watch(self._old, "old") if new.alarms or ended_badly else Watched()
        if "interrupted" in (old.ending, new.ending):
            raise KeyboardInterrupt
        if old.ending in ("failed", "died", "lost"):
            raise CasebookError(_no_baseline(old.account))
        known, fresh = {_identity(alarm) for alarm in old.alarms}, []
        for alarm in new.alarms:
            trace = first_trace(alarm, self._new.session.stack)
            trace = trace if trace.stands else confirmed(trace, self._new.session)
            if not trace.stands:
                found.leave_unchecked((from_alarm(alarm).kind,), entry_for(trace).reason, counts=True)
            elif _identity(alarm) in known:
                found.on_both.append(from_alarm(alarm))
                found.leave_unchecked(("wrong",), f"{alarm.name}, after its first fault, which both stacks have.")
            else:
                fresh.append(from_alarm(alarm))
        # On an emulator, a script may end badly for want of something in the emulator itself.
        if ended_badly and not self._new.facts.emulator and not any(it.kind == "crash" for it in fresh):
            fresh.append(from_ending(new, failure))
        found.regressions[:0] = fresh
        for gap in gaps_in(new, untested_cases(new.unjudged, all_cases(), self._new.facts), self._new.facts):
            counts = gap.counts and not (ended_badly and fresh)  # a crash is reason enough
            found.leave_unchecked(("wrong",), gap.reason, counts)
        if names := ", ".join(dict.fromkeys(name.split(".")[1] for name in new.tally.get("same_kernel", []))):
            found.leave_unchecked(("wrong",), f"A slip that a CPU kernel shares with its float64 form: {names}.")
        if new.tally["checked"]:
            found.passes["wrong"] = f"Values: {coverage(new.tally)}."
        if new.ending == "finished" and not ended_badly:
            found.passes["crash"] = "It did not crash."
        else:
            found.leave_unchecked(("crash",), new.account, counts=not fresh)


def _identity(alarm: Alarm) -> tuple[str, bool]:
    """Two stacks have the same fault if this is equal. A wrong value does not excuse a crash of the same operator."""
    return alarm.recipe["family"] if alarm.recipe else alarm.name, alarm.returns


def _no_baseline(account: str) -> str:
    return f"The script must run on the old stack, several times over, and it did not. {account}"
