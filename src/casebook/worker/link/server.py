"""The worker: the one process that touches the device. It runs probes until it is replaced."""

from __future__ import annotations

import faulthandler
import inspect
import os
import re
import sys
import traceback
from typing import Any

from casebook.worker.emulators import ActivityReport, is_unsupported, take_activity
from casebook.worker.errors import classify_exception, spell_error
from casebook.worker.link import wire
from casebook.worker.link.bootstrap import run_source
from casebook.worker.link.messages import ProbeCall, Reply, Status
from casebook.worker.probe import send_reports_to

# Python's words, and torch's. torch does not bring NumPy with it.
_NO_NUMPY = re.compile(r"No module named 'numpy'|Numpy is not available")


def take_standard_streams() -> tuple[int, int]:
    """Keep standard input and output for messages, and send what others print to standard error."""
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def serve_afresh() -> None:
    requests, replies = take_standard_streams()
    wire.send(replies, {"ready": True})
    serve(requests, replies)


def serve(requests: int, replies: int) -> None:
    send_reports_to(lambda note: wire.send(replies, {"report": note}))
    faulthandler.enable()
    planted = False
    for body in wire.bodies(os.fdopen(requests, "rb")):
        activity = None
        try:
            request = wire.loads(body)  # an array needs NumPy, which the stack may lack
            if not planted:
                for fault in request["faults"]:
                    _call(fault)
                planted = True
            value = _call(request["probe"])
            activity = take_activity()
            wire.send(replies, with_activity(_reply_with(value), activity))
        except BaseException as error:
            wire.send(replies, with_activity(_failure(error), activity or take_activity()))


def with_activity(reply: Reply, activity: ActivityReport | None) -> Reply:
    """Add the emulator's activity to a reply. Work that the emulator could not do has no value."""
    if activity and activity["lacks"]:
        reply = {"status": "unsupported", "detail": f"the emulator lacks {', '.join(activity['lacks'])}"}
    return {**reply, "activity": activity} if activity else reply


def _call(call: ProbeCall) -> Any:
    scope: dict[str, Any] = {"__name__": __name__}  # a dataclass looks its module up
    run_source(call["source"], "<probe>", scope)
    function = scope[call["name"]]
    arguments = dict(call["arguments"])
    if "device" in inspect.signature(function).parameters:
        arguments.setdefault("device", call["device"])
    return function(**arguments)


def _reply_with(value: Any) -> Reply:
    said = value if isinstance(value, dict) else {}
    status: Status = "skipped" if said.get("skip") else "ok" if said.get("ok", True) else "wrong"
    return {"status": status, "value": value, "detail": str(said.get("skip") or said.get("summary") or "")}


def _failure(error: BaseException) -> Reply:
    traceback.print_exc()
    sys.stderr.flush()
    if is_unsupported(error):
        return {"status": "unsupported", "detail": f"the emulator cannot run it: {error}"[:2000]}
    if _NO_NUMPY.match(str(error)):
        return {"status": "skipped", "detail": "the stack has no numpy that works. Run `pip install numpy` there"}
    if isinstance(error, ModuleNotFoundError):
        return {"status": "skipped", "detail": f"the stack has no {error.name}"}
    if isinstance(error, ImportError) and str(error).startswith("cannot import name"):
        return {"status": "skipped", "detail": f"the stack is too old or too new: {str(error).split(' (')[0]}"}
    kind = classify_exception(error)
    return {
        "status": "out of memory" if kind == "memory" else "error",
        "detail": spell_error(error),
        "error_kind": kind,
    }
