"""Sit beneath a script and measure each operator: its time in one run, its memory in another. They check no value."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import threading
import time
from typing import Any, Callable, Tuple
from weakref import WeakSet

import torch

from casebook.worker.oracle.call import Call, is_capturing, tensors_in, wait_for_gpu
from casebook.worker.oracle.replacements import wrap_replacements
from casebook.worker.replay.graph import graph_name
from casebook.worker.torch_internals import DispatchMode, compiled_functions_behind, entered, is_rehearsal
from casebook.worker.watch.blind_spots import BlindSpots
from casebook.worker.watch.graph_capture import operators_in
from casebook.worker.watch.hooks import follow_threads, intercepted, wrap_compiled_graphs
from casebook.worker.watch.messages import Reading, Readings, Site
from casebook.worker.watch.places import Places

# A long script is stopped once it has done nothing new for this long.
_SECONDS_OF_REPEATS = 20.0
_EXTRA_CALLS, _SECONDS_FOR_EXTRA_CALLS = 3, 0.3
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
_COMPILING = "The time that torch.compile takes to compile: only the calls of its graphs were timed."
_CALLED_ONCE = "The time of {}: the script calls it only once, so there is no warm call."

_Key = Tuple[Site, str, Any]


class _ThreadState(threading.local):
    paused = False
    site = Site("", "", "", False)


class Meter(DispatchMode):
    """Measures each call. A *step* is a move from one site to another, which is the same on every stack."""

    def __init__(self, places: Places, most_steps: int | None, stop: Callable[[Readings], None]) -> None:
        super().__init__()
        self._places, self._most_steps, self._stop = places, most_steps, stop
        self._readings: dict[_Key, Reading] = {}
        self._steps, self._last_novelty = 0, time.monotonic()
        self._thread, self._blind_spots = _ThreadState(), BlindSpots()
        self._graphs: dict[str, None] = {}  # by name
        self._backward_passes: WeakSet[type] = WeakSet()

    def beneath_script(self) -> Any:
        """Start measuring. A replaced function or a compiled graph may work outside operators, so it counts whole."""
        wrap_replacements(self._measured)
        wrap_compiled_graphs(self, self._measured_graph)
        self._blind_spots.look_out()
        follow_threads(lambda: entered(self))
        return entered(self)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arrived = time.perf_counter()
        if is_rehearsal(types):
            return operator(*args, **kwargs or {})
        self._places.note_forward()
        return self._meet(str(operator), operator, args, kwargs or {}, arrived)

    def _measured(self, name: str, function: Any) -> Any:
        return intercepted(function, lambda args, kwargs: self._meet(name, function, args, kwargs, time.perf_counter()))

    def _measured_graph(self, module: Any, backend: Any, compile: Callable[[Any], Any]) -> Any:
        operators = operators_in(module)
        name, backward_name, compiled = graph_name(operators), graph_name(operators, backward=True), compile(module)
        self._graphs.update(dict.fromkeys([name, backward_name]))
        self._last_novelty = time.monotonic()

        def measured(*args: Any) -> Any:
            result = self._meet(name, compiled, args, {}, time.perf_counter())
            self._places.note_forward()
            for function in (it for tensor in tensors_in(result) for it in compiled_functions_behind(tensor)):
                if function not in self._backward_passes:
                    self._backward_passes.add(function)
                    function.backward = staticmethod(self._measured_backward(backward_name, function.backward))
            return result

        return measured

    def _measured_backward(self, name: str, backward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: self._meet(name, backward, args, {}, time.perf_counter())

    def readings(self, stopped: bool = False) -> Readings:
        readings = [reading.copy() for reading in list(self._readings.values())]  # other threads may be at work
        unmeasured = [f"The cost of {row['op']}, by itself: {row['reason']}." for row in self._blind_spots.found()]
        called, repeated = ({it["op"] for it in readings if it["calls"] >= least} for least in (1, 2))
        unmeasured += [_CALLED_ONCE.format(name) for name in list(self._graphs) if name in called - repeated]
        return {
            "readings": readings,
            "steps": self._steps,
            "stopped": stopped,
            "gpu": torch.cuda.is_initialized(),
            "unmeasured": unmeasured + [_COMPILING] * bool(self._graphs),
        }

    def _meet(self, name: str, function: Any, args: Any, kwargs: Any, arrived: float) -> Any:
        thread = self._thread
        if self._blind_spots.is_in_forked_child() or thread.paused or is_capturing():
            return function(*args, **kwargs)
        site = self._places.site()
        tensors = [tensor for tensor in tensors_in([*args, *kwargs.values()])[:8] if not tensor.is_nested]
        key = site, name, tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        is_new = key not in self._readings
        if site != thread.site:
            self._steps, thread.site = self._steps + 1, site
            idle = not is_new and time.monotonic() - self._last_novelty > _SECONDS_OF_REPEATS
            if self._steps >= self._most_steps if self._most_steps else idle:
                self._stop(self.readings(stopped=True))
        reading = self._readings.setdefault(key, {"site": site, "op": name, "calls": 0})
        reading["calls"] += 1
        thread.paused = True
        try:
            return self._measure(reading, function, args, kwargs, arrived)
        finally:
            thread.paused = False
            if is_new:  # after the call, which may have spent minutes on compiling or on a search for kernels
                self._last_novelty = time.monotonic()

    def _measure(self, reading: Reading, function: Any, args: Any, kwargs: Any, arrived: float) -> Any:
        raise NotImplementedError


class Stopwatch(Meter):
    """Keeps each call's least time, which other programs on the machine can raise but never lower."""

    _left = float("inf")  # when the last operator returned, in any thread: one that waits for another is not at work

    def _measure(self, reading: Reading, function: Any, args: Any, kwargs: Any, arrived: float) -> Any:
        def timed() -> tuple[Any, float]:
            wait_for_gpu()
            started = time.perf_counter()
            result = function(*args, **kwargs)
            wait_for_gpu()
            return result, time.perf_counter() - started

        is_warm, pause = reading["calls"] > 1, max(0.0, arrived - self._left)
        result, seconds = timed()
        if is_warm:
            reading["seconds"] = min(seconds, reading.get("seconds", seconds))
            reading["pause"] = min(pause, reading.get("pause", pause))
        else:
            reading["first"] = seconds
            if seconds > 1e-4 and _can_repeat(reading["op"], function, args, kwargs):  # the script may never repeat it
                times: list[float] = []
                while len(times) < _EXTRA_CALLS and sum(times) < _SECONDS_FOR_EXTRA_CALLS:
                    times.append(timed()[1])
                reading["seconds"] = min(times)
        self._left = time.perf_counter()
        return result


class Gauge(Meter):
    """Reads torch's GPU memory once the script uses a GPU, and else the process's resident memory."""

    def __init__(self, places: Places, most_steps: int | None, stop: Callable[[Readings], None]) -> None:
        super().__init__(places, most_steps, stop)
        self._host = _HostMemory.open()
        self._on_gpu, self._peak = False, 0

    def readings(self, stopped: bool = False) -> Readings:
        readings = super().readings(stopped)
        self._take()
        if self._on_gpu or self._host:
            readings["peak"] = self._peak
        return readings

    def _take(self) -> tuple[int, int]:
        """The bytes in use now, and the most since the last time that it was asked."""
        if torch.cuda.is_initialized():
            if not self._on_gpu:
                self._on_gpu, self._peak = True, 0
                for reading in list(self._readings.values()):
                    reading["extra"] = reading["kept"] = 0
            counts = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
            now, most = counts["current"], counts["peak"]
            torch.cuda.reset_peak_memory_stats()
        else:
            now, most = self._host.take() if self._host else (0, 0)
        self._peak = max(self._peak, most)
        return now, most

    def _measure(self, reading: Reading, function: Any, args: Any, kwargs: Any, arrived: float) -> Any:
        before, on_gpu = self._take()[0], self._on_gpu
        result = function(*args, **kwargs)
        after, most = self._take()
        before = before if on_gpu == self._on_gpu else 0
        reading["extra"] = max(reading.get("extra", 0), most - before)
        reading["kept"] = reading.get("kept", 0) + after - before
        return result


class _HostMemory:
    """Linux's count, less what was in use before the script. See https://docs.kernel.org/filesystems/proc.html."""

    def __init__(self) -> None:
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._reset = os.open("/proc/self/clear_refs", os.O_WRONLY)
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):  # so that what is freed stops being resident
            ctypes.CDLL(None).mallopt(setting, 2**16)
        self._start = 0
        self._start = self.take()[0]

    @classmethod
    def open(cls) -> _HostMemory | None:
        with contextlib.suppress(OSError, AttributeError, KeyError):
            return cls()
        return None

    def take(self) -> tuple[int, int]:
        fields = dict(re.findall(rb"(VmRSS|VmHWM|RssFile):\s*(\d+)", os.pread(self._status, 4096, 0)))
        os.write(self._reset, b"5")
        # Libraries' code is paged in as it is first run, and is no memory of the script's.
        now, most, code = (int(fields[name]) * 1024 for name in (b"VmRSS", b"VmHWM", b"RssFile"))
        return now - code - self._start, most - code - self._start


def _can_repeat(name: str, function: Any, args: Any, kwargs: Any) -> bool:
    """Whether calling it again changes nothing that the script could see."""
    if not name.startswith(("aten.", "torch.")) or re.search(
        r"compile\(|dropout|rand|normal|bernoulli|multinomial", name
    ):
        return False
    is_random = any("seeded" in str(tag) for tag in getattr(function, "tags", ()))
    call = Call(name, args, kwargs)
    return not (call.written or (is_random and call.get("dropout_p") != 0))
