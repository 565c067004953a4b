"""What crosses the link to a stack. Its other end is casebook.worker.link.supervisor."""

from typing import Any, Literal, NotRequired, TypedDict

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
    owner: NotRequired[str]  # a worker serves one owner only


class Reply(TypedDict):
    """The last answer to a request. Any number of `{"report": ...}` may come before it."""

    status: Status
    detail: str
    value: NotRequired[Any]
    error_kind: NotRequired[ErrorKind]  # if the probe raised
    exit_status: NotRequired[int | None]  # if the worker died: negative for a signal
    stderr: NotRequired[str]
    activity: NotRequired[dict[str, Any]]  # the fields of an `Activity`
