"""The stand-in HIP runtime, as the bridge and the probes in its process see it: see native/hip/runtime.h."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from casebook.emulator.client import Unsupported, ask
from casebook.worker.emulators import KernelLaunch

_U64 = ctypes.c_uint64


class _Watching(ctypes.Structure):
    _fields_ = [
        (name, _U64) for name in ("only_lists", "first_group", "watches_races", "shuffles", "seed", "is_interrupted")
    ]


class _Noted(ctypes.Structure):
    _fields_ = [("kernel", _U64), ("grid", _U64 * 3), ("block", _U64 * 3), ("launches", _U64)]


class Runtime:
    def __init__(self) -> None:
        self.hip = hip = ctypes.CDLL(ask("load", "hip"))
        hip.casebook_watching.restype = ctypes.POINTER(_Watching)
        hip.casebook_take_launches.restype = ctypes.POINTER(_Noted)
        hip.casebook_take_lack.restype = hip.casebook_take_settings.restype = ctypes.c_char_p
        self._watching = hip.casebook_watching().contents

    def lend(self, address: int, size: int) -> None:
        """Count this memory as the card's, and let kernels touch it. It may be lent more than once."""
        self.hip.casebook_lend(_U64(address), _U64(size))

    def take_back(self, address: int, size: int) -> None:
        self.hip.casebook_take_back(_U64(address))

    def load(self, path: str) -> ctypes.CDLL:
        """Load a library, and show the variables that it is given in os.environ, where a probe may change them."""
        library = ctypes.CDLL(path)
        settings = os.fsdecode(self.hip.casebook_take_settings())
        os.environ.update(line.partition("=")[::2] for line in settings.splitlines())
        return library

    def take_launches(self) -> list[KernelLaunch]:
        """The launches since the last call, each with its kernel's `name` and `id_reads`."""
        count = _U64()
        noted = self.hip.casebook_take_launches(ctypes.byref(count))[: count.value]
        kernels = ask("describe", *(it.kernel for it in noted)) if noted else []
        return [
            KernelLaunch(name=name, id_reads=id_reads, grid=list(it.grid), block=list(it.block), launches=it.launches)
            for (name, id_reads), it in zip(kernels, noted)
        ]

    @contextmanager
    def watching(self, **settings: int) -> Iterator[None]:
        """Set these fields of native/hip/execution.h's Watching for the launches inside."""
        outer = {name: getattr(self._watching, name) for name in settings}
        for name, value in settings.items():
            setattr(self._watching, name, value)
        try:
            yield
        finally:
            for name, value in outer.items():
                setattr(self._watching, name, value)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Wrap a library's calls, so that Ctrl-C stops their kernels and what the emulator lacked is raised."""
        is_main = threading.current_thread() is threading.main_thread()
        stops = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        try:
            self.hip.casebook_stop_on_interrupt(stops)
            yield
        finally:
            self.hip.casebook_stop_on_interrupt(False)
            if lack := self.hip.casebook_take_lack():
                raise Unsupported(os.fsdecode(lack))
