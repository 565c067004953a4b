"""A hunt from start to end."""

import contextlib
import json
import os
import tempfile
from datetime import datetime
from pathlib import Path
from typing import TextIO

from casebook.cases import Case, all_cases
from casebook.faults.safeguards import NO_REPLAY
from casebook.hunt.compiled import follow_up_graph
from casebook.hunt.experiments import run_experiments
from casebook.hunt.folding import fold_into_earlier
from casebook.hunt.handover import case_name, hand_over
from casebook.hunt.known import known_case, untested_cases
from casebook.hunt.replaying import Replayer
from casebook.hunt.reproducing import plain_reproducer, write_reproducer
from casebook.hunt.shrinking import shrink
from casebook.hunt.summary import Hunt
from casebook.privacy import scrub_strings
from casebook.problems import CasebookError
from casebook.runner.stacks_file import NamedStack
from casebook.runs.records import StackFacts
from casebook.stack import Stack
from casebook.terminal import progress
from casebook.watching.faults import Fault
from casebook.watching.launch import Command
from casebook.watching.script import libraries_for, read_script
from casebook.watching.session import Session, script_stack
from casebook.worker.replay.probes import cut_saved_inputs

_SCRIPT_SECONDS = 300
_REPLACED = (
    "The script, or a package that it imports, put its own function in the place of torch's. "
    "The operators beneath it showed no fault, so look at that function. There is no reproducer."
)


def hunt(command: Command, chosen: NamedStack, out: Path | None, seconds: float | None, echo: TextIO) -> Hunt:
    """What the script prints goes to `echo`."""
    script, launch, cases = command.script, command.launch, all_cases()
    source = b"" if launch.module and not script.is_file() else read_script(script)
    out = out or Path("hunts", f"{launch.module or script.stem}-{datetime.now():%Y%m%d-%H%M%S}")
    # Where torchrun has started the hunt itself, each rank has a hunt of its own.
    own_rank = int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ and launch.launcher is None else None
    out = out if own_rank is None else out / f"rank{own_rank}"
    _require_writable(out)
    if chosen.emulate and launch.launcher is not None:
        raise CasebookError("The emulator is one card with no RCCL, so torchrun cannot use it. Hunt one process.")
    libraries = libraries_for(script, Path() if launch.module else None) if chosen.emulate else []
    python, device = chosen.prepared_python(libraries), chosen.device
    with script_stack(python, device) as (stack, facts):
        seconds = seconds or _SCRIPT_SECONDS * stack.patience
        progress(f"Watching {command.name} on {facts.label}, for up to {seconds:g} s.")
        with contextlib.closing(Session(stack, script, source, echo, launch)) as session:
            watched = session.run(command.arguments, seconds)
            try:
                for fault in watched.faults:
                    _follow_up(fault, watched.faults, stack, session.folder, facts, cases, out)
            except KeyboardInterrupt:
                progress("\nStopped. Keeping what was found.")
                for fault in watched.faults:
                    _keep_unfinished(fault, facts, cases, out)
    watched.unconfirmed = [fault for fault in watched.faults if fault.doubt]
    watched.faults = [fault for fault in watched.faults if not (fault.doubt or fault.explained)]
    result = Hunt(facts, watched, chosen.flags, python, own_rank, untested_cases(watched.unjudged, cases, facts))
    if watched.faults:
        out.mkdir(parents=True, exist_ok=True)
        (out / "hunt.json").write_text(json.dumps(scrub_strings(result.as_json()), indent=2) + "\n")
    return result


def _require_writable(out: Path) -> None:
    """Now, and not after minutes of work. The folder itself is made only if there is something to put in it."""
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise CasebookError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None


def _follow_up(
    fault: Fault, faults: list[Fault], stack: Stack, scratch: str, facts: StackFacts, cases: list[Case], out: Path
) -> None:
    if fault.graph:
        if found := follow_up_graph(fault, stack):
            hand_over(fault, *found, facts, _folder_for(fault, cases, out))
        return
    if fault.collective:
        fault.remarks.append("A collective needs all its ranks, so there is no reproducer.")
        return
    if fold_into_earlier(fault, faults):
        return
    if fault.replaced_by_script:
        fault.remarks.append(_REPLACED)
        fault.doubt = NO_REPLAY if facts.emulator else ""
        return
    if fault.recipe:
        progress(f"Replaying {fault.name} alone.")
        replayer = Replayer(stack, fault, scratch)
        replayer.confirm()
        if fault.replayed:
            shrink(replayer)
            run_experiments(replayer, facts.vendor)
        if fold_into_earlier(fault, faults):  # now that its edges are known
            return
        fault.doubt = replayer.doubt
        if fault.doubt:
            return
        tensors = None
        if fault.values == "saved" and fault.replayed:
            tensors = stack.probe(cut_saved_inputs, recipe=fault.recipe, sizes=fault.sizes, saved=fault.saved).value
        if fault.values == "saved" and not tensors:
            fault.values = "random"
        reproducer = write_reproducer(replayer, tensors)
        hand_over(fault, reproducer, tensors, facts, _folder_for(fault, cases, out))
    else:
        fault.remarks.append("This call cannot be replayed alone, so there is no reproducer.")
        fault.doubt = NO_REPLAY if facts.emulator else ""
    fault.known_case = known_case(fault, cases, facts)


def _keep_unfinished(fault: Fault, facts: StackFacts, cases: list[Case], out: Path) -> None:
    if fault.explained:
        return
    if facts.emulator and not fault.files:
        fault.doubt = fault.doubt or "Ctrl-C came before it was confirmed"
    elif fault.recipe and not fault.files and not (fault.replaced_by_script or fault.graph):
        fault.remarks.append("Ctrl-C cut the search short.")
        fault.sizes, fault.values = fault.sizes or fault.recipe["sizes"], fault.values.replace("saved", "random")
        hand_over(fault, plain_reproducer(fault), None, facts, _folder_for(fault, cases, out))


def _folder_for(fault: Fault, cases: list[Case], out: Path) -> Path:
    taken = {case.name for case in cases} | {path.name for path in out.glob("*")}
    return out / case_name(fault, taken)
