"""Factors and solves through rocSOLVER and rocBLAS, with the arguments that hipBLAS and hipSOLVER pass on for torch.

Each routine takes a batch of column-major matrices, of shape (batch, rows, columns), and works in place. It makes one
call for the batch, with an array of pointers, or if `looped` one call for each matrix.

Torch sends batched LU work and triangular solves through hipBLAS, whose handle has torch's fixed workspace. Cholesky
and looped LU work goes through hipSOLVER, which has a handle of its own and sizes the workspace for each call.
"""

import functools
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_void_p, create_string_buffer
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.library import Library
from casebook.emulator.bridge.rocblas import RocBlas

LETTERS = {torch.float32: "s", torch.float64: "d"}
# From rocblas-types.h, each by whether the thing that names it holds.
_TRANSPOSED, _UPPER = {False: 111, True: 112}, {True: 121, False: 122}
_UNIT_DIAGONAL, _LEFT = {False: 131, True: 132}, {True: 141, False: 142}
_MEMORY_ERROR = 5
_ROCBLAS_OF_ROCM_7 = 5


def _pointers(matrices: Tensor) -> Tensor:
    offsets = torch.arange(len(matrices), device="cpu") * (matrices.stride(0) * matrices.element_size())
    return offsets + matrices.data_ptr()


class RocSolver(Library):
    name = "rocSOLVER"

    def __init__(self, rocblas: RocBlas) -> None:
        super().__init__(rocblas.gpu)
        self._rocblas = rocblas

    def failure(self, function: str, status: int) -> str:
        return self._rocblas.failure(function, status)

    @functools.cached_property
    def _roomy_handle(self) -> c_void_p:
        """A handle with no workspace set, so that rocBLAS allocates what each call needs."""
        return self._rocblas.create("rocblas_create_handle")

    @functools.cached_property
    def _hipblas_grows_its_workspace(self) -> bool:
        """Whether hipBLAS enlarges a workspace that is too small. It did until ROCm 7 (hipblasDemandAlloc)."""
        version = create_string_buffer(256)
        self._rocblas.call("rocblas_get_version_string", version, c_size_t(len(version)))
        return int(version.value.split(b".")[0]) < _ROCBLAS_OF_ROCM_7

    def _as_hipsolver(self, function: str, *arguments: Any, lending: Sequence[Tensor] = ()) -> None:
        self.call(function, self._roomy_handle, *arguments, lending=lending)

    def _as_hipblas(self, function: str, *arguments: Any, lending: Sequence[Tensor] = ()) -> None:
        library = self._rocblas if function.startswith("rocblas") else self
        status = library.status_of(function, self._rocblas.handle(), *arguments, lending=lending)
        if status == _MEMORY_ERROR and self._hipblas_grows_its_workspace:
            status = library.status_of(function, self._roomy_handle, *arguments, lending=lending)
        if status:
            raise RuntimeError(self.failure(function, status))

    def factor_lu(self, a: Tensor, pivots: Tensor | None, info: Tensor, looped: bool) -> None:
        name = f"rocsolver_{LETTERS[a.dtype]}getrf{'_npvt' if pivots is None else ''}"
        batch, rows, columns = a.shape
        if looped:
            for index in range(batch):
                swaps = [] if pivots is None else [pivots[index]]
                self._as_hipsolver(name, rows, columns, a[index], rows, *swaps, info[index])
        else:
            pivoting = [] if pivots is None else [pivots, c_int64(rows)]
            self._as_hipblas(f"{name}_batched", rows, columns, _pointers(a), rows, *pivoting, info, batch, lending=[a])

    def solve_lu(self, lu: Tensor, pivots: Tensor, b: Tensor, transposed: bool, looped: bool) -> None:
        name, (batch, size, columns) = f"rocsolver_{LETTERS[b.dtype]}getrs", b.shape
        sizes = _TRANSPOSED[transposed], size, columns
        if looped:
            for index in range(batch):
                self._as_hipsolver(name, *sizes, lu[index], size, pivots[index], b[index], size)
        else:
            factors = _pointers(lu), size, pivots, c_int64(size)
            self._as_hipblas(f"{name}_batched", *sizes, *factors, _pointers(b), size, batch, lending=[lu, b])

    def factor_cholesky(self, a: Tensor, upper: bool, info: Tensor) -> None:
        name, (batch, size, _) = f"rocsolver_{LETTERS[a.dtype]}potrf", a.shape
        if batch == 1:
            self._as_hipsolver(name, _UPPER[upper], size, a, size, info)
        else:
            self._as_hipsolver(f"{name}_batched", _UPPER[upper], size, _pointers(a), size, info, batch, lending=[a])

    def solve_cholesky(self, factor: Tensor, upper: bool, b: Tensor) -> None:
        """Solve from a Cholesky factor, for a batch of one."""
        _, size, columns = b.shape
        self._as_hipsolver(f"rocsolver_{LETTERS[b.dtype]}potrs", _UPPER[upper], size, columns, factor, size, b, size)

    def solve_triangular(
        self, a: Tensor, b: Tensor, *, left: bool, upper: bool, transposed: bool, unit_diagonal: bool, looped: bool
    ) -> None:
        """Solve triangular systems, with rocBLAS."""
        name, (batch, rows, columns), size = f"rocblas_{LETTERS[b.dtype]}trsm", b.shape, a.shape[1]
        form = _LEFT[left], _UPPER[upper], _TRANSPOSED[transposed], _UNIT_DIAGONAL[unit_diagonal]
        one = c_float(1) if b.dtype == torch.float32 else c_double(1)
        sizes = *form, rows, columns, byref(one)
        if looped:
            for index in range(batch):
                self._as_hipblas(name, *sizes, a[index], size, b[index], rows)
        else:
            self._as_hipblas(f"{name}_batched", *sizes, _pointers(a), size, _pointers(b), rows, batch, lending=[a, b])
