"""What crosses the link between the book and a stack's supervisor."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from casebook.worker.emulators import ActivityReport
from casebook.worker.errors import ErrorKind

Status = Literal["ok", "wrong", "error", "crashed", "timed out", "out of memory", "skipped", "unsupported", "lost"]


class LinkOptions(TypedDict):
    """The first message."""

    preload: list[str]
    environment: dict[str, str]
    fork: bool
    as_found: bool


class ProbeCall(TypedDict):
    source: str
    name: str  # of the function in that source
    arguments: dict[str, Any]
    device: str


class Request(TypedDict):
    probe: ProbeCall
    faults: list[ProbeCall]  # planted at the start of the worker
    fresh: bool
    timeout: float
    owner: str  # a worker serves one owner only


class _Ending(TypedDict):
    status: Status
    detail: str


class Reply(_Ending, total=False):
    """The last answer to a request. Any number of `{"report": ...}` may come before it."""

    value: Any
    error_kind: ErrorKind  # if the probe raised
    exit_status: int | None  # if the worker died: negative for a signal
    stderr: str
    activity: ActivityReport
