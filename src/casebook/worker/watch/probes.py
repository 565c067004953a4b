"""Runs a user's script in the worker, under the watch or a meter. It imports torch only when it must."""

from __future__ import annotations

import importlib.util
import os
import random
import sys

from casebook.worker.probe import report
from casebook.worker.watch.messages import Invocation, Measure, Readings, ScriptEnd, TimeLimits
from casebook.worker.watch.scratch import capture_output
from casebook.worker.watch.script import locate, run_as_main, unpack, watch_here


def watch_script(
    folder: str, program: Invocation, files: dict[str, bytes], limits: TimeLimits, device: str
) -> ScriptEnd:
    """Run a script under the watch. `files` are the script and its modules, if this machine lacks them."""
    if not importlib.util.find_spec("torch"):
        return {"skip": "the stack has no torch"}
    import torch

    if torch.__version__ < (1, 13):
        return {"skip": f"torch {torch.__version__} is too old to be watched, which takes 1.13 or newer"}
    program = _settle_in(folder, program, files)
    if program["launcher"] is not None:
        from casebook.worker.watch.ranks import launch

        return launch(folder, program, limits)
    _choose(device)
    return watch_here(folder, program, limits, report)


def measure_script(
    folder: str, program: Invocation, files: dict[str, bytes], measure: Measure, most_steps: int | None, device: str
) -> ScriptEnd:
    """Run a script under a meter, and report its `Readings` as it ends or is stopped."""
    import torch

    from casebook.worker.watch.meters import Gauge, Stopwatch
    from casebook.worker.watch.places import Places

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


def _settle_in(folder: str, program: Invocation, files: dict[str, bytes]) -> Invocation:
    """Gives the script its working folder, and a file for its prints."""
    if not files and os.path.isdir(program["cwd"]):
        os.chdir(program["cwd"])
    capture_output(folder)
    return unpack(program, files, os.path.join(folder, "script"))


def _choose(device: str) -> None:
    if device not in ("cpu", "cuda:0"):
        sys.modules["torch"].cuda.set_device(device)
