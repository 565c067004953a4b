"""Restates a product of strided tensors as BLAS takes it: column-major matrices, each perhaps transposed.

The choices are torch's, since they decide which kernel runs: ATen/native/cuda/cuBlasCommonArgs.h for one matrix, and
Blas.cpp beside it for a batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_NO_TRANSPOSE, _TRANSPOSE = 111, 112  # in hipBLASLt and rocBLAS alike


@dataclass(frozen=True)
class Matrix:
    tensor: Tensor
    transposed: bool
    leading: int  # elements from one stored column to the next
    batch_stride: int = 0

    @property
    def operation(self) -> int:
        return _TRANSPOSE if self.transposed else _NO_TRANSPOSE


@dataclass(frozen=True)
class Gemm:
    """c = alpha a b + beta c, where c has m rows and n columns. `c.tensor` may be a copy of the result asked for."""

    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    c: Matrix
    alpha: float
    beta: float
    batch: int = 1


def as_matrix(tensor: Tensor, transposed: bool) -> Matrix:
    """Describe `tensor` to BLAS. It is the matrix as it enters the product, stored by rows if `transposed`."""
    rows, columns = tensor.shape[-2:]
    length, count = (columns, rows) if transposed else (rows, columns)
    # The stride over a single column is arbitrary, yet BLAS checks it (ATen/cuda/CUDABlas.cpp).
    leading = tensor.stride(-2 if transposed else -1) if count > 1 else max(length, 1)
    return Matrix(tensor, transposed, leading, tensor.stride(0) if tensor.dim() == 3 else 0)


def is_by_columns(tensor: Tensor) -> bool:
    return tensor.stride(-2) == 1 and tensor.stride(-1) >= max(1, tensor.shape[-2])


def is_by_rows(tensor: Tensor) -> bool:
    return is_by_columns(tensor.mT)


def _usable(tensor: Tensor) -> tuple[Tensor, bool]:
    """The matrix, or a copy if BLAS cannot address it, and whether that is stored by rows."""
    if tensor.is_contiguous():
        return tensor, True
    if tensor.mT.is_contiguous() or is_by_columns(tensor):
        return tensor, False
    return (tensor if is_by_rows(tensor) else tensor.contiguous()), True


def single(left: Tensor, right: Tensor, result: Tensor, alpha: float, beta: float) -> Gemm:
    (left, left_by_rows), (right, right_by_rows), (result, result_by_rows) = map(_usable, (left, right, result))
    if result_by_rows:  # BLAS writes columns, so it is asked for the transposed product
        a, b = as_matrix(right.mT, not right_by_rows), as_matrix(left.mT, not left_by_rows)
    else:
        a, b = as_matrix(left, left_by_rows), as_matrix(right, right_by_rows)
    c = as_matrix(result.mT if result_by_rows else result, False)
    return Gemm(c.tensor.shape[0], c.tensor.shape[1], left.shape[1], a, b, c, alpha, beta)


def batched(left: Tensor, right: Tensor, result: Tensor, alpha: float, beta: float) -> Gemm:
    def fits(matrices: Tensor) -> bool:
        return is_by_columns(matrices) or (matrices.stride(1) == 1 and matrices.shape[2] == 1)

    swapped = not fits(result) and fits(result.mT)
    if not swapped and not fits(result):
        result = result.mT.clone(memory_format=torch.contiguous_format).mT

    def operand(matrices: Tensor) -> Matrix:
        seen = matrices.mT if swapped else matrices
        if is_by_columns(seen) or is_by_rows(seen):
            return as_matrix(seen, not is_by_columns(seen))
        if not matrices.is_contiguous() or 0 in matrices.stride()[1:]:
            matrices = matrices.clone(memory_format=torch.contiguous_format)
        return as_matrix(matrices.mT if swapped else matrices, not swapped)

    a, b = (operand(right), operand(left)) if swapped else (operand(left), operand(right))
    c = as_matrix(result.mT if swapped else result, False)
    return Gemm(c.tensor.shape[1], c.tensor.shape[2], left.shape[2], a, b, c, alpha, beta, len(result))


def deliver(gemm: Gemm, result: Tensor) -> None:
    """Copy the answer to `result`, if BLAS could not write there itself."""
    written = gemm.c.tensor
    if written.data_ptr() != result.data_ptr():
        result.copy_(written.mT if result.dim() == 2 else written)
