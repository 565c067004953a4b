"""The emulated card, as the bridge uses it."""

import ctypes
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from casebook.emulator.activity import ActivityLog
from casebook.emulator.builds import TITLES, RocmBuild
from casebook.emulator.cards import Card

if TYPE_CHECKING:
    from casebook.emulator.library_cache import LibraryCache
    from casebook.emulator.runtime import Runtime


class EmulatedGpu:
    """The card. It loads nothing until that is needed, so the process that makes it may still fork."""

    def __init__(self, card: Card, build: RocmBuild) -> None:
        self.card, self.release, self.activity = card, build.release, ActivityLog()
        self._build = build
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._turn = threading.RLock()

    @property
    def facts(self) -> dict[str, Any]:
        """What the worker reports of this stack, as plain data."""
        build = {"rocm": self.release, "origin": self._build.origin, "libraries": self._build.versions()}
        return {"target": self.card.target, "card": self.card.name, **build}

    def take_activity(self) -> dict[str, Any]:
        return self.activity.take()

    @cached_property
    def runtime(self) -> "Runtime":
        from casebook.emulator.runtime import Runtime

        return Runtime(self.card, self._build, self.activity)

    def has(self, library: str) -> bool:
        return TITLES[library] in self._build.versions()

    def library(self, name: str) -> ctypes.CDLL:
        if name not in self._libraries:
            from casebook.emulator.libraries import load_library

            _ = self.runtime  # it must be loaded first, to be taken for the real one
            self._libraries[name] = load_library(self._build, name, self.card, self.activity, self._cache)
        return self._libraries[name]

    @cached_property
    def _cache(self) -> "LibraryCache":
        from casebook.emulator.library_cache import LibraryCache

        return LibraryCache(f"{Path(self._build.choice).name}-{self.card.target}")

    def allocate(self, size: int) -> int:
        address = ctypes.c_void_p()
        if self.runtime.hip.hipMalloc(ctypes.byref(address), ctypes.c_size_t(size)):
            raise MemoryError(f"The emulated card is out of memory: it cannot allocate {size:,} bytes.")
        return address.value or 0

    @contextmanager
    def listing_launches(self) -> Iterator[list[dict[str, Any]]]:
        """Launches inside are listed and not executed. Their outputs mean nothing, and no operator counts as run."""
        outer = self.activity.listed
        launches: list[dict[str, Any]] = []
        self.activity.listed = launches
        try:
            yield launches
        finally:
            self.activity.listed = outer

    @contextmanager
    def watching_waves(self, seed: int | None = None) -> Iterator[list[dict[str, Any]]]:
        """Yield a list that fills with the LDS's races. A `seed` shuffles the waves after each barrier."""
        from casebook.emulator.races import Watch

        outer, self.runtime.watch = self.runtime.watch, Watch(seed)
        try:
            yield self.runtime.watch.races
        finally:
            self.runtime.watch = outer

    @contextmanager
    def starting_at_workgroup(self, first: int) -> Iterator[None]:
        """Each launch inside leaves out its earlier workgroups, which shows what they would have written."""
        outer, self.runtime.first_group = self.runtime.first_group, first
        try:
            yield
        finally:
            self.runtime.first_group = outer

    @property
    def latest_kernel(self) -> dict[str, Any]:
        """The last kernel to run, as plain data, with the instructions of it that have been reached."""
        if not (program := self.runtime.latest):
            return {}
        instructions = [text for _, text in sorted(program.reached.items())]
        return {"lanes": program.kernel.lanes, "lds_bytes": program.kernel.lds_bytes, "instructions": instructions}

    @contextmanager
    def using(self, memory: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Lend each (address, size) to the card for the library calls inside. Raises Unsupported as it ends."""
        runtime, lent = self.runtime, list(memory)
        with self._turn:
            loaded = len(runtime.modules)
            for region in lent:
                runtime.lend(*region)
            try:
                yield
            finally:
                for region in lent:
                    runtime.take_back(*region)
                errors, runtime.errors = runtime.errors, []
                if errors:
                    raise errors[0]
                if len(runtime.modules) > loaded and "miopen" in self._libraries:  # it may have compiled them
                    self._cache.save()
