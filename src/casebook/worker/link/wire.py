"""Messages between the book and a stack: JSON, with arrays and bytes, and never a pickle."""

from __future__ import annotations

import base64
import json
import os
from typing import IO, Any, Callable, Iterator

# Lines without the mark are chatter: a login banner, a container's greeting, a library's prints.
_MARK = b"\x02casebook"
# A write this short reaches a pipe whole, so chatter cannot land inside it.
_PIECE = 3000


def dumps(message: Any) -> bytes:
    return json.dumps(message, default=_encode).encode("ascii")


def loads(body: bytes) -> Any:
    return json.loads(body, object_hook=_decode)


def send(descriptor: int, message: Any) -> None:
    body = dumps(message)
    for start in range(0, len(body), _PIECE):
        flag = b"." if start + _PIECE >= len(body) else b"+"
        line = b"\n" + _MARK + flag + body[start : start + _PIECE] + b"\n"
        while line:
            line = line[os.write(descriptor, line) :]


def receive(stream: IO[bytes], decode: bool = True, chatter: Callable[[bytes], None] | None = None) -> Iterator[Any]:
    """Messages until the stream ends. The supervisor passes `decode=False`, and so needs no NumPy."""
    return map(loads if decode else json.loads, bodies(stream, chatter))


def bodies(stream: IO[bytes], chatter: Callable[[bytes], None] | None = None) -> Iterator[bytes]:
    """Each message as it was sent, for a reader that must outlive one which it cannot decode."""
    pieces = []
    for line in stream:
        if not line.startswith(_MARK):
            if chatter and line.strip():
                chatter(line)
            continue
        if not line.endswith(b"\n"):
            return
        pieces.append(line[len(_MARK) + 1 :].rstrip(b"\r\n"))
        if line.startswith(_MARK + b"."):
            yield b"".join(pieces)
            pieces = []


def _encode(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"__bytes__": base64.b64encode(value).decode("ascii")}
    if isinstance(value, (set, frozenset, range)):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    if hasattr(value, "numpy"):
        value = value.numpy()
    if hasattr(value, "tobytes") and hasattr(value, "dtype") and value.dtype.kind in "biufc":
        if value.shape == () and value.dtype.kind != "c":
            return value.item()
        return {"__array__": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    raise TypeError(f"only plain data and arrays can cross to or from a stack, not {type(value).__name__}")


def _decode(fields: dict[str, Any]) -> Any:
    if "__bytes__" in fields:
        return base64.b64decode(fields["__bytes__"])
    if "__array__" in fields:
        import numpy

        return numpy.frombuffer(fields["__array__"], fields["dtype"]).reshape(fields["shape"]).copy()
    return fields
