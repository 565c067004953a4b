"""Lends the runner's link to one notebook after another, so that a run starts the stack and imports torch once."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple, Self

from casebook.stack.link import Link, LinkError
from casebook.worker.link import wire
from casebook.worker.link.messages import Reply, Request

SHARED_PRELOAD = ("torch",)


class Ticket(NamedTuple):
    """What a notebook needs to borrow the link."""

    address: str
    key: str


class Relay:
    """The runner's side. It listens on a private local socket, or a named pipe on Windows."""

    def __init__(self, python: str | None) -> None:
        self.link = Link(python, list(SHARED_PRELOAD), {})
        self._key = secrets.token_bytes(32)
        self._listener = Listener(authkey=self._key)
        self._turn = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def ticket(self) -> Ticket:
        return Ticket(str(self._listener.address), self._key.hex())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()
        self.link.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(AuthenticationError, EOFError):
                    threading.Thread(target=self._serve, args=(self._listener.accept(),), daemon=True).start()

    def _serve(self, notebook: Any) -> None:
        owner = secrets.token_hex(4)  # no notebook inherits another's worker

        def answer(message: Any) -> None:
            notebook.send_bytes(wire.dumps(message))

        with notebook, contextlib.suppress(EOFError, OSError):
            while True:
                request = wire.loads(notebook.recv_bytes()) | {"owner": owner}
                try:
                    with self._turn:
                        answer(self.link.request(request, lambda note: answer({"report": note})))
                except LinkError as error:
                    answer({"lost": error.cause})


class BorrowedLink:
    """The notebook's side."""

    def __init__(self, ticket: Ticket) -> None:
        self._runner: Connection = Client(ticket.address, authkey=bytes.fromhex(ticket.key))

    def request(self, message: Request, on_report: Callable[[Any], None] | None = None) -> Reply:
        self._runner.send_bytes(wire.dumps(message))
        while "report" in (reply := wire.loads(self._runner.recv_bytes())):
            if on_report:
                on_report(reply["report"])
        if "lost" in reply:
            raise LinkError("", reply["lost"])
        return reply

    def close(self) -> None:
        """The runner owns the link."""
