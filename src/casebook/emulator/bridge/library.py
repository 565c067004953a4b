"""Calls into a ROCm library, with tensors for its pointers."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.placement import place
from casebook.emulator.gpu import EmulatedGpu
from casebook.worker.oracle import UNWRITTEN

INT_MAX = 2**31 - 1


def allocate(shape: Sequence[int], dtype: torch.dtype, memory_format: Any = torch.contiguous_format) -> Tensor:
    """A tensor on the device, for a route. It is refused before any kernel runs if the card has no room for it."""
    place(tensor := torch.empty(shape, dtype=dtype, device="cpu", memory_format=memory_format))
    return tensor


def unwritten(shape: Sequence[int], dtype: torch.dtype, memory_format: Any = torch.contiguous_format) -> Tensor:
    """A tensor for a library to fill, in which anything that it leaves out will show."""
    return allocate(shape, dtype, memory_format).fill_(int(UNWRITTEN))


def are_dense(dtypes: Sequence[torch.dtype], *tensors: Tensor) -> bool:
    """Whether these are ordinary tensors with memory of their own, all of one of these types."""
    return tensors[0].dtype in dtypes and all(
        tensor.dtype == tensors[0].dtype and tensor.layout == torch.strided and not tensor.is_nested
        for tensor in tensors
    )


def _as_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int) and abs(argument) > INT_MAX:  # ctypes would drop the high bits
        raise RuntimeError(f"an argument of a ROCm library must be less than {INT_MAX} but got {argument}")
    return argument


class Library:
    """Loaded on first use. A Python int is passed as a C int, and a tensor as its address."""

    name: str  # as its makers write it

    def __init__(self, gpu: EmulatedGpu) -> None:
        self.gpu = gpu
        # `with library.descriptors:` destroys those made inside it. The bridge makes one call at a time.
        self.descriptors = contextlib.ExitStack()

    def failure(self, function: str, status: int) -> str:
        """What torch says of this status."""
        raise NotImplementedError

    def status_of(self, function: str, *arguments: Any, lending: Sequence[Tensor] = ()) -> int:
        """Make a call and give its status. `lending` has the tensors that it reaches indirectly."""
        storages = [value.untyped_storage() for value in (*arguments, *lending) if isinstance(value, Tensor)]
        regions = {(storage.data_ptr(), storage.nbytes()) for storage in storages if storage.nbytes()}
        entry = getattr(self.gpu.library(self.name.lower()), function, None)
        if entry is None:
            raise self.gpu.activity.lacks(f"{function}, which this build of {self.name} does not have")
        with self.gpu.using(sorted(regions)):
            return int(entry(*map(_as_c, arguments)))

    def call(self, function: str, *arguments: Any, lending: Sequence[Tensor] = ()) -> None:
        if status := self.status_of(function, *arguments, lending=lending):
            raise RuntimeError(self.failure(function, status))

    def create(self, function: str, *arguments: Any) -> ctypes.c_void_p:
        made = ctypes.c_void_p()
        self.call(function, ctypes.byref(made), *arguments)
        return made

    def size(self, function: str, *arguments: Any) -> int:
        """The answer of a function whose last argument receives a size."""
        answer = ctypes.c_size_t()
        self.call(function, *arguments, ctypes.byref(answer))
        return answer.value

    def descriptor(self, create: str, *arguments: Any) -> ctypes.c_void_p:
        made = self.create(create, *arguments)
        self.descriptors.callback(self.status_of, create.replace("Create", "Destroy"), made)
        return made
