"""Runs one script on two stacks, and finds what has become wrong, crashes, is slower or needs more memory."""

import contextlib
import io
from dataclasses import dataclass, replace
from pathlib import Path

from casebook.cases import all_cases
from casebook.faults.ledger import Entry
from casebook.gate import costs, regressions
from casebook.gate.acceptances import Acceptance
from casebook.gate.changes import hardware_gap
from casebook.gate.costs import Round
from casebook.gate.regressions import Regression, RegressionKind, megabytes
from casebook.gate.upgrade_result import Measured, Timing, UpgradeResult
from casebook.hunt.result import entry_for
from casebook.hunt.stages import confirmed, first_trace
from casebook.hunt.watch.alarm import Alarm
from casebook.hunt.watch.gaps import coverage, gaps_in, same_kernel_names, untested_cases
from casebook.hunt.watch.listener import Watched
from casebook.hunt.watch.script import read_script
from casebook.hunt.watch.session import ScriptStopped, Session, script_stack
from casebook.problems import CasebookError
from casebook.stack.link import StackCrashed
from casebook.terminal import progress
from casebook.worker.watch.messages import Measure, Readings


def check_upgrade(
    script: Path,
    arguments: list[str],
    old: str,
    new: str,
    device: str,
    seconds: float,
    allow_differences: bool,
    acceptances: list[Acceptance],
) -> UpgradeResult:
    """Run a script on two stacks, and compare them. `old` and `new` are the commands that start each Python."""
    source = read_script(script)
    with contextlib.ExitStack() as opened:

        def start(python: str) -> Session:
            # Every optimiser imports torch._dynamo, which would cost each of the many runs seconds.
            stack, facts = opened.enter_context(script_stack(python, device, "torch._dynamo"))
            return opened.enter_context(contextlib.closing(Session(stack, facts, script, source, io.StringIO())))

        before = start(old)
        try:
            after = start(new)
        except StackCrashed as error:
            return UpgradeResult(before.facts, None, [Measured([Regression("crash", str(error))])], acceptances)
        progress(f"Old: {before.facts.label}\nNew: {after.facts.label}")
        if (gap := hardware_gap(before.facts, after.facts)) and not allow_differences:
            raise CasebookError(f"{gap}, so this is no upgrade; --allow-differences compares them anyway.")
        return UpgradeResult(
            before.facts, after.facts, _Pair(before, after, arguments, seconds).measure(allow_differences), acceptances
        )


@dataclass
class _Pair:
    """The script on both stacks."""

    old: Session
    new: Session
    arguments: list[str]
    seconds: float
    steps: int | None = None  # where every run stops, once the first has been stopped

    def measure(self, allow_differences: bool) -> list[Measured]:
        parts, stopped = [], None
        if self.old.facts.emulator or self.new.facts.emulator:
            parts.append(Measured(entries=_costs_unchecked("an emulator's are no card's", counts=False)))
        else:
            try:
                parts.append(self._time(allow_differences))  # first, while a library's caches on disk may be cold
                parts.append(self._memory())
            except ScriptStopped as error:
                stopped = error
                parts.append(Measured(entries=_costs_unchecked("the script did not run to its end on the new stack")))
        return [self._values(stopped), *parts]

    def _round(self, measure: Measure, new_first: bool = False) -> Round:
        def on(side: Session) -> Readings:
            return side.measure(measure, self.arguments, self.seconds, self.steps)

        new = on(self.new) if new_first else None
        try:
            old = on(self.old)
        except ScriptStopped as stopped:
            raise CasebookError(_no_baseline(str(stopped))) from None
        if old["stopped"]:
            self.steps = old["steps"]
        elif self.steps is None:
            self.steps = 2**62  # the new stack must get as far, however slow it is
        return Round(old, new or on(self.new))

    def _time(self, allow_differences: bool) -> Measured:
        rounds: list[Round] = []
        while costs.needs_another(rounds):
            progress(f"Timing, round {len(rounds) + 1}")
            rounds.append(self._round("time", new_first=len(rounds) % 2 == 1))
        first, slower = rounds[0], []
        old, new = costs.whole_seconds([it.old for it in rounds]), costs.whole_seconds([it.new for it in rounds])
        entries = [
            _passed("slower", f"Time in warm calls: {old:.3g} s, then {new:.3g} s; the best of {len(rounds)} rounds.")
        ]
        for reason in dict.fromkeys([*first.old["unmeasured"], *first.new["unmeasured"]]):
            entries.append(Entry("slower", "work outside operators", reason=reason, counts=False))
        if first.old["gpu"] and not first.new["gpu"] and not allow_differences:
            entries.append(Entry("slower", "the GPU", reason="The script uses the GPU on the old stack alone."))
        if first.old["stopped"]:
            entries += _costs_unchecked("the script was stopped once it only repeated itself", counts=False)
        for slowdown in costs.slowdowns(rounds):
            found = regressions.from_slowdown(slowdown, len(rounds))
            if slowdown.verdict == "slower":
                slower.append(found)
            else:
                entries.append(
                    Entry(
                        "slower", found.where, reason=f"The timings are too noisy to clear {found.op}: {found.summary}"
                    )
                )
        timing = Timing(len(rounds), (old, new), costs.first_calls([first]))
        return Measured(slower + regressions.from_first_calls(costs.first_calls(rounds)), entries, timing=timing)

    def _memory(self) -> Measured:
        progress("Measuring memory")
        measured, larger = self._round("memory"), []
        if not ("peak" in measured.old and "peak" in measured.new) or measured.old["gpu"] != measured.new["gpu"]:
            reason = "Memory: it is read only on a GPU that both stacks use, or on Linux."
            return Measured(entries=[Entry("memory", "the peak", reason=reason, counts=False)])
        if costs.is_larger(measured) and costs.is_larger(measured := self._round("memory")):
            larger.append(regressions.from_memory(measured, costs.memory_culprit(measured)))
        peaks = measured.old["peak"], measured.new["peak"]
        entries = [_passed("memory", f"Peak memory: {', then '.join(map(megabytes, peaks))}.")]
        if measured.new["gpu"]:
            entries.append(
                Entry("memory", "the host's", reason="The host's memory: only the GPU's was read.", counts=False)
            )
        return Measured(larger, entries, peak_bytes=peaks)

    def _watch(self, side: Session) -> Watched:
        progress(f"Checking values on the {'new' if side is self.new else 'old'} stack")
        watched = side.run(self.arguments, self.seconds, seconds_after_fault=self.seconds)
        if watched.ending == "interrupted":
            raise KeyboardInterrupt
        return watched

    def _values(self, stopped: ScriptStopped | None) -> Measured:
        """Check the script's values. `stopped` is how it failed on the new stack while it was measured, if it did."""
        new, facts = self._watch(self.new), self.new.facts
        ended_badly = new.ending in ("failed", "died") or stopped is not None
        old = self._watch(self.old) if new.alarms or ended_badly else Watched()
        if old.ending in ("failed", "died", "lost"):
            raise CasebookError(_no_baseline(old.account))
        gaps = gaps_in(new, untested_cases(new.unjudged, all_cases(), facts), facts)
        entries = [replace(gap, subject="wrong", name=f"{gap.subject}: {gap.name}") for gap in gaps]
        known, fresh, on_both = {_identity(alarm) for alarm in old.alarms}, list[Regression](), list[Regression]()
        for alarm in new.alarms:
            found, trace = regressions.from_alarm(alarm), first_trace(alarm, self.new.stack)
            if trace.stands or (trace := confirmed(trace, self.new)).stands:
                (on_both if _identity(alarm) in known else fresh).append(found)
            else:
                entries.append(replace(entry_for(trace), subject=found.kind, name=found.where))
        # On an emulator, a script may end badly for want of something in the emulator itself.
        if ended_badly and not facts.emulator and not any(it.kind == "crash" for it in fresh):
            fresh.append(regressions.from_ending(new, stopped))
        if names := same_kernel_names(new.tally):
            reason = f"A slip that a CPU kernel shares with its float64 form: {names}."
            entries.append(Entry("wrong", "the references", reason=reason, counts=False))
        for it in on_both:
            reason = f"{it.op}, after its first fault, which both stacks have."
            entries.append(Entry("wrong", f"{it.where}, later on", reason=reason, counts=False))
        entries += [_passed("wrong", f"Values: {coverage(new.tally)}.")] * bool(new.tally["checked"])
        is_sound = new.ending == "finished" and not stopped
        entries.append(
            _passed("crash", "It did not crash.")
            if is_sound
            else Entry("crash", "the script", reason=str(stopped or new.account))
        )
        return Measured(fresh, entries, on_both)


def _passed(kind: RegressionKind, measurement: str) -> Entry:
    return Entry(kind, "the script", "passed", measurement)


def _costs_unchecked(why: str, counts: bool = True) -> list[Entry]:
    return [
        Entry(kind, "the whole script", reason=f"Time and memory: {why}.", counts=counts)
        for kind in ("slower", "memory")
    ]


def _identity(alarm: Alarm) -> tuple[str, bool]:
    """What two stacks share if they have the same fault. A wrong value does not excuse a crash of that operator."""
    return alarm.recipe["family"] if alarm.recipe else alarm.name, alarm.returns


def _no_baseline(account: str) -> str:
    return f"The script must run on the old stack, several times over, and it did not. {account}"
