"""Gathers what the watch in one process tells, and works out how that process ended."""

from dataclasses import dataclass, field, replace
from typing import Literal, TextIO, cast

from casebook.hunt.watch.alarm import Alarm, FaultKind
from casebook.stack import Outcome
from casebook.terminal import progress
from casebook.worker.errors import spell_death
from casebook.worker.oracle.judgement import UnjudgedCause
from casebook.worker.replay.recipe import Recipe
from casebook.worker.watch.messages import Note, Place, Tally, TimeLimits
from casebook.worker.watch.scratch import FinalState

Ending = Literal["finished", "failed", "died", "timed out", "stopped", "interrupted", "lost"]


def _no_calls() -> Tally:
    counts = Tally(calls=0, checked=0, distinct=0, distinct_checked=0, distinct_checkable=0)
    return counts | Tally(checking_seconds=0.0, unchecked=[], rough=[])


@dataclass(frozen=True)
class UnjudgedCall:
    recipe: Recipe
    place: Place
    cause: UnjudgedCause


@dataclass
class Watched:
    ending: Ending = "finished"
    account: str = "The script ran to its end."
    alarms: list[Alarm] = field(default_factory=list)
    tally: Tally = field(default_factory=_no_calls)
    last_call: Note | None = None  # the operator in which it failed, died or hung
    location: str | None = None  # the script's line that raised
    error: str = ""  # what it raised
    out_of_memory: bool = False  # it ended for lack of memory
    unjudged: list[UnjudgedCall] = field(default_factory=list)  # each distinct call of an operator with no verdict
    ranks: dict[int, "Watched"] = field(default_factory=dict)  # under torchrun; the rest then sums them up


class Listener:
    """What the process prints goes to `echo`."""

    def __init__(self, echo: TextIO, rank: int | None = None) -> None:
        self._echo, self._rank = echo, rank
        self._groups: dict[int, Note] = {}  # on the first call of each
        self._tail = ""
        self.watched = Watched()
        self.read = 0  # bytes of its output
        self.stopped = ""  # why the hunt stopped it, if it did
        self.outcome: Outcome | None = None  # how a rank ended, if that was told

    def hear(self, note: Note) -> None:
        watched = self.watched
        self._print(note.get("output", ""))
        self.read, self.stopped = note.get("read", self.read), note.get("stopped", self.stopped)
        watched.tally = note.get("tally", watched.tally)
        if "group" in note:
            self._groups[note["group"]] = note
        if verdict := note.get("fault"):
            self._raise(
                Alarm(
                    note["name"],
                    cast(FaultKind, verdict["kind"]),
                    verdict["summary"],
                    note["place"],
                    note.get("recipe"),
                    verdict,
                    replaced_by_script=note.get("replaced", False),
                    graph=note.get("graph"),
                    collective=note.get("collective"),
                )
            )
        if error := note.get("raised"):
            recipe = self._groups.get(note.get("raised_in", 0), {}).get("recipe")
            self._raise(Alarm(note["name"], "error", error.splitlines()[0], note["place"], recipe, said=error))
        for number, cause in note.get("unjudged", ()):
            if "recipe" in (first := self._groups.get(number, {})):
                watched.unjudged.append(UnjudgedCall(first["recipe"], first["place"], cause))
        if "values" in note:
            latest = max(index for index, alarm in enumerate(watched.alarms) if alarm.name == note["name"])
            watched.alarms[latest] = replace(watched.alarms[latest], values=note["values"], saved=note["saved"])
        if "end" in note:
            self.outcome = Outcome("ok", note["end"])
        if "death" in note and not self.outcome:
            self.outcome = Outcome("crashed", detail=spell_death(note["death"]), exit_status=note["death"])

    def _raise(self, alarm: Alarm) -> None:
        self.watched.alarms.append(alarm)
        progress(f"Found{'' if self._rank is None else f' on rank {self._rank}'}: {alarm.headline}.")

    def _print(self, text: str) -> None:
        self._tail = (self._tail + text)[-20_000:]
        print(text, end="", file=self._echo, flush=True)

    def conclude(self, outcome: Outcome, last: FinalState, limits: TimeLimits) -> Watched:
        self._print(last["output"])
        running, checking = last["running"], last["checking"]
        call = self._groups.get(abs(running))
        where = f"{'in' if running > 0 else 'after'} {_spell(call)}" if call else "before any operator ran"
        if checking in self._groups:
            where = f"while {_spell(self._groups[checking])} was being checked"
        left_quietly = outcome.exit_status in range(256) and running <= 0  # as by os._exit
        status = outcome.exit_status if left_quietly else outcome.get("exit_status")

        self.watched.last_call = self._groups.get(outcome.get("raised_in")) if outcome.finished else call
        self.watched.location = outcome.get("location")
        self.watched.error = outcome.get("error", "")
        self.watched.out_of_memory = outcome.status == "out of memory" or outcome.get("error_kind") == "memory"

        if self.stopped == "interrupted":
            self._end("interrupted", f"Ctrl-C stopped the script {where}.")
        elif self.stopped == "after a fault":
            self._end("stopped", f"The script was stopped {limits['seconds_after_fault']:g} s after its first fault.")
        elif self.stopped == "by torchrun":
            self._end("stopped", f"torchrun stopped the script {where}.")
        elif self.stopped or outcome.status == "timed out":
            account = f"The script had not ended after {limits['seconds']:g} s, and was stopped {where}."
            self._end("timed out", f"{account} Raise --timeout to watch it for longer.")
        elif self.watched.error:
            line = f" at {self.watched.location}" if self.watched.location else ""
            self._end("failed", f"The script failed{line}: {self.watched.error.splitlines()[0]}")
        elif status:
            self._end("failed", f"The script ended with exit status {status}.")
        elif status is None and outcome.status in ("crashed", "out of memory"):
            self._end("died", f"The process died {where}: {outcome.detail}.")
            # A GPU works behind the script, so its fault may strike after the call has returned.
            late = call and "recipe" in call and call["recipe"]["device"] != "cpu"
            if call and outcome.status == "crashed" and not checking and (running > 0 or late):
                said = self._tail.partition("Fatal Python error")[0][-2000:]
                crash = Alarm(call["name"], "crash", outcome.detail, call["place"], call.get("recipe"), said=said)
                self.watched.alarms.append(crash)
        elif status is None:
            self._end("lost", f"The script could not be watched to its end: {outcome.reason}.")
        return self.watched

    def _end(self, ending: Ending, account: str) -> None:
        self.watched.ending, self.watched.account = ending, account


def _spell(call: Note) -> str:
    line = call["place"]["line"]
    return call["name"] + (f" ({line['location']})" if line else "")
