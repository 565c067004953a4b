"""The supervisor: it imports the framework once, never touches the device, and replaces workers."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import importlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from importlib.util import find_spec
from typing import IO, Any

from casebook.worker import emulators, privacy
from casebook.worker.errors import spell_death
from casebook.worker.link import bootstrap, server, wire
from casebook.worker.link.messages import Reply, Request
from casebook.worker.machine import tensorflow_paths

_PR_SET_PDEATHSIG = 1
_STDERR_KEPT = 6000


class _Worker:
    """One worker process, with its replies in a queue and whatever it prints in a file."""

    def __init__(self, purpose: Any, fork: bool, sources: dict[str, str], link: tuple[int, int]) -> None:
        self.purpose = purpose
        self.replies: queue.Queue[Any] = queue.Queue()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
        self._output_read = 0
        self._process: subprocess.Popen[bytes] | None = None
        stream = self._fork(link) if fork else self._spawn(sources)
        threading.Thread(target=self._listen, args=(stream,), daemon=True).start()
        if not fork:
            self.replies.put(self.replies.get())  # input() buffers, so send nothing more until it is ready

    def _fork(self, link: tuple[int, int]) -> IO[bytes]:
        requests, self._requests = os.pipe()
        incoming, replies = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # our threads only wait on pipes, which the child never reads
            self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setpgid(0, 0)
                die_with_parent()
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                for descriptor in (self._requests, incoming, *link):
                    os.close(descriptor)
                os.dup2(self._output.fileno(), 1)
                os.dup2(self._output.fileno(), 2)
                server.serve(requests, replies)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
            finally:
                os._exit(1)
        os.close(requests)
        os.close(replies)
        # A probe's own children inherit the pipe, so its closing cannot be what tells of a death.
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()
        return os.fdopen(incoming, "rb")

    def _reap(self) -> None:
        status = os.waitpid(self._pid, 0)[1]
        self._exit_status = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)

    def _spawn(self, sources: dict[str, str]) -> IO[bytes]:
        self._process = process = subprocess.Popen(
            [sys.executable, *bootstrap.ARGUMENTS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        self._pid, self._requests = process.pid, os.dup(process.stdin.fileno())
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(bootstrap.first_line(sources, "server.serve_afresh()"))
        return process.stdout

    def _listen(self, stream: IO[bytes]) -> None:
        with stream:
            for reply in wire.receive(stream, decode=False):
                self.replies.put(reply)
        self.replies.put(None)

    def send(self, request: Any) -> None:
        with contextlib.suppress(OSError):  # a dead worker shows as the end of its replies
            wire.send(self._requests, request)

    def new_output(self) -> str:
        end = self._output.seek(0, os.SEEK_END)
        self._output.seek(max(self._output_read, end - _STDERR_KEPT))
        self._output_read = end
        return self._output.read().decode("utf-8", "replace")

    def kill(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            os.killpg(self._pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            if self._process:
                self._process.kill()
            elif self._reaper.is_alive():
                os.kill(self._pid, signal.SIGKILL)

    def wait(self, seconds: float) -> int | None:
        """The exit status, negative for a signal. None if it lives on, as a process stuck in a GPU driver does."""
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(seconds)
            return None
        self._reaper.join(seconds)
        return None if self._reaper.is_alive() else self._exit_status

    def close(self) -> None:
        self.kill()
        self.wait(10)  # until it has gone, its device memory is not free
        os.close(self._requests)
        self._output.close()


class _Supervisor:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources
        self._link = server.take_standard_streams()
        self._requests: queue.Queue[Any] = queue.Queue()
        self._worker: _Worker | None = None

    def serve(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the book's side hears Ctrl-C, and closes the link
        signal.signal(signal.SIGTERM, lambda *_: self._leave())
        threading.Thread(target=self._listen, daemon=True).start()
        self._reply({"ready": True})
        options = self._requests.get()
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large CPU tensors
        # OpenMP's default spinning makes the CPU oracle ten times slower beside one other busy process.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or TensorFlow takes all memory of every GPU
        os.environ.update(options["environment"])
        paths = {} if options["as_found"] else tensorflow_paths.missing_paths()
        os.environ.update(paths)
        # The loader reads its path only as a process starts, so a fork would not see it. torch loads ROCm by itself.
        afresh = "LD_LIBRARY_PATH" in paths and not ("torch" in options["preload"] and find_spec("torch"))
        for module in [] if afresh else options["preload"]:
            with contextlib.suppress(Exception):  # the probe's own import will tell of it
                importlib.import_module(module)
        self._fork = options["fork"] and not afresh and sys.platform == "linux" and not _device_touched()
        self._reply({"ready": True})
        while True:
            self._reply(self._run(self._requests.get()))

    def _listen(self) -> None:
        try:
            for request in wire.receive(os.fdopen(self._link[0], "rb"), decode=False):
                self._requests.put(request)
        finally:
            self._leave()

    def _leave(self) -> None:
        try:
            if self._worker:
                self._worker.kill()
        finally:
            os._exit(0)

    def _reply(self, message: Any) -> None:
        try:
            wire.send(self._link[1], message)
        except OSError:
            self._leave()

    def _retire(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _run(self, request: Request) -> Reply:
        purpose = request["owner"], request["faults"]
        if request["fresh"] or (self._worker and self._worker.purpose != purpose):
            self._retire()
        worker = self._worker = self._worker or _Worker(purpose, self._fork, self._sources, self._link)
        kills_before = _out_of_memory_kills()
        worker.send(request)
        outcome = self._await(worker, request["timeout"]) or _death(worker.wait(10), kills_before)
        if emulators.own_emulator() and "activity" not in outcome:
            # A worker that died has told of nothing, but the emulator knows what it lacked.
            outcome = server.with_activity(outcome, {"lacks": emulators.own_emulator().new_lacks()})
        outcome["detail"] = privacy.without_names(outcome["detail"])
        outcome["stderr"] = privacy.without_names(worker.new_output())
        if request["fresh"] or outcome["status"] != "ok":
            self._retire()
        return outcome

    def _await(self, worker: _Worker, timeout: float) -> Reply | None:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                reply = worker.replies.get(timeout=min(left, 3600))
            except queue.Empty:
                continue
            if reply is None or "status" in reply:
                return reply
            if "report" in reply:
                self._reply(reply)
        return {"status": "timed out", "detail": f"no answer in {timeout:g} s"}


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _device_touched() -> bool:
    """Whether start-up code has made a GPU context, which a forked child could not use."""
    cuda = sys.modules.get("torch.cuda")
    open_files = [os.path.realpath(link) for link in glob.glob("/proc/self/fd/*")]
    return bool(cuda and cuda.is_initialized()) or "/dev/kfd" in open_files


def _out_of_memory_kills() -> int:
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        return sum(int(line.split()[1]) for line in counters if line.startswith("oom_kill "))
    return 0


def _death(status: int | None, kills_before: int) -> Reply:
    if status == -9 and _out_of_memory_kills() > kills_before:
        return {"status": "out of memory", "detail": "the system killed the worker for want of memory"}
    return {"status": "crashed", "detail": spell_death(status), "exit_status": status}


def serve(sources: dict[str, str]) -> None:
    _Supervisor(sources).serve()
