"""Runs a user's script in the worker, under the watch or a meter. It imports torch only when it must."""

from __future__ import annotations

import codecs
import contextlib
import importlib.util
import os
import random
import sys
import threading
import time
from typing import Callable, Iterator

from casebook.worker.hunt.messages import Limits, Measure, Note, Program, Readings, ScriptEnd
from casebook.worker.hunt.running import locate, run_as_main, unpack
from casebook.worker.hunt.scratch import capture_output, shared_slots
from casebook.worker.probe import report

_BEAT_SECONDS = 0.25
Tell = Callable[[Note], None]


def watch_script(folder: str, program: Program, files: dict[str, bytes], limits: Limits, device: str) -> ScriptEnd:
    """`files` are the script and its modules, by their paths from its folder, where this machine does not have them."""
    if not importlib.util.find_spec("torch"):
        return {"skip": "the stack has no torch"}
    import torch

    if torch.__version__ < (1, 13):
        return {"skip": f"torch {torch.__version__} is too old to be watched, which takes 1.13 or newer"}
    program = _settle_in(folder, program, files)
    if program["launcher"] is not None:
        from casebook.worker.hunt.ranks import launch

        return launch(folder, program, limits)
    _choose(device)
    return watch_here(folder, program, limits, report)


def watch_here(folder: str, program: Program, limits: Limits | None, send: Tell) -> ScriptEnd:
    """Without `limits`, another process keeps the time."""
    from casebook.worker.hunt.places import Places
    from casebook.worker.hunt.watch import Watch

    script, tell = locate(program), one_at_a_time(send)
    watch = Watch(Places(script.path, script.folder), folder, shared_slots(folder), tell)
    sampler = watch.sampler

    def pulse() -> tuple[Note, float | None]:
        return {"tally": watch.tally()}, None if sampler.is_checking else sampler.first_fault_at

    with beating(folder, tell, pulse, limits), watch.beneath_script():
        ending, error = run_as_main(script)
    sampler.ledger.enter()
    tell({"tally": watch.tally(final=True), "unjudged": sampler.unjudged()})
    ending["raised_in"] = sampler.raised[1] if sampler.raised and sampler.raised[0] is error else None
    return ending


def measure_script(
    folder: str, program: Program, files: dict[str, bytes], measure: Measure, most_steps: int | None, device: str
) -> ScriptEnd:
    """Reports its `Readings` once, as the script ends or is stopped."""
    import torch

    from casebook.worker.hunt.meters import Gauge, Stopwatch
    from casebook.worker.hunt.places import Places

    def stop(readings: Readings) -> None:
        report(readings)
        os._exit(0)

    script = locate(_settle_in(folder, program, files))
    _choose(device)
    # A script that sets no seed should still meet the same shapes on both stacks.
    random.seed(0)
    torch.manual_seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)
    meter = (Stopwatch if measure == "time" else Gauge)(Places(script.path, script.folder), most_steps, stop)
    with meter.beneath_script():
        ending = run_as_main(script)[0]
    report(meter.readings())
    return ending


def _settle_in(folder: str, program: Program, files: dict[str, bytes]) -> Program:
    """Gives the script its working folder, and a file for its prints."""
    if not files and os.path.isdir(program["cwd"]):
        os.chdir(program["cwd"])
    capture_output(folder)
    return unpack(program, files, os.path.join(folder, "script"))


def _choose(device: str) -> None:
    if device not in ("cpu", "cuda:0"):
        sys.modules["torch"].cuda.set_device(device)


def one_at_a_time(send: Tell) -> Tell:
    lock = threading.Lock()

    def tell(note: Note) -> None:
        with lock:
            send(note)

    return tell


@contextlib.contextmanager
def beating(
    folder: str, tell: Tell, pulse: Callable[[], tuple[Note, float | None]], limits: Limits | None
) -> Iterator[None]:
    """Passes on the output and `pulse`'s note, and ends the process when its time is up.

    `pulse` also gives the time of the first fault, unless this is a bad moment to stop.
    """
    done, started = threading.Event(), time.monotonic()

    def beat() -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with open(os.path.join(folder, "output"), "rb") as output:
            while not done.wait(_BEAT_SECONDS):
                (note, first_fault_at), now = pulse(), time.monotonic()
                tell({**note, "output": decoder.decode(output.read(2**20)), "read": output.tell()})
                waited = limits and first_fault_at and now - first_fault_at > limits["seconds_after_fault"]
                if waited or (limits and now - started > limits["seconds"]):
                    tell({"stopped": "after a fault" if waited else "timed out"})
                    os._exit(0)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
