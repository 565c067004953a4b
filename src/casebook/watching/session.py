"""Runs the script in the stack, gathers what the watch tells, and works out how the script ended."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO, cast

from casebook.problems import CasebookError
from casebook.runs.records import StackFacts
from casebook.stack import Outcome, Stack, inspect_stack
from casebook.stack.link import Link
from casebook.terminal import progress
from casebook.watching.faults import Fault, FaultKind
from casebook.watching.script import files_to_send
from casebook.worker.hunt.messages import Measure, Note, Readings, Tally
from casebook.worker.hunt.session import close_session, last_words, measure_script, open_session, watch_script

# Once it has found one fault, a hunt gives the script this long to show another.
SECONDS_AFTER_FAULT = 20.0
# What the device or its libraries raise, as against a complaint about the caller's arguments or a want of memory.
DEVICE_WORDS = r"(HIP|CUDA|cuDNN|MIOpen|rocBLAS|hipBLASLt) [Ee]rror|hipError|miopenStatus|_STATUS_[A-Z]|rocblas_status"
DEVICE_ERROR = re.compile(
    rf"(?s)(?!.*(out of memory|ALLOC_FAILED|device-side assert|invalid device ordinal)).*({DEVICE_WORDS})"
)

_NO_GPUS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1")

Ending = Literal["finished", "failed", "died", "timed out", "stopped", "interrupted"]


def _no_calls() -> Tally:
    return Tally(calls=0, checked=0, distinct=0, distinct_checked=0, checking_seconds=0.0, unchecked=[], rough=[])


@dataclass
class Watched:
    ending: Ending = "finished"
    account: str = "The script ran to its end."
    faults: list[Fault] = field(default_factory=list)
    unconfirmed: list[Fault] = field(default_factory=list)  # what an emulator's own bug would explain as well
    tally: Tally = field(default_factory=_no_calls)
    last_call: Note | None = None  # the operator in which it failed, died or hung
    location: str | None = None  # the script's line that raised


class ScriptStopped(Exception):
    """Says how a script that was being measured failed, died or hung."""


@contextlib.contextmanager
def script_stack(python: str | None, device: str, *preload: str) -> Iterator[tuple[Stack, StackFacts]]:
    """On the device "cpu", the script sees no GPU."""
    link = Link(python, ["torch", *preload], _NO_GPUS if device == "cpu" else {})
    with contextlib.closing(link):
        found = inspect_stack(python, device, link)
        facts = StackFacts(**found.facts)
        yield Stack(python, found.devices[0], evidence=facts.evidence, link=link), facts


class Session:
    """The script's run, and the scratch folder on the stack's machine that lasts until the hunt is over."""

    def __init__(self, stack: Stack, script: Path, source: bytes, echo: TextIO) -> None:
        self._stack, self._script, self._echo = stack, script.absolute(), echo
        opened = stack.probe(open_session, script=str(self._script), digest=hashlib.sha256(source).hexdigest())
        if not opened.ok:
            raise CasebookError(f"The stack cannot make a scratch folder: {opened.reason}")
        self.folder, self._shared = opened.get("folder"), opened.get("shared")
        if not self._shared:
            progress(
                f"The stack has no such file, so it gets a copy of {', '.join(files_to_send(self._script))}. "
                "No data is sent: the script reads and writes on the stack's machine."
            )
        self._groups: dict[int, Note] = {}  # on the first call of each
        self._read, self._stopped, self._tail = 0, "", ""
        self.watched = Watched()

    def close(self) -> None:
        self._stack.probe(close_session, folder=self.folder)

    def measure(self, measure: Measure, arguments: list[str], seconds: float, most_steps: int | None) -> Readings:
        """Runs the script with no checking. Raises ScriptStopped if it ends badly."""
        told: list[Readings] = []
        given = {**self._given(arguments), "measure": measure, "most_steps": most_steps}
        outcome = self._stack.probe(measure_script, fresh=True, timeout=seconds, on_report=told.append, **given)
        if outcome.status in ("skipped", "lost"):
            raise CasebookError(f"Nothing can be measured: {outcome.reason}.")
        if error := outcome.get("error"):
            raise ScriptStopped(
                f"The script failed at {self._script.name}:{outcome.get('line')}: {error.splitlines()[0]}"
            )
        if status := outcome.get("exit_status"):
            raise ScriptStopped(f"The script ended with exit status {status}.")
        if not told:
            raise ScriptStopped(f"The script did not reach its end: {outcome.reason}.")
        return told[-1]

    def _given(self, arguments: list[str]) -> dict[str, Any]:
        files = {} if self._shared else files_to_send(self._script)
        return {
            "folder": self.folder,
            "script": str(self._script),
            "arguments": arguments,
            "files": files,
            "cwd": os.getcwd(),
        }

    def run(self, arguments: list[str], seconds: float, seconds_after_fault: float = SECONDS_AFTER_FAULT) -> Watched:
        given = self._given(arguments)
        limits = {"seconds": seconds, "seconds_after_fault": seconds_after_fault}
        try:
            outcome = self._stack.probe(
                watch_script, fresh=True, timeout=seconds + 15, on_report=self._hear, **given, **limits
            )
        except KeyboardInterrupt:
            progress("\nStopped. Keeping what was found; Ctrl-C again skips the rest.")
            self._stopped, outcome = "interrupted", Outcome("lost")
        if outcome.status == "skipped":
            raise CasebookError(f"Nothing can be watched: {outcome.reason}. Name another with --python.")
        last = self._stack.probe(last_words, folder=self.folder, start=self._read)
        self._print(last.get("output", ""))
        self._conclude(outcome, last.get("running", 0), last.get("checking", 0), seconds)
        return self.watched

    def _print(self, text: str) -> None:
        self._tail = (self._tail + text)[-20_000:]
        print(text, end="", file=self._echo, flush=True)

    def _hear(self, note: Note) -> None:
        watched = self.watched
        self._print(note.get("output", ""))
        self._read, self._stopped = note.get("read", self._read), note.get("stopped", self._stopped)
        watched.tally = note.get("tally", watched.tally)
        if "group" in note:
            self._groups[note["group"]] = note
        if verdict := note.get("fault"):
            recipe, kind = note["recipe"], cast(FaultKind, verdict["kind"])
            fault = Fault(recipe["name"], kind, verdict["summary"], note["place"], recipe, verdict=verdict)
            fault.replaced_by_script = note["replaced"]
            watched.faults.append(fault)
            progress(f"Found: {fault.headline}.")
        if "values" in note:
            watched.faults[-1].values, watched.faults[-1].saved = note["values"], note["saved"]

    def _conclude(self, outcome: Outcome, running: int, checking: int, seconds: float) -> None:
        call = self._groups.get(abs(running))
        where = f"{'in' if running > 0 else 'after'} {_spell(call)}" if call else "before any operator ran"
        if checking in self._groups:
            where = f"while {_spell(self._groups[checking])} was being checked"
        quiet_exit = re.fullmatch(r"the worker ended with status (\d+)", outcome.detail)
        status = int(quiet_exit[1]) if quiet_exit and running <= 0 else outcome.get("exit_status")

        self.watched.last_call = self._groups.get(outcome.get("raised_in")) if outcome.finished else call
        if outcome.get("line"):
            self.watched.location = f"{self._script.name}:{outcome.get('line')}"

        if self._stopped == "interrupted":
            self._end("interrupted", f"Ctrl-C stopped the script {where}.")
        elif self._stopped == "after a fault":
            self._end("stopped", f"The script was stopped {SECONDS_AFTER_FAULT:g} s after its first fault.")
        elif self._stopped or outcome.status == "timed out":
            advice = "Raise --timeout to watch it for longer."
            self._end("timed out", f"The script had not ended after {seconds:g} s, and was stopped {where}. {advice}")
        elif outcome.get("error"):
            line = f" at {self._script.name}:{outcome.get('line')}" if outcome.get("line") else ""
            error = outcome.get("error").splitlines()[0]
            raised = None if error.startswith("Unsupported: ") else self._groups.get(outcome.get("raised_in"))
            if raised and DEVICE_ERROR.match(outcome.get("error")):
                self._blame(raised, "error", error, outcome.get("error"))
            itself = "" if self.watched.faults or self.watched.tally.get("lacks") else " by itself"
            self._end("failed", f"The script failed{itself}{line}: {error}")
        elif status:
            self._end("failed", f"The script ended with exit status {status}.")
        elif status is None and outcome.status in ("crashed", "out of memory"):
            self._end("died", f"The process died {where}: {outcome.detail}.")
            # A GPU works behind the script, so its fault may strike after the call has returned.
            late = call and "recipe" in call and call["recipe"]["device"] != "cpu"
            if call and outcome.status == "crashed" and not checking and (running > 0 or late):
                self._blame(call, "crash", outcome.detail, self._tail.partition("Fatal Python error")[0][-2000:])
        elif status is None:
            self._end("died", f"The script could not be watched to its end: {outcome.reason}.")

    def _end(self, ending: Ending, account: str) -> None:
        self.watched.ending, self.watched.account = ending, account

    def _blame(self, call: Note, kind: FaultKind, summary: str, said: str) -> None:
        self.watched.faults.append(Fault(call["name"], kind, summary, call["place"], call.get("recipe"), said=said))


def _spell(call: Note) -> str:
    line = call["place"]["line"]
    return call["name"] + (f" ({line['location']})" if line else "")
