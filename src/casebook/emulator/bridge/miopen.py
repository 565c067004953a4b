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
# Its C interface gives a solver only a number. This is miopen::solver::Id::ToString, which not every build exports.
_NAME_OF_SOLVER = "_ZNK6miopen6solver2Id8ToStringB5cxx11Ev"


class _SolverId(ctypes.Structure):
    _fields_ = [("value", ctypes.c_uint64), ("is_valid", ctypes.c_bool)]


class _CppString(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char_p), ("length", c_size_t), ("short_text", ctypes.c_char * 16)]


def workspace(size: int, dtype: torch.dtype) -> Tensor:
    """A workspace of `size` bytes, filled with a value that shows if it is read before it is written."""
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

    @functools.cache  # noqa: B019 (there is one MiOpen, and each name's memory is never freed)
    def solver_name(self, number: int) -> str:
        """The name of a solver, or else its number, which MIOpen's variables take as well."""
        if not (to_string := getattr(self.gpu.library("miopen"), _NAME_OF_SOLVER, None)):
            return str(number)
        to_string(ctypes.byref(name := _CppString()), ctypes.byref(_SolverId(number, True)))
        return str(name.text.decode())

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
