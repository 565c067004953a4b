"""Gives MIOpen a cache of its own, and counts the work that it does there on the emulator's launch bench."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from ctypes import byref, c_double, c_float, c_void_p
from pathlib import Path
from typing import Any, Callable

from casebook.worker.launches import list_launches


def make_folder(inside: str | None = None) -> str:
    return tempfile.mkdtemp(prefix="miopen-", dir=inside)


def remove_folder(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def use_cache(cache: str) -> None:
    """Before MIOpen's first call: give it and its compiler this folder in place of the user's own."""
    for variable in ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR", "AMD_COMGR_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable.lower())
        os.makedirs(os.environ[variable], exist_ok=True)


def batch_norm_call(miopen: Any, channels: int, length: int) -> Callable[[], None]:
    """The call that torch makes for an instance norm (ATen/native/miopen/BatchNorm_miopen.cpp). For listing only."""

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(miopen, name)(*arguments):
            raise RuntimeError(f"{name} gave the status {status}")

    def describe(length: int) -> c_void_p:
        descriptor = c_void_p()
        call("miopenCreateTensorDescriptor", byref(descriptor))
        call("miopenSet4dTensorDescriptor", descriptor, 1, 1, channels, length, 1)  # the first 1 is float32
        return descriptor

    handle, unread, spatial = c_void_p(), c_void_p(4096), 1  # no kernel runs, so no tensor is needed
    call("miopenCreate", byref(handle))
    values, scales = describe(length), describe(1)
    opening = handle, spatial, byref(c_float(1)), byref(c_float(0)), values, unread, values, unread, scales
    closing = unread, unread, c_double(0.1), None, None, c_double(1e-5), unread, unread
    return lambda: call("miopenBatchNormalizationForwardTraining", *opening, *closing)


def watch_call(call: Callable[[], Any], cache: str) -> dict[str, Any]:
    """Its `launches`, how many of those are `naive`, the kernels that it has `compiled`, and its `seconds`."""
    before, started = _count_compiled(cache), time.perf_counter()
    launches = list_launches(call)
    seconds, naive = time.perf_counter() - started, sum("naive" in launch["name"] for launch in launches)
    return {"launches": len(launches), "naive": naive, "compiled": _count_compiled(cache) - before, "seconds": seconds}


def judge_first_call(first: dict[str, Any], repeat: dict[str, Any]) -> dict[str, Any]:
    """From what `watch_call` saw. The fault is a compilation, or trials of the naive kernel though there is another."""
    trials, naive, compiled = (first[count] - repeat[count] for count in ("launches", "naive", "compiled"))
    costs = [f"{trials} trial launches ({naive or 'none'} of the naive kernel)"] if trials else []
    costs += [f"{compiled} compilation{'s' * (compiled > 1)}"] if compiled else []
    summary = f"a first call costs {' and '.join(costs) or 'no trial and no compilation'}"
    counts = {"trials": trials, "naive": naive, "compiled": compiled}
    return {"ok": not 0 < naive < trials and not compiled, "summary": summary, **counts}


def _count_compiled(cache: str) -> int:
    """The kernels in MIOpen's cache, which is a database or a tree of files."""
    import sqlite3

    folder = Path(cache, "miopen_custom_cache_dir")
    count = len(list(folder.rglob("*.o")))
    for file in folder.rglob("*.ukdb"):
        with contextlib.closing(sqlite3.connect(file)) as database:
            count += database.execute("SELECT COUNT(*) FROM kern_db").fetchone()[0]
    return count
