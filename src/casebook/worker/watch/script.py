"""Runs a user's script or module in this process, as `python` would."""

from __future__ import annotations

import atexit
import codecs
import contextlib
import gc
import importlib.machinery
import importlib.util
import linecache
import os
import runpy
import sys
import threading
import time
import traceback
import types
from importlib.util import decode_source
from typing import Any, Callable, Iterator, NamedTuple

from casebook.worker.errors import classify_exception
from casebook.worker.watch.messages import Invocation, Note, ScriptEnd, TimeLimits
from casebook.worker.watch.scratch import shared_slots

_BEAT_SECONDS = 0.25
Tell = Callable[[Note], None]


class MainScript(NamedTuple):
    path: str  # empty for a module that cannot be found
    folder: str  # the first on its search path, from which its files are named
    module: str | None
    arguments: list[str]


def unpack(program: Invocation, files: dict[str, bytes], folder: str) -> Invocation:
    """Write the files that this machine lacks. Returns the program as it is to be found here."""
    paths = [os.path.join(folder, *name.split("/")) for name in files]
    for path, content in zip(paths, files.values()):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
    return {**program, "script": paths[0], "folder": folder} if files else program


def locate(program: Invocation) -> MainScript:
    """Find the script's file, and put its folder first on the search path."""
    module = program["module"]
    folder = program["folder"] if module else os.path.dirname(os.path.realpath(program["script"]))
    sys.path.insert(0, folder)
    if module:
        return MainScript(_file_of(module), folder, module, program["arguments"])
    return MainScript(program["script"], os.path.dirname(program["script"]), None, program["arguments"])


def _file_of(module: str) -> str:
    """Find a module's file without importing its packages, whose code is yet to be watched."""
    first, *rest = module.split(".")
    spec = importlib.util.find_spec(first)
    for name in rest:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None
    if spec and spec.submodule_search_locations:
        spec = importlib.machinery.PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
    return (spec and spec.origin) or ""


def run_as_main(script: MainScript) -> tuple[ScriptEnd, BaseException | None]:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = [script.path, *script.arguments]
    process = os.getpid()
    ending: ScriptEnd = {"exit_status": 0}
    raised = None
    try:
        _execute(script, main)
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


def _execute(script: MainScript, main: Any) -> None:
    if script.module:
        if not script.path:
            raise ModuleNotFoundError(f"No module named {script.module!r} that can be run")
        runpy._run_module_as_main(script.module)  # type: ignore[attr-defined]
        return
    main.__file__ = script.path
    with open(script.path, "rb") as file:
        source = decode_source(file.read())
    linecache.cache[script.path] = (len(source), None, source.splitlines(True), script.path)
    exec(compile(source, script.path, "exec", dont_inherit=True), vars(main))


def _explain(error: BaseException, script: MainScript) -> ScriptEnd:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("casebook.")
    ]
    said = "".join(traceback.format_exception_only(type(error), error))
    print("Traceback (most recent call last):\n", *traceback.format_list(frames), said, sep="", end="", file=sys.stderr)
    own = [frame.lineno for frame in frames if frame.filename == script.path] or [getattr(error, "lineno", None)]
    message = error.msg if isinstance(error, SyntaxError) else error
    location = f"{script.path.replace(script.folder + os.sep, '', 1)}:{own[-1]}" if own[-1] else None
    text = f"{type(error).__name__}: {message}"[:2000]
    return {"exit_status": 1, "error": text, "error_kind": classify_exception(error), "location": location}


def _finish(main: Any) -> None:
    """Do what Python does as it ends, so that the script's threads finish and its open files are flushed."""
    getattr(threading, "_shutdown", lambda: None)()
    atexit._run_exitfuncs()
    vars(main).clear()
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def watch_here(folder: str, program: Invocation, limits: TimeLimits | None, send: Tell) -> ScriptEnd:
    """Run the script in this process, under the watch. Without `limits`, another process keeps the time."""
    from casebook.worker.watch.mode import WatchMode
    from casebook.worker.watch.places import Places

    script, tell = locate(program), one_at_a_time(send)
    watch = WatchMode(Places(script.path, script.folder), folder, shared_slots(folder), tell)
    sampler = watch.sampler

    def pulse() -> tuple[Note, float | None]:
        return {"tally": watch.tally()}, None if sampler.is_checking else sampler.first_fault_at

    with heartbeat(folder, tell, pulse, limits), watch.beneath_script():
        ending, error = run_as_main(script)
    sampler.emulator.enter()
    tell({"tally": watch.tally(final=True), "unjudged": sampler.unjudged()})
    ending["raised_in"] = sampler.raised[1] if sampler.raised and sampler.raised[0] is error else None
    return ending


def one_at_a_time(send: Tell) -> Tell:
    lock = threading.Lock()

    def tell(note: Note) -> None:
        with lock:
            send(note)

    return tell


@contextlib.contextmanager
def heartbeat(
    folder: str, tell: Tell, pulse: Callable[[], tuple[Note, float | None]], limits: TimeLimits | None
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
