"""Products through hipBLASLt, called as in torch's ATen/cuda/CUDABlas.cpp."""

import contextlib
import ctypes
import enum
import functools
import os
import warnings
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.gemm import Gemm, Matrix
from casebook.emulator.bridge.library import Library

# From hipblaslt.h, hipblas-common.h and hip/library_types.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 2, 6
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = range(4)
_BATCH_COUNT, _BATCH_STRIDE = range(2)
_MAX_WORKSPACE_BYTES = 1
_HEURISTIC_RESULT_BYTES = 256  # room to spare; it begins with the algorithm
_NOT_SUPPORTED = 7
_STATUSES = (
    *("SUCCESS", "NOT_INITIALIZED", "ALLOC_FAILED", "INVALID_VALUE", "MAPPING_ERROR", "EXECUTION_FAILED"),
    *("INTERNAL_ERROR", "NOT_SUPPORTED", "ARCH_MISMATCH"),
)
_WORKSPACE_KIB = 76 * 1024  # ATen/cuda/CublasHandlePool.cpp


class Epilogue(enum.IntEnum):
    BIAS = 4
    RELU_BIAS = 6
    GELU_BIAS = 36


def _status_name(status: int) -> str:
    return f"HIPBLAS_STATUS_{_STATUSES[status]}" if 0 <= status < len(_STATUSES) else f"status {status}"


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    with contextlib.suppress(AssertionError, AttributeError):  # before torch 2.9
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


class HipBlasLt(Library):
    name = "hipBLASLt"

    def failure(self, function: str, status: int) -> str:
        return f"CUDA error: {_status_name(status)} when calling `{function}`"

    @functools.cached_property
    def _handle(self) -> c_void_p:
        return self.create("hipblasLtCreate")

    @functools.cached_property
    def _workspace(self) -> tuple[c_void_p, c_size_t]:
        asked = os.environ.get("CUBLASLT_WORKSPACE_SIZE") or os.environ.get("HIPBLASLT_WORKSPACE_SIZE") or ""
        size = 1024 * (int(asked) if asked.isdecimal() else _WORKSPACE_KIB)
        return c_void_p(self.gpu.allocate(size) if size else None), c_size_t(size)

    def multiply(self, gemm: Gemm, bias: Tensor | None = None, epilogue: Epilogue = Epilogue.BIAS) -> bool:
        """Whether it did the product. If not it warns, and torch then tries another way."""
        dtype = gemm.a.tensor.dtype
        compute = _COMPUTE_32F_FAST_TF32 if dtype == torch.float32 and _allows_tf32() else _COMPUTE_32F
        with self.descriptors:
            product = self.descriptor("hipblasLtMatmulDescCreate", compute, _TYPES[torch.float32])
            self._set("MatmulDesc", product, _TRANSA, c_int(gemm.a.operation))
            self._set("MatmulDesc", product, _TRANSB, c_int(gemm.b.operation))
            if bias is not None:
                self._set("MatmulDesc", product, _EPILOGUE, c_int(epilogue))
                self._set("MatmulDesc", product, _BIAS_POINTER, c_void_p(bias.data_ptr()))
            a = self._layout(gemm.a, gemm.m, gemm.k, gemm.batch)
            b = self._layout(gemm.b, gemm.k, gemm.n, gemm.batch)
            c = self._layout(gemm.c, gemm.m, gemm.n, gemm.batch)
            preference = self.descriptor("hipblasLtMatmulPreferenceCreate")
            self._set("MatmulPreference", preference, _MAX_WORKSPACE_BYTES, self._workspace[1])

            best, found = ctypes.create_string_buffer(_HEURISTIC_RESULT_BYTES), c_int()
            problem = self._handle, product, a, b, c, c
            self.call("hipblasLtMatmulAlgoGetHeuristic", *problem, preference, 1, best, byref(found))
            status = _NOT_SUPPORTED
            if found.value:
                status = self.status_of(
                    "hipblasLtMatmul",
                    *(self._handle, product, byref(c_float(gemm.alpha)), gemm.a.tensor, a, gemm.b.tensor, b),
                    *(byref(c_float(gemm.beta)), gemm.c.tensor, c, gemm.c.tensor, c, best, *self._workspace, None),
                    lending=[] if bias is None else [bias],
                )
        if status:
            shape = f"m {gemm.m} n {gemm.n} k {gemm.k}"
            warnings.warn(
                f"{_status_name(status)} from hipblasLtMatmul with {shape}; trying another way.", stacklevel=1
            )
        return not status

    def _set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"hipblasLt{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def _layout(self, matrix: Matrix, rows: int, columns: int, batch: int) -> c_void_p:
        stored = map(c_uint64, (columns, rows) if matrix.transposed else (rows, columns))
        arguments = _TYPES[matrix.tensor.dtype], *stored, c_int64(matrix.leading)
        layout = self.descriptor("hipblasLtMatrixLayoutCreate", *arguments)
        if batch > 1:
            self._set("MatrixLayout", layout, _BATCH_COUNT, c_int(batch))
            self._set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(matrix.batch_stride))
        return layout
