"""The card's memory: what torch's tensors hold of it, and torch's refusal when it is full.

Each storage on the device is lent to the card for as long as it lives, so a kernel may be given any tensor's address.
Torch's cache of freed blocks is not imitated: what is reserved is what is allocated.
"""

import collections
import ctypes
import threading
from typing import Any

import torch

from casebook.emulator.gpu import EmulatedGpu

_BLOCK = 512  # every size is rounded up to this (kMinBlockSize, in c10/core/AllocatorConfig.h)
_NAMES_OF_BYTES = ("allocated_bytes", "active_bytes", "reserved_bytes")
_NAMES_OF_BLOCKS = ("allocation", "active", "segment")


class _Statistic:
    """One row of `torch.cuda.memory_stats()`."""

    def __init__(self) -> None:
        self.current = self.peak = self.allocated = self.freed = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        if self.current > self.peak:
            self.peak = self.current

    def subtract(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


class Loan:
    """A storage's memory, lent to the card until this is dropped."""

    __slots__ = ("_memory", "region")

    def __init__(self, memory: "DeviceMemory", region: tuple[int, int]) -> None:
        self._memory, self.region = memory, region

    def __del__(self) -> None:
        self._memory.take_back(*self.region)


class DeviceMemory:
    def __init__(self, gpu: EmulatedGpu) -> None:
        self._gpu = gpu
        self._bytes, self._requested, self._blocks = _Statistic(), _Statistic(), _Statistic()
        self._refusals = 0
        self._turn = threading.RLock()  # the garbage collector may drop a loan while this thread makes one
        self.fraction = 1.0

    def lend(self, address: int, size: int) -> Loan:
        """Count this memory as the card's. Raises OutOfMemoryError."""
        if size:
            with self._turn:
                self.require(size)
                self._gpu.runtime.lend(address, size)
                self._bytes.add(_rounded(size))
                self._requested.add(size)
                self._blocks.add(1)
        return Loan(self, (address, size))

    def take_back(self, address: int, size: int) -> None:
        if size:
            with self._turn:
                self._gpu.runtime.take_back(address, size)
                self._bytes.subtract(_rounded(size))
                self._requested.subtract(size)
                self._blocks.subtract(1)

    def require(self, size: int) -> None:
        """Refuse a size that does not fit, in the words of c10/cuda/CUDACachingAllocator.cpp."""
        (free, total), held = self.free_and_total(), self._bytes.current
        if _rounded(size) > min(free, self.fraction * total - held):
            self._refusals += 1
            allowed = f"{_spelt(int(self.fraction * total))} allowed; " * (self.fraction < 1)
            raise torch.cuda.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {_spelt(_rounded(size))}. GPU 0 has a total capacity of "
                f"{_spelt(total)} of which {_spelt(free)} is free. {allowed}Of the allocated memory {_spelt(held)} is "
                "allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
            )

    def free_and_total(self, device: Any = None) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._gpu.runtime.hip.hipMemGetInfo(ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def set_fraction(self, fraction: float, device: Any = None) -> None:
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self.fraction = fraction

    def statistics(self, device: Any = None) -> dict[str, int]:
        """The figures of `torch.cuda.memory_stats()`. Those of the cache's pools read 0."""
        rows = dict.fromkeys(_NAMES_OF_BYTES, self._bytes) | dict.fromkeys(_NAMES_OF_BLOCKS, self._blocks)
        rows["requested_bytes"] = self._requested
        flat = {f"{name}.all.{key}": value for name, row in rows.items() for key, value in vars(row).items()}
        return collections.defaultdict(int, flat, num_ooms=self._refusals, num_alloc_retries=0)

    def reset_peaks(self, device: Any = None) -> None:
        for row in (self._bytes, self._requested, self._blocks):
            row.peak = row.current

    def reset_totals(self, device: Any = None) -> None:
        self._refusals = 0
        for row in (self._bytes, self._requested, self._blocks):
            row.allocated = row.freed = 0


def _rounded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _spelt(size: int) -> str:
    """Spell a size as format_size does, in c10/core/Allocator.h."""
    units = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))
    return next((f"{size / unit:.2f} {name}" for unit, name in units if size > unit), f"{size} bytes")
