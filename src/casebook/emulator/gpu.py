"""The emulated card, as the bridge and the probes use it, inside a Python that `casebook emulate` has started."""

from __future__ import annotations

import ctypes
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from casebook.emulator.activity import ActivityLog
from casebook.emulator.answers import CardFacts, Race, Reached
from casebook.emulator.cards import CARDS
from casebook.emulator.client import ask
from casebook.emulator.runtime import Runtime
from casebook.worker.emulators import ActivityReport, KernelLaunch


def _pair(race: Race) -> object:
    return race["kernel"], sorted(touch["offset"] for touch in race["touches"])


class EmulatedGpu:
    """The card. It loads nothing until that is needed, so the process that makes it may still fork."""

    def __init__(self) -> None:
        self.card, self.activity = CARDS[self.facts["target"]], ActivityLog()
        self.has_bridge = False  # whether torch's "cuda" is the bridge's, and not a ROCm build's own
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._launches: list[KernelLaunch] = []
        self._races: list[Race] | None = None
        self._turn = threading.RLock()

    @property
    def facts(self) -> CardFacts:
        """What the worker reports of this stack, as plain data. The ROCm is the one that this process has loaded."""
        return ask("facts")

    @cached_property
    def release(self) -> str:
        return str(self.facts["rocm"])

    def take_activity(self) -> ActivityReport:
        """Everything since the last call, as the plain data that crosses to the book."""
        launches, self._launches = self._launches, []
        if self.activity.listed is None and ("runtime" in vars(self) or ask("has_runtime")):
            launches += self.runtime.take_launches()
        return {**self.activity.take(), "kernels": launches, "lacks": self.new_lacks()}

    def new_lacks(self) -> list[str]:
        """What this process or its children have lacked since it last asked."""
        return ask("new_lacks")

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime()

    def has(self, library: str) -> bool:
        return library in map(str.lower, self.facts["libraries"])

    def has_kernels(self, library: str) -> bool:
        """Whether this build of the library was made for this card. It is fetched to see."""
        return bool(ask("has_kernels", library))

    def library(self, name: str) -> ctypes.CDLL:
        if name not in self._libraries:
            runtime, path = self.runtime, ask("load", name)
            try:
                self._libraries[name] = runtime.load(path)
            except OSError as error:
                raise self.activity.lacks(f"what {name} needs to load ({error})") from None
        return self._libraries[name]

    def allocate(self, size: int) -> int:
        address = ctypes.c_void_p()
        if self.runtime.hip.hipMalloc(ctypes.byref(address), ctypes.c_size_t(size)):
            raise MemoryError(f"The emulated card is out of memory: it cannot allocate {size:,} bytes.")
        return address.value or 0

    @contextmanager
    def listing_launches(self) -> Iterator[list[KernelLaunch]]:
        """List the launches inside, as it ends, and execute none. No operator counts as run."""
        outer = self.activity.listed
        (self._launches if outer is None else outer).extend(self._take_launches())
        launches: list[KernelLaunch] = []
        self.activity.listed = launches
        try:
            with self.runtime.watching(only_lists=True):
                yield launches
        finally:
            launches += self._take_launches()
            self.activity.listed = outer

    def _take_launches(self) -> list[KernelLaunch]:
        launches = self.runtime.take_launches()
        if self.activity.listed is None:
            return launches
        return [KernelLaunch(name=it["name"], grid=it["grid"], block=it["block"]) for it in launches]

    @contextmanager
    def counting_launches(self, program: str) -> Iterator[None]:
        """Count what other processes launch meanwhile as this program's work on AMD's kernels."""
        before = {library: launches for library, _, launches in ask("summary")["ran"]}
        yield
        for library, _, launches in ask("summary")["ran"]:
            if launches > before.get(library, 0):
                self.activity.ran_on_amd(program, library)

    @contextmanager
    def watching_waves(self, seed: int | None = None) -> Iterator[list[Race]]:
        """Yield a list that fills with the LDS's races. A `seed` shuffles the waves after each barrier."""
        races: list[Race] = []
        outer, self._races = self._races, races
        try:
            with self.runtime.watching(
                watches_races=True, shuffles=seed is not None, seed=random.Random(seed).getrandbits(64)
            ):
                yield races
        finally:
            self._gather_races()
            self._races = outer

    def _gather_races(self) -> None:
        if self._races is not None:
            self._races += [race for race in ask("races") if _pair(race) not in map(_pair, self._races)]

    def starting_at_workgroup(self, first: int) -> AbstractContextManager[None]:
        """Have each launch inside leave out its earlier workgroups, which shows what they would have written."""
        return self.runtime.watching(first_group=first)

    @property
    def latest_kernel(self) -> Reached:
        """The last kernel to run, as plain data, with the instructions of it that have been reached."""
        number = self.runtime.hip.casebook_latest_program()
        return ask("reached", number) if number else {}

    @contextmanager
    def using(self, memory: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Lend each (address, size) to the card for the library calls inside. Raises Unsupported as it ends."""
        runtime, lent = self.runtime, list(memory)
        with self._turn:
            for region in lent:
                runtime.lend(*region)
            try:
                with runtime.calling():
                    yield
            finally:
                for region in lent:
                    runtime.take_back(*region)
                self._gather_races()
                if "miopen" in self._libraries and runtime.hip.casebook_has_loaded_code():  # it may have compiled that
                    ask("save")
