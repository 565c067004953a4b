"""Routes LU and Cholesky factors and solves, by the rules of ATen/native/cuda/linalg/BatchLinearAlgebra.cpp.

The rules are those of a torch without MAGMA. An older build gives MAGMA some of the same work.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.library import are_dense, unwritten
from casebook.emulator.bridge.mode import Route
from casebook.emulator.bridge.preferences import Preferences
from casebook.emulator.bridge.rocblas import RocBlas
from casebook.emulator.bridge.rocsolver import LETTERS, RocSolver


class _Way(enum.Enum):
    LOOPED = enum.auto()
    BATCHED = enum.auto()
    TRIANGULAR = enum.auto()


def _way_to_solve(batch: int, size: int, columns: int, transposed: bool, prefers_rocsolver: bool) -> _Way:
    if prefers_rocsolver:
        return _Way.LOOPED if batch <= 2 and size >= 64 else _Way.BATCHED
    if size == columns:
        return _Way.BATCHED if size <= 16 else _Way.TRIANGULAR
    if size <= 8:
        return _Way.BATCHED
    if size <= 64:
        if batch <= 2 and (columns <= 64 or transposed or size <= 32):
            return _Way.LOOPED
        return _Way.BATCHED if columns <= 8 else _Way.TRIANGULAR
    if size <= 128 and columns <= 2:
        return _Way.LOOPED if batch <= 2 else _Way.BATCHED
    return _Way.TRIANGULAR


def _column_major_copy(matrices: Tensor, batch_shape: Sequence[int]) -> Tensor:
    return matrices.expand(*batch_shape, -1, -1).mT.clone(memory_format=torch.contiguous_format).mT


def _flat(matrices: Tensor) -> Tensor:
    """A view with one batch axis, of column-major matrices."""
    return matrices.mT.view(-1, *matrices.mT.shape[-2:]).mT


def _is_square(a: Tensor) -> bool:
    return a.shape[-1] == a.shape[-2]


def _shared_batch(a: Tensor, b: Tensor, left: bool) -> list[int] | None:
    """The batch shape of the solution to a x = b, or to x a = b. None if the shapes do not fit."""
    if b.dim() < 2 or not _is_square(a) or a.shape[-1] != b.shape[-2 if left else -1]:
        return None
    try:
        return list(torch.broadcast_tensors(a[..., 0, 0], b[..., 0, 0])[0].shape)
    except RuntimeError:
        return None


def _row_order(pivots: Tensor) -> Tensor:
    """LAPACK's swaps, counted from 1, as the row that ends up in each place."""
    order = torch.arange(pivots.shape[1], device="cpu").repeat(len(pivots), 1)
    for row, swapped in enumerate((pivots.long() - 1).split(1, 1)):
        displaced = order[:, row : row + 1].clone()
        order[:, row : row + 1] = order.gather(1, swapped)
        order.scatter_(1, swapped, displaced)
    return order


@functools.cache
def _solve_factors_the_transpose() -> bool:
    """Whether this torch factors the transpose of a row-major matrix, which its backward formula then expects."""
    triangle = torch.tensor([[1.0, 0.5], [0.0, 1.0]], device="cpu")
    return not torch.equal(torch.ops.aten._linalg_solve_ex(triangle, triangle)[1], triangle)


class Solves:
    def __init__(self, rocblas: RocBlas, preferences: Preferences) -> None:
        self._activity, self._preferences, self._solver = rocblas.gpu.activity, preferences, RocSolver(rocblas)

    def routes(self) -> dict[str, Route]:
        return {
            "linalg_lu_factor_ex": self._lu_factor,
            "linalg_lu_solve": self._lu_solve,
            "_linalg_solve_ex": self._solve,
            "linalg_inv_ex": self._inverse,
            "linalg_cholesky_ex": self._cholesky,
            "cholesky_solve": self._cholesky_solve,
            "linalg_solve_triangular": self._solve_triangular,
        }

    def _takes(self, a: Tensor, *others: Tensor) -> bool:
        usable = are_dense(list(LETTERS), a, *others) and all(tensor.numel() for tensor in (a, *others))
        return usable and a.dim() >= 2 and not self._preferences.magma_for_solves

    def _lu_factor(self, a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
        if not self._takes(a):
            return NotImplemented
        lu, pivots, info = self._factor("linalg_lu_factor_ex", a, pivot)
        if check_errors:
            torch._linalg_check_errors(info, "torch.linalg.lu_factor_ex", is_matrix=a.dim() == 2)
        return lu, pivots, info

    def _lu_solve(self, lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Any:
        if not self._takes(lu, b) or _shared_batch(lu, b, left) is None:
            return NotImplemented
        if pivots.dtype != torch.int32 or pivots.shape != lu.shape[:-1]:
            return NotImplemented
        return self._substitute("linalg_lu_solve", lu, pivots, b, left, adjoint)

    def _solve(self, a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
        is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
        columns = b.unsqueeze(-1) if is_vector else b
        if not self._takes(a, b) or _shared_batch(a, columns, left) is None or (is_vector and not left):
            return NotImplemented
        solution, *factors = self._factor_and_substitute("_linalg_solve_ex", a, columns, left)
        if check_errors:
            torch._linalg_check_errors(factors[-1], "torch.linalg.solve_ex", is_matrix=a.dim() == 2)
        return solution.squeeze(-1) if is_vector else solution, *factors

    def _inverse(self, a: Tensor, *, check_errors: bool = False) -> Any:
        if not self._takes(a) or not _is_square(a):
            return NotImplemented
        identity = torch.eye(a.shape[-1], dtype=a.dtype, device="cpu")
        inverse, _, _, info = self._factor_and_substitute("linalg_inv_ex", a, identity, left=True)
        if check_errors:
            torch._linalg_check_errors(info, "linalg.inv_ex", is_matrix=a.dim() == 2)
        return inverse, info

    def _cholesky(self, a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
        if not self._takes(a) or not _is_square(a):
            return NotImplemented
        factor, info = _column_major_copy(a, a.shape[:-2]), unwritten(a.shape[:-2], torch.int32)
        self._solver.factor_cholesky(_flat(factor), upper, info)
        self._activity.ran_on_amd("linalg_cholesky_ex", self._solver.name)
        if check_errors:
            torch._linalg_check_errors(info, "linalg.cholesky_ex", is_matrix=a.dim() == 2)
        return factor.triu_() if upper else factor.tril_(), info

    def _cholesky_solve(self, b: Tensor, factor: Tensor, upper: bool = False) -> Any:
        batch_shape = _shared_batch(factor, b, left=True) if self._takes(factor, b) else None
        if batch_shape is None:
            return NotImplemented
        solution = _column_major_copy(b, batch_shape)
        if math.prod(batch_shape) == 1:
            self._solver.solve_cholesky(_flat(_column_major_copy(factor, batch_shape)), upper, _flat(solution))
            self._activity.ran_on_amd("cholesky_solve", self._solver.name)
        else:
            lower = factor.mT if upper else factor
            self._divide(solution, lower, upper=False)
            self._divide(solution, lower.mT, upper=True)
            self._activity.ran_on_amd("cholesky_solve", RocBlas.name)
        return solution

    def _solve_triangular(
        self, a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
    ) -> Any:
        batch_shape = _shared_batch(a, b, left) if self._takes(a, b) else None
        if batch_shape is None:
            return NotImplemented
        solution = _column_major_copy(b, batch_shape)
        self._divide(solution, a, upper, left, unitriangular)
        self._activity.ran_on_amd("linalg_solve_triangular", RocBlas.name)
        return solution

    def _factor(self, operator: str, a: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        *batch_shape, rows, columns = a.shape
        lu, info = _column_major_copy(a, batch_shape), unwritten(batch_shape, torch.int32)
        # Valid pivots, so that a solve after a factorisation that skipped some stays inside its matrix.
        pivots = torch.arange(1, min(rows, columns) + 1, dtype=torch.int32, device="cpu").repeat(*batch_shape, 1)
        looped = rows != columns or info.numel() == 1 or rows >= 512
        self._solver.factor_lu(_flat(lu), pivots.view(info.numel(), -1) if pivot else None, info.view(-1), looped)
        self._activity.ran_on_amd(operator, self._solver.name)
        return lu, pivots, info

    def _factor_and_substitute(self, operator: str, a: Tensor, b: Tensor, left: bool) -> tuple[Tensor, ...]:
        transposed = a.is_contiguous() and _solve_factors_the_transpose()
        lu, pivots, info = self._factor(operator, a.mT if transposed else a)
        return self._substitute(None, lu, pivots, b, left, transposed), lu, pivots, info

    def _substitute(
        self, operator: str | None, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, transposed: bool
    ) -> Tensor:
        """`operator` is None if the call is in the tally already."""
        if not left:  # x a = b is the transpose of a' x' = b'
            return self._substitute(operator, lu, pivots, b.mT, True, not transposed).mT
        batch_shape = _shared_batch(lu, b, left=True) or []
        solution = _column_major_copy(b, batch_shape)
        if list(lu.shape[:-2]) != batch_shape or not lu.mT.is_contiguous():
            lu = _column_major_copy(lu, batch_shape)
        x, lu = _flat(solution), _flat(lu)
        pivots = pivots.expand(*batch_shape, -1).contiguous().view(len(x), -1)

        way = _way_to_solve(len(x), x.shape[1], x.shape[2], transposed, self._preferences.rocsolver_for_solves)
        if way != _Way.TRIANGULAR:
            self._solver.solve_lu(lu, pivots, x, transposed, looped=way == _Way.LOOPED)
        elif transposed:
            self._divide(x, lu.mT, upper=False)
            self._divide(x, lu.mT, upper=True, unit_diagonal=True)
            x.scatter_(1, _row_order(pivots)[..., None].expand_as(x), x.clone())
        else:
            x.copy_(x.gather(1, _row_order(pivots)[..., None].expand_as(x)))
            self._divide(x, lu, upper=False, unit_diagonal=True)
            self._divide(x, lu, upper=True)
        if operator:
            self._activity.ran_on_amd(operator, RocBlas.name if way == _Way.TRIANGULAR else self._solver.name)
        return solution

    def _divide(self, b: Tensor, triangle: Tensor, upper: bool, left: bool = True, unit_diagonal: bool = False) -> None:
        """Overwrite the column-major `b` with its solution."""
        triangle = triangle.expand(*b.shape[:-2], -1, -1)
        transposed = triangle.is_contiguous() and not triangle.mT.is_contiguous()
        stored = triangle.mT if transposed else triangle.mT.contiguous().mT
        self._solver.solve_triangular(
            _flat(stored),
            _flat(b),
            left=left,
            upper=upper != transposed,
            transposed=transposed,
            unit_diagonal=unit_diagonal,
            looped=len(_flat(b)) <= 8 and stored.shape[-1] >= 64,
        )
