"""A hunt from start to end."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TextIO

from casebook.cases import Case, all_cases
from casebook.hunt.duplicates import folded
from casebook.hunt.handover import hand_over, withdraw
from casebook.hunt.result import Hunt
from casebook.hunt.stages import first_trace, stages
from casebook.hunt.trace import Trace
from casebook.hunt.watch.command import Command
from casebook.hunt.watch.gaps import untested_cases
from casebook.hunt.watch.script import libraries_for, read_script
from casebook.hunt.watch.session import Session, script_stack
from casebook.privacy import scrub_strings
from casebook.problems import CasebookError, require_writable
from casebook.runs.store import write_whole
from casebook.stack.named import NamedStack
from casebook.terminal import progress

_SCRIPT_SECONDS = 300


def hunt(command: Command, chosen: NamedStack, out: Path | None, seconds: float | None, echo: TextIO) -> Hunt:
    """What the script prints goes to `echo`."""
    script, launch, cases = command.script, command.launch, all_cases()
    source = b"" if launch.module and not script.is_file() else read_script(script)
    out = out or Path("hunts", f"{launch.module or script.stem}-{datetime.now():%Y%m%d-%H%M%S}")
    # Where torchrun has started the hunt itself, each rank has a hunt of its own.
    own_rank = int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ and launch.launcher is None else None
    out = out if own_rank is None else out / f"rank{own_rank}"
    require_writable(out)
    if chosen.emulate and launch.launcher is not None:
        raise CasebookError("The emulator is one card with no RCCL, so torchrun cannot use it. Hunt one process.")
    libraries = libraries_for(script, Path() if launch.module else None) if chosen.emulate else []
    python, device = chosen.prepared_python(libraries), chosen.device
    with script_stack(python, device) as (stack, facts):
        seconds = seconds or _SCRIPT_SECONDS * stack.patience
        progress(f"Watching {command.name} on {facts.label}, for up to {seconds:g} s.")
        with contextlib.closing(Session(stack, facts, script, source, echo, launch)) as session:
            watched = session.run(command.arguments, seconds)
            traces = [first_trace(alarm, stack) for alarm in watched.alarms]
            untested = untested_cases(watched.unjudged, cases, facts)
            found = Hunt(
                facts, watched, traces, untested, watched.ending == "interrupted", chosen.flags, python, own_rank
            )
            try:
                for step in _follow_up(found, session, cases, out):
                    _save(found := step, out)
            except KeyboardInterrupt:
                progress("\nStopped. Keeping what was found.")
                _save(found := replace(found, interrupted=True), out)
    return found


def _follow_up(hunt: Hunt, session: Session, cases: list[Case], out: Path) -> Iterator[Hunt]:
    """The hunt after each step. A fault's files are written as soon as it stands, and again whenever more is known."""

    def written(trace: Trace, earlier: Trace) -> Trace:
        trace = replace(trace, files=earlier.files)
        if not (trace.stands and trace.script):
            return trace
        return replace(trace, files=hand_over(trace, trace.script, hunt.stack, out, {case.name for case in cases}))

    traces, index = [written(trace, trace) for trace in hunt.traces], 0
    yield replace(hunt, traces=traces[:])
    while index < len(traces):
        for trace in itertools.chain([traces[index]], stages(traces[index], session, cases)):
            merged = ((place, it) for place in range(index) if (it := folded(traces[place], trace)))
            if found := next(merged, None):
                withdraw(traces.pop(index))
                traces[found[0]] = written(found[1], found[1])
            else:
                traces[index] = written(trace, traces[index])
            yield replace(hunt, traces=traces[:])
            if found:
                break
        else:
            index += 1


def _save(hunt: Hunt, out: Path) -> None:
    if hunt.faults:
        write_whole(out / "hunt.json", json.dumps(scrub_strings(hunt.as_json()), indent=2))
