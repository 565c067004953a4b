"""The book's end of the link to a stack: any command that starts a Python and carries its standard streams."""

import atexit
import contextlib
import os
import queue
import shlex
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

from casebook.privacy import without_secrets
from casebook.problems import CasebookError
from casebook.worker.link import bootstrap, wire
from casebook.worker.link.messages import LinkOptions, Reply, Request

# Long enough for a slow login or a framework's first import. A container's image must be pulled beforehand.
START_SECONDS = 180.0
SILENCE_SECONDS = 30.0

LOST_LINK = "the link to the stack was lost"
_SHORT_OF_MEMORY = object()


class StackCrashed(CasebookError):
    """The stack's Python started, and died as its framework loaded."""


class LinkError(CasebookError):
    """The stack's Python did not start, or went away. `cause` leaves out the command, which may name a host."""

    def __init__(self, command: str, cause: str, said: str = "") -> None:
        super().__init__(f'--python "{command}": {cause}' + (f". It said: {said}" if said else ""))
        self.cause = cause


class _DiedImporting(LinkError, StackCrashed):
    pass


@cache
def worker_sources() -> dict[str, str]:
    folder = Path(bootstrap.__file__).parents[1]
    sources = {"casebook": ""}
    for path in sorted(folder.rglob("*.py")):
        parts = [part for part in path.relative_to(folder).with_suffix("").parts if part != "__init__"]
        sources[".".join(["casebook.worker", *parts])] = path.read_text(encoding="utf-8")
    return sources


def split_command(command: str) -> list[str]:
    if Path(command[:255]).is_file():
        return [command]
    try:
        words = shlex.split(command, posix=os.name != "nt")
    except ValueError as error:
        raise LinkError(command, f"the command cannot be read ({str(error).lower()})") from None
    if not words:
        raise LinkError(command, "the command is empty")
    words = [word.strip('"') for word in words] if os.name == "nt" else words
    return [os.path.expanduser(words[0]), *words[1:]]


class Link:
    """A link to one stack, started on first use and after a loss. `as_found` adds no search path."""

    def __init__(
        self,
        python: str | None,
        preload: list[str],
        environment: dict[str, str],
        fork: bool = True,
        as_found: bool = False,
    ) -> None:
        self.python = sys.executable if python is None else python
        self.options = LinkOptions(preload=preload, environment=environment, fork=fork, as_found=as_found)
        self.on_silence: Callable[[float], None] = lambda seconds: None
        self._process: subprocess.Popen[bytes] | None = None

    def request(self, message: Request, on_report: Callable[[Any], None] | None = None) -> Reply:
        try:
            if self._process is None:
                self._start()
            self._send(message)
            # The far side keeps the time-out. This one only notices a link that has gone quiet.
            while "report" in (reply := self._receive(message["timeout"] + 60, "its Python went away")):
                if on_report:
                    on_report(reply["report"])
            for said in ("detail", "stderr"):  # before anything shortens a secret, or draws it in a picture
                if said in reply:
                    reply[said] = without_secrets(reply[said])
            return reply
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        atexit.unregister(self.close)
        with contextlib.suppress(OSError):
            self._stdin.close()  # the far side then kills its worker, also across ssh or a container
        try:
            process.wait(3)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _start(self) -> None:
        command = [*split_command(self.python), *bootstrap.ARGUMENTS]
        try:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        except OSError as error:
            raise LinkError(self.python, f"the stack's Python cannot be started ({error.strerror})") from None
        assert process.stdin and process.stdout and process.stderr
        self._process, self._stdin = process, process.stdin
        atexit.register(self.close)
        self._replies: queue.Queue[Any] = queue.Queue()
        self._said: deque[bytes] = deque(maxlen=20)
        self._stderr_reader = _in_background(_overhear, process.stderr, self._replies, self._said)
        _in_background(_listen, process.stdout, self._replies, self._said)
        # A command that never reads would block a write this long.
        _in_background(
            _write, process.stdin.fileno(), bootstrap.first_line(worker_sources(), "supervisor.serve(sources)")
        )
        self._receive(START_SECONDS, "no Python 3.8 or newer answered (docker run needs -i)")
        self._send(self.options)
        self._receive(
            START_SECONDS, "the stack's Python died importing its framework; run `casebook doctor`", _DiedImporting
        )

    def _send(self, message: Request | LinkOptions) -> None:
        with contextlib.suppress(OSError):  # a closed link shows when its reply is read
            wire.send(self._stdin.fileno(), message)

    def _receive(self, seconds: float, cause: str, failure: type[LinkError] = LinkError) -> Any:
        reply = self._next_reply(seconds)
        if reply is _SHORT_OF_MEMORY:
            raise LinkError(self.python, "the stack is short of memory. Free some, or raise its limit")
        if reply is None:
            self._stderr_reader.join(1)
            said = [line.decode(errors="replace").strip() for line in list(self._said) if line.strip()]
            raise failure(self.python, cause, said[-1][:300] if said else "")
        return reply

    def _next_reply(self, seconds: float) -> Any:
        waited = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=min(seconds - waited, SILENCE_SECONDS))
            if (waited := waited + SILENCE_SECONDS) >= seconds:
                raise LinkError(self.python, f"the stack was silent for {seconds:g} s")
            self.on_silence(waited)


def _in_background(work: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def _overhear(stream: IO[bytes], replies: queue.Queue[Any], said: deque[bytes]) -> None:
    """Keep the stack's last lines of standard error, and notice a start that hangs for want of memory."""
    for line in stream:
        said.append(line)
        if line.startswith((b"MemoryError", b"RuntimeError: can't start new thread")):
            replies.put(_SHORT_OF_MEMORY)


def _listen(stream: IO[bytes], replies: queue.Queue[Any], said: deque[bytes]) -> None:
    try:
        with contextlib.suppress(ValueError), stream:
            for reply in wire.receive(stream, chatter=said.append):
                replies.put(reply)
    finally:
        replies.put(None)
