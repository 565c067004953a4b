"""A session's scratch folder, where what the script prints and which operator it is in outlive the process."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import shutil
import struct
import tempfile
from typing import Any, TypedDict

_SLOTS = struct.Struct("2q")  # the group of calls that is running, and the one that is being checked


class Opened(TypedDict):
    folder: str
    shared: bool


class FinalState(TypedDict):
    output: str
    running: int
    checking: int


def open_session(script: str, digest: str) -> Opened:
    """Make the scratch folder, and say whether this machine has the very same script at that path."""
    shared = False
    with contextlib.suppress(OSError), open(script, "rb") as file:
        shared = hashlib.sha256(file.read()).hexdigest() == digest
    return {"folder": furnish(tempfile.mkdtemp(prefix="casebook-hunt-")), "shared": shared}


def furnish(folder: str) -> str:
    os.makedirs(folder, exist_ok=True)
    for name, content in (("running", bytes(_SLOTS.size)), ("output", b"")):
        with open(os.path.join(folder, name), "wb") as created:
            created.write(content)
    return folder


def folder_of_rank(folder: str, rank: int | None) -> str:
    return folder if rank is None else os.path.join(folder, f"rank{rank}")


def shared_slots(folder: str) -> Any:
    with open(os.path.join(folder, "running"), "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def capture_output(folder: str) -> None:
    output = os.open(os.path.join(folder, "output"), os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)


def read_final_state(folder: str, start: int, rank: int | None = None) -> FinalState:
    """What was printed from `start` on, and the calls that were running and being checked."""
    folder = folder_of_rank(folder, rank)
    with open(os.path.join(folder, "output"), "rb") as output, open(os.path.join(folder, "running"), "rb") as slots:
        output.seek(max(start, output.seek(0, os.SEEK_END) - 2**20))
        running, checking = _SLOTS.unpack(slots.read())
        return {"output": output.read().decode("utf-8", "replace"), "running": running, "checking": checking}


def close_session(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
