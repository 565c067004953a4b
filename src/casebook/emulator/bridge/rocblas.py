"""Products through rocBLAS, with the arguments that torch's ATen/cuda/CUDABlas.cpp gives it through hipBLAS."""

import functools
import os
import re
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.gemm import Gemm, Matrix
from casebook.emulator.bridge.library import Library
from casebook.worker.torch_internals import in_backward_pass

# From rocblas-types.h.
_TYPES = {torch.float16: 150, torch.float32: 151, torch.bfloat16: 168}
# The types that have routines of their own. The narrow ones share the routines whose names end in _ex.
LETTERS = {torch.float32: "s", torch.float64: "d"}
_STANDARD_ALGORITHM = 0
_FP16_ALT_IMPL = 4
_POINTERS_TO_HOST, _POINTERS_TO_DEVICE = range(2)
# Torch reports a rocBLAS status under hipBLAS's name for it.
_STATUSES = {
    1: "NOT_INITIALIZED",
    2: "NOT_SUPPORTED",
    3: "INVALID_VALUE",
    4: "INVALID_VALUE",
    5: "ALLOC_FAILED",
    6: "INTERNAL_ERROR",
    11: "INVALID_VALUE",
}


def _workspace_bytes(target: str) -> int:
    usual = (128 if target.startswith(("gfx94", "gfx95")) else 32) << 20  # ATen/cuda/CublasHandlePool.cpp
    names = (f"{library}_WORKSPACE_CONFIG" for library in ("CUBLAS", "HIPBLAS", "ROCBLAS"))
    pieces = re.findall(r":(\d+):(\d+)", next((os.environ[name] for name in names if name in os.environ), ""))
    return sum(1024 * int(size) * int(count) for size, count in pieces) if pieces else usual


def _scale(value: float, dtype: torch.dtype) -> Any:
    return byref(c_double(value) if dtype == torch.float64 else c_float(value))


class RocBlas(Library):
    name = "rocBLAS"

    def failure(self, function: str, status: int) -> str:
        return f"CUDA error: HIPBLAS_STATUS_{_STATUSES.get(status, 'UNKNOWN')} when calling `{function}`"

    @functools.cached_property
    def _lasting_handle(self) -> c_void_p:
        handle, size = self.create("rocblas_create_handle"), _workspace_bytes(self.gpu.card.target)
        self.call("rocblas_set_workspace", handle, c_void_p(self.gpu.allocate(size) if size else None), c_size_t(size))
        return handle

    def handle(self) -> c_void_p:
        """Torch's one handle, under its present settings."""
        allows_atomics = not torch.are_deterministic_algorithms_enabled()
        self.call("rocblas_set_atomics_mode", self._lasting_handle, int(allows_atomics))
        return self._lasting_handle

    def multiply(self, gemm: Gemm) -> None:
        dtype, is_batch = gemm.a.tensor.dtype, gemm.batch > 1

        def described(matrix: Matrix) -> list[Any]:
            element_type = [] if dtype in LETTERS else [_TYPES[matrix.tensor.dtype]]
            return [matrix.tensor, *element_type, matrix.leading, *([c_int64(matrix.batch_stride)] * is_batch)]

        arguments = [self.handle(), gemm.a.operation, gemm.b.operation, gemm.m, gemm.n, gemm.k]
        arguments += [_scale(gemm.alpha, dtype), *described(gemm.a), *described(gemm.b)]
        arguments += [_scale(gemm.beta, dtype), *described(gemm.c)]
        form, count = ("gemm_strided_batched", [gemm.batch]) if is_batch else ("gemm", [])
        if dtype in LETTERS:
            self.call(f"rocblas_{LETTERS[dtype]}{form}", *arguments, *count)
            return
        flags = _FP16_ALT_IMPL if dtype == torch.float16 and in_backward_pass() else 0
        settings = _TYPES[torch.float32], _STANDARD_ALGORITHM, 0, flags
        self.call(f"rocblas_{form}_ex", *arguments, *described(gemm.c), *count, *settings)

    def multiply_vector(self, matrix: Matrix, vector: Tensor, result: Tensor, alpha: float, beta: float) -> None:
        """Multiply a matrix by a vector, in fp32 or float64."""
        stored = reversed(matrix.tensor.shape) if matrix.transposed else matrix.tensor.shape
        self.call(
            f"rocblas_{LETTERS[result.dtype]}gemv",
            *(self.handle(), matrix.operation, *stored, _scale(alpha, result.dtype), matrix.tensor, matrix.leading),
            *(vector, max(vector.stride(0), 1), _scale(beta, result.dtype), result, result.stride(0)),
        )

    def dot(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        handle, length = self.handle(), len(left)
        left_step, right_step = (1, 1) if length == 1 else (left.stride(0), right.stride(0))
        self.call("rocblas_set_pointer_mode", handle, _POINTERS_TO_DEVICE)
        try:
            if left.dtype in LETTERS:
                self.call(
                    f"rocblas_{LETTERS[left.dtype]}dot", handle, length, left, left_step, right, right_step, result
                )
            else:
                narrow = _TYPES[left.dtype]
                vectors = left, narrow, left_step, right, narrow, right_step
                self.call("rocblas_dot_ex", handle, length, *vectors, result, narrow, _TYPES[torch.float32])
        finally:
            self.status_of("rocblas_set_pointer_mode", handle, _POINTERS_TO_HOST)
