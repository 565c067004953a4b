"""Runs a user's script in the worker as `python SCRIPT` would, under the watch. It imports torch only when it must.

A session has a scratch folder, where what the script prints and which operator it is in outlive the process.
"""

from __future__ import annotations

import atexit
import codecs
import contextlib
import gc
import hashlib
import importlib.util
import linecache
import mmap
import os
import random
import shutil
import struct
import sys
import tempfile
import threading
import time
import traceback
import types
from typing import Any, Callable, TypedDict

from casebook.worker.hunt.messages import Measure, Note, Readings
from casebook.worker.probe import report
from casebook.worker.text import decode_python

_BEAT_SECONDS = 0.25
_SLOTS = struct.Struct("2q")  # the group of calls that is running, and the one that is being checked


class Opened(TypedDict):
    folder: str
    shared: bool


class LastWords(TypedDict):
    output: str
    running: int
    checking: int


class ScriptEnd(TypedDict, total=False):
    skip: str  # why it could not be watched
    exit_status: int
    error: str  # what it raised
    line: int | None  # where in the script
    raised_in: int | None  # the group of the call that raised it


def open_session(script: str, digest: str) -> Opened:
    """Make the scratch folder, and say whether this machine has the very same script at that path."""
    shared = False
    with contextlib.suppress(OSError), open(script, "rb") as file:
        shared = hashlib.sha256(file.read()).hexdigest() == digest
    folder = tempfile.mkdtemp(prefix="casebook-hunt-")
    for name, content in (("running", bytes(_SLOTS.size)), ("output", b"")):
        with open(os.path.join(folder, name), "wb") as created:
            created.write(content)
    return {"folder": folder, "shared": shared}


def last_words(folder: str, start: int) -> LastWords:
    """What was printed from `start` on, and the calls that were running and being checked."""
    with open(os.path.join(folder, "output"), "rb") as output, open(os.path.join(folder, "running"), "rb") as slots:
        output.seek(max(start, output.seek(0, os.SEEK_END) - 2**20))
        running, checking = _SLOTS.unpack(slots.read())
        return {"output": output.read().decode("utf-8", "replace"), "running": running, "checking": checking}


def close_session(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def watch_script(
    folder: str,
    script: str,
    arguments: list[str],
    files: dict[str, bytes],
    cwd: str,
    seconds: float,
    seconds_after_fault: float,
    device: str,
) -> ScriptEnd:
    """`files` are the script and its modules, by their paths from its folder, where this machine does not have them."""
    if not importlib.util.find_spec("torch"):
        return {"skip": "the stack has no torch"}
    os.environ["TORCHDYNAMO_DISABLE"] = os.environ["TORCH_COMPILE_DISABLE"] = "1"  # fused kernels cannot be watched
    import torch

    try:
        from casebook.worker.hunt.watch import Watch
    except ImportError:
        return {"skip": f"torch {torch.__version__} is too old to be watched, which takes 1.13 or newer"}

    script = _settle_in(folder, script, files, cwd, device)
    with open(os.path.join(folder, "running"), "r+b") as file:
        running = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    lock = threading.Lock()

    def tell(note: Note) -> None:
        with lock:
            report(note)

    watch = Watch(script, folder, running, tell)
    if hasattr(os, "register_at_fork"):  # a data loader's workers inherit the watch
        os.register_at_fork(after_in_child=lambda: setattr(watch, "paused", True))
    watch.watch_replaced_functions()
    done = threading.Event()
    beat = threading.Thread(target=_beat, args=(watch, folder, tell, done, seconds, seconds_after_fault), daemon=True)
    beat.start()
    with watch:
        ending, error = _run_as_main(script, arguments)
    done.set()
    beat.join()
    watch.ledger.enter()
    tell({"tally": watch.tally(final=True)})
    ending["raised_in"] = watch.raised[1] if watch.raised and watch.raised[0] is error else None
    return ending


def measure_script(
    folder: str,
    script: str,
    arguments: list[str],
    files: dict[str, bytes],
    cwd: str,
    measure: Measure,
    most_steps: int | None,
    device: str,
) -> ScriptEnd:
    """Reports its `Readings` once, as the script ends or is stopped."""
    os.environ["TORCHDYNAMO_DISABLE"] = os.environ["TORCH_COMPILE_DISABLE"] = "1"  # its kernels are no operators
    import torch

    from casebook.worker.hunt.meters import Gauge, Stopwatch

    def stop(readings: Readings) -> None:
        report(readings)
        os._exit(0)

    script = _settle_in(folder, script, files, cwd, device)
    # A script that sets no seed should still meet the same shapes on both stacks.
    random.seed(0)
    torch.manual_seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)
    meter = (Stopwatch if measure == "time" else Gauge)(script, most_steps, stop)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: setattr(meter, "paused", True))
    meter.measure_replaced_functions()
    with meter:
        ending = _run_as_main(script, arguments)[0]
    report(meter.readings())
    return ending


def _settle_in(folder: str, script: str, files: dict[str, bytes], cwd: str, device: str) -> str:
    """Gives the script its folder, its device and a file for its prints. Returns where it now is."""
    import torch

    if files:
        script = _unpack(files, os.path.join(folder, "script"))
    else:
        os.chdir(cwd)
    if device not in ("cpu", "cuda:0"):
        torch.cuda.set_device(device)
    output = os.open(os.path.join(folder, "output"), os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    return script


def _unpack(files: dict[str, bytes], folder: str) -> str:
    paths = [os.path.join(folder, *name.split("/")) for name in files]
    for path, content in zip(paths, files.values()):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
    return paths[0]


def _beat(
    watch: Any, folder: str, tell: Callable[[Note], None], done: threading.Event, seconds: float, after_fault: float
) -> None:
    """Pass on the script's output and the count so far, and end the script when its time is up."""
    started, decoder = time.monotonic(), codecs.getincrementaldecoder("utf-8")("replace")
    with open(os.path.join(folder, "output"), "rb") as output:
        while not done.wait(_BEAT_SECONDS):
            tell({"tally": watch.tally(), "output": decoder.decode(output.read(2**20)), "read": output.tell()})
            now = time.monotonic()
            waited = watch.first_fault_at and not watch.paused and now - watch.first_fault_at > after_fault
            if waited or now - started > seconds:
                tell({"stopped": "after a fault" if waited else "timed out"})
                os._exit(0)


def _run_as_main(script: str, arguments: list[str]) -> tuple[ScriptEnd, BaseException | None]:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    process = os.getpid()
    ending: ScriptEnd = {"exit_status": 0}
    raised = None
    try:
        with open(script, "rb") as file:
            source = decode_python(file.read())
        linecache.cache[script] = (len(source), None, source.splitlines(True), script)
        exec(compile(source, script, "exec", dont_inherit=True), vars(main))
    except SystemExit as end:
        if not isinstance(end.code, (int, type(None))):
            print(end.code, file=sys.stderr)
        ending = {"exit_status": end.code if isinstance(end.code, int) else int(end.code is not None)}
    except BaseException as error:
        ending, raised = _explain(error, script), error
    if os.getpid() != process:  # a child that the script forked has no link of its own
        os._exit(ending["exit_status"])
    _finish(main)
    return ending, raised


def _explain(error: BaseException, script: str) -> ScriptEnd:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("casebook.")
    ]
    said = "".join(traceback.format_exception_only(type(error), error))
    print("Traceback (most recent call last):\n", *traceback.format_list(frames), said, sep="", end="", file=sys.stderr)
    own = [frame.lineno for frame in frames if frame.filename == script] or [getattr(error, "lineno", None)]
    message = error.msg if isinstance(error, SyntaxError) else error
    return {"exit_status": 1, "error": f"{type(error).__name__}: {message}"[:2000], "line": own[-1]}


def _finish(main: Any) -> None:
    """What Python does as it ends, so that the script's threads finish and its open files are flushed."""
    getattr(threading, "_shutdown", lambda: None)()
    atexit._run_exitfuncs()
    vars(main).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
