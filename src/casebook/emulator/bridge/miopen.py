"""MIOpen's handle and tensor descriptors, as in torch's ATen/miopen/."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p

import torch
from torch import Tensor

from casebook.emulator.bridge.library import Library, unwritten

# From miopen.h.
TYPES = {torch.float16: 0, torch.float32: 1, torch.bfloat16: 5}


def workspace(size: int, dtype: torch.dtype) -> Tensor:
    """`size` bytes. A card's would hold leftovers; these hold a value that shows if it is read before it is written."""
    return unwritten([-(-size // dtype.itemsize)], dtype).view(torch.uint8)[:size]


class MiOpen(Library):
    name = "MIOpen"

    def failure(self, function: str, status: int) -> str:
        explain = self.gpu.library("miopen").miopenGetErrorString
        explain.restype = ctypes.c_char_p
        return str(explain(status).decode())

    @functools.cached_property
    def handle(self) -> c_void_p:
        return self.create("miopenCreate")

    def describe(self, dtype: torch.dtype, shape: Sequence[int], channels_last: bool = False) -> c_void_p:
        """A descriptor of a dense tensor."""
        rank = len(shape)
        fastest_first = [1, *range(rank - 1, 1, -1), 0] if channels_last else range(rank - 1, -1, -1)
        strides, step = [0] * rank, 1
        for axis in fastest_first:
            strides[axis], step = step, step * shape[axis]
        descriptor = self.descriptor("miopenCreateTensorDescriptor")
        sizes = c_size_t * rank
        self.call("miopenSetTensorDescriptorV2", descriptor, TYPES[dtype], rank, sizes(*shape), sizes(*strides))
        return descriptor
