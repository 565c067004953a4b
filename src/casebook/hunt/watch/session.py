"""Runs the script in the stack, under the watch or a meter."""

import contextlib
import hashlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from casebook.hunt.watch.command import Launch
from casebook.hunt.watch.listener import Listener, Watched
from casebook.hunt.watch.ranks import sum_up
from casebook.hunt.watch.script import files_to_send
from casebook.problems import CasebookError
from casebook.runs.records import StackFacts
from casebook.stack import Outcome, Stack, inspect_stack
from casebook.stack.link import Link
from casebook.terminal import progress
from casebook.worker.watch.messages import Invocation, Measure, Note, Readings, TimeLimits
from casebook.worker.watch.probes import measure_script, watch_script
from casebook.worker.watch.scratch import FinalState, close_session, open_session, read_final_state

# Once it has found one fault, a hunt gives the script this long to show another.
SECONDS_AFTER_FAULT = 20.0

_NO_GPUS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1")
_AS_A_SCRIPT = Launch()


class ScriptStopped(Exception):
    """Says how a script that was being measured failed, died or hung."""


@contextlib.contextmanager
def script_stack(python: str | None, device: str, *preload: str) -> Iterator[tuple[Stack, StackFacts]]:
    """Start the stack for a script. On the device "cpu", the script sees no GPU."""
    link = Link(python, ["torch", *preload], _NO_GPUS if device == "cpu" else {})
    with contextlib.closing(link):
        found = inspect_stack(python, device, link)
        facts = StackFacts(**found.facts)
        yield Stack(python, found.devices[0], evidence=facts.evidence, link=link), facts


class Session:
    """The script's run, and the scratch folder on the stack's machine that lasts until the hunt is over."""

    def __init__(
        self, stack: Stack, facts: StackFacts, script: Path, source: bytes, echo: TextIO, launch: Launch = _AS_A_SCRIPT
    ) -> None:
        self.stack, self.facts = stack, facts
        self._script, self._echo, self._launch = script.absolute(), echo, launch
        opened = stack.probe(open_session, script=str(self._script), digest=hashlib.sha256(source).hexdigest())
        if not opened.ok:
            raise CasebookError(f"The stack cannot make a scratch folder: {opened.reason}")
        self.folder = opened.get("folder")
        # A module that is not in the working folder is for the stack to find.
        is_there = opened.get("shared") or not script.is_file()
        self._files = {} if is_there else files_to_send(self._script, Path.cwd() if launch.module else None)
        if self._files:
            progress(
                f"The stack has no such file, so it gets a copy of {', '.join(self._files)}. "
                "No data is sent: the script reads and writes on the stack's machine."
            )

    def close(self) -> None:
        self.stack.probe(close_session, folder=self.folder)

    def measure(self, measure: Measure, arguments: list[str], seconds: float, most_steps: int | None) -> Readings:
        """Runs the script with no checking. Raises ScriptStopped if it ends badly."""
        told: list[Readings] = []
        given = {**self._given(arguments), "measure": measure, "most_steps": most_steps}
        outcome = self.stack.probe(measure_script, fresh=True, timeout=seconds, on_report=told.append, **given)
        if outcome.status in ("skipped", "lost", "unsupported", "error") and not outcome.stack_raised:
            raise CasebookError(f"Nothing can be measured: {outcome.reason}.")
        if error := outcome.get("error"):
            line = f" at {outcome.get('location')}" if outcome.get("location") else ""
            raise ScriptStopped(f"The script failed{line}: {error.splitlines()[0]}")
        if status := outcome.get("exit_status"):
            raise ScriptStopped(f"The script ended with exit status {status}.")
        if not told:
            raise ScriptStopped(f"The script did not reach its end: {outcome.reason}.")
        return told[-1]

    def _given(self, arguments: list[str]) -> dict[str, Any]:
        program = Invocation(
            script=str(self._script),
            module=self._launch.module,
            folder=os.getcwd(),
            cwd=os.getcwd(),
            arguments=arguments,
            launcher=self._launch.launcher,
        )
        return {"folder": self.folder, "program": program, "files": self._files}

    def run(self, arguments: list[str], seconds: float, seconds_after_fault: float = SECONDS_AFTER_FAULT) -> Watched:
        limits = TimeLimits(seconds=seconds, seconds_after_fault=seconds_after_fault)
        worker = Listener(self._echo)
        listeners: dict[int | None, Listener] = {None: worker}

        def hear(note: Note) -> None:
            rank = note.get("rank")
            listeners.setdefault(rank, Listener(self._echo, rank)).hear(note)

        try:
            given = {**self._given(arguments), "limits": limits}
            outcome = self.stack.probe(watch_script, fresh=True, timeout=seconds + 15, on_report=hear, **given)
        except KeyboardInterrupt:
            progress("\nStopped. Keeping what was found; Ctrl-C again skips the rest.")
            worker.stopped, outcome = "interrupted", Outcome("lost")
        if outcome.status == "skipped":
            raise CasebookError(f"Nothing can be watched: {outcome.reason}. Name another with --python.")
        ranks = {}
        for rank, listener in listeners.items():
            if rank is not None:
                if not listener.outcome or listener.outcome.exit_status == -signal.SIGTERM:
                    listener.stopped = worker.stopped or ("by torchrun" if outcome.get("exit_status") else "")
                ranks[rank] = listener.conclude(listener.outcome or outcome, self._final_state(listener, rank), limits)
        watched = worker.conclude(outcome, self._final_state(worker, None), limits)
        return watched if self._launch.launcher is None else sum_up(watched, ranks)

    def _final_state(self, listener: Listener, rank: int | None) -> FinalState:
        last = self.stack.probe(read_final_state, folder=self.folder, start=listener.read, rank=rank)
        return last.value if last.ok else FinalState(output="", running=0, checking=0)
