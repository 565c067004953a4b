"""Has calls judged here or, where code outside torch has replaced parts of it, by a second Python without that code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import socket
import socketserver
import subprocess
import sys
import time
import warnings
from typing import IO, Any, Iterator, NamedTuple, cast

import torch

from casebook.worker.link import wire
from casebook.worker.link.bootstrap import line_running
from casebook.worker.oracle.call import Call, Outputs, memory_of
from casebook.worker.oracle.judgement import Judgement, Uncheckable
from casebook.worker.oracle.operator_judge import judge_call
from casebook.worker.oracle.replacements import is_torch_altered
from casebook.worker.oracle.rounding import Rounding, roundings_for
from casebook.worker.torch_internals import unobserved

_IDLE_SECONDS = 120
_address: str | None = None


class _Connection(NamedTuple):
    requests: IO[bytes]
    replies: Iterator[Any]


def judge_cleanly(call: Call, outputs: Outputs, pictures: bool = False) -> Judgement:
    """Judge a call where no replaced function or kernel can touch its reference. Raises Uncheckable."""
    with unobserved():
        if not is_torch_altered():
            return _judge(call, outputs, pictures)
        args, kwargs = call.split_arguments()
        roundings = {key: dataclasses.asdict(allowed) for key, allowed in roundings_for(call, outputs).items()}
        request = _pack([call.name, args, kwargs, outputs, pictures, roundings])
    try:
        connection = _second_python()
        wire.send(connection.requests.fileno(), request)
        reply = next(connection.replies)
    except (OSError, StopIteration):
        _second_python.cache_clear()
        raise Uncheckable("the Python that makes references went away", "check failed") from None
    if "skip" in reply:
        raise Uncheckable(reply["skip"], reply["cause"])
    return cast(Judgement, reply)


def _judge(call: Call, outputs: Outputs, pictures: bool, roundings: dict[str, Rounding] | None = None) -> Judgement:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return judge_call(call, outputs, pictures, roundings)
    except Exception as error:
        raise Uncheckable.from_error(error) from None


def share_through(folder: str) -> None:
    """Let one second Python serve all the workers of a hunt, for as long as its private scratch folder lasts."""
    global _address
    address = os.path.join(folder, "oracle")
    _address = address if hasattr(socket, "AF_UNIX") and len(os.fsencode(address)) < 100 else None


@functools.lru_cache(maxsize=None)
def _second_python() -> _Connection:
    if not _address:
        return _start()
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(_address):
        _start()
        connection.connect(_address)
    return _Connection(connection.makefile("wb"), wire.receive(connection.makefile("rb")))


def _start() -> _Connection:
    # -S leaves out sitecustomize and .pth files, so the search path is handed over.
    command = [sys.executable, "-S", "-c", "exec(input())"]
    pipe, shared = subprocess.PIPE, bool(_address)
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=shared)
    sources = __spec__.loader.sources  # type: ignore[union-attr]
    statements = (
        "from casebook.worker.link import server; streams = server.take_standard_streams(); "
        f"from casebook.worker.oracle import clean_process; clean_process.serve(*streams, {_address!a})"
    )
    assert process.stdin and process.stdout
    process.stdin.write(f"import sys; sys.path[:] = {sys.path!a}; ".encode("ascii") + line_running(sources, statements))
    process.stdin.flush()
    replies = wire.receive(process.stdout)
    next(replies)  # input() buffers, so send nothing more until it is ready
    return _Connection(process.stdin, replies)


def serve(requests: int, replies: int, address: str | None) -> None:
    if not address:
        wire.send(replies, "ready")
        _answer(os.fdopen(requests, "rb"), replies)
        return
    with contextlib.suppress(FileNotFoundError):
        os.remove(address)
    with socketserver.UnixStreamServer(address, _WorkerHandler) as server:
        wire.send(replies, "ready")
        server.timeout, _WorkerHandler.last_left = 1, time.monotonic()
        while os.path.exists(address) and time.monotonic() - _WorkerHandler.last_left < _IDLE_SECONDS:
            server.handle_request()


class _WorkerHandler(socketserver.StreamRequestHandler):
    last_left = 0.0

    def handle(self) -> None:
        _answer(self.rfile, self.connection.fileno())
        _WorkerHandler.last_left = time.monotonic()


def _answer(requests: Any, replies: int) -> None:
    """Judge each call that one worker sends, until it has gone."""
    for request in wire.receive(requests):
        name, args, kwargs, outputs, pictures, roundings = _unpack(request)
        roundings = {key: Rounding(**fields) for key, fields in roundings.items()}
        try:
            with torch.no_grad():
                wire.send(replies, _judge(Call(name, args, kwargs), outputs, pictures, roundings))
        except Uncheckable as reason:
            wire.send(replies, {"skip": str(reason), "cause": reason.cause})


def _pack(value: Any) -> Any:
    """Turn arguments into plain data. A tensor goes as its memory, since torch's own copying is in doubt."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        return {"__tensor__": [memory_of(tensor), _pack(tensor.dtype), list(tensor.shape), tensor.stride()]}
    if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
        return {"__torch__": str(value).split(".")[1]}
    if isinstance(value, torch.device):
        return {"__device__": str(value)}
    if isinstance(value, complex):
        return {"__complex__": [value.real, value.imag]}
    if isinstance(value, dict):
        return {key: _pack(item) for key, item in value.items()}
    return [_pack(item) for item in value] if isinstance(value, (list, tuple)) else value


def _unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [_unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "__tensor__" in value:
        memory, dtype, shape, strides = _unpack(value["__tensor__"])
        flat = torch.frombuffer(bytearray(memory), dtype=dtype) if memory else torch.empty(0, dtype=dtype)
        return flat.as_strided(shape, strides)
    if "__torch__" in value:
        return getattr(torch, value["__torch__"])
    if "__device__" in value:
        return torch.device(value["__device__"])
    if "__complex__" in value:
        return complex(*value["__complex__"])
    return {key: _unpack(item) for key, item in value.items()}
