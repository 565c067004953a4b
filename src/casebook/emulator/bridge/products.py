"""Routes ATen's products to hipBLASLt or rocBLAS, by the rules of torch's ATen/native/cuda/Blas.cpp."""

import functools
import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_expandable_to

from casebook.emulator.bridge import gemm
from casebook.emulator.bridge.gemm import Gemm
from casebook.emulator.bridge.hipblaslt import Epilogue, HipBlasLt
from casebook.emulator.bridge.library import allocate, are_dense, unwritten
from casebook.emulator.bridge.mode import Route
from casebook.emulator.bridge.placement import written_from_device
from casebook.emulator.bridge.preferences import Preferences
from casebook.emulator.bridge.rocblas import LETTERS, RocBlas
from casebook.worker.emulators import IN_PLACE_OF
from casebook.worker.oracle import UNWRITTEN, product_reference

_NARROW = (torch.float16, torch.bfloat16)
_TYPES = (torch.float64, torch.float32, *_NARROW)
_MATRICES, _BATCHES, _MATRIX_AND_VECTOR = (2, 2), (3, 3), (2, 1)  # the ranks of a product's two operands
_OPERATORS = {("mm", "addmm"): _MATRICES, ("bmm", "baddbmm"): _BATCHES, ("mv", "addmv"): _MATRIX_AND_VECTOR}


def _is_for_a_reference() -> bool:
    """Whether the book's oracle asked for this product. Its reference must not depend on what it judges."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != product_reference.__name__:  # a reproducer carries a copy of it
        frame = frame.f_back
    return frame is not None


@functools.cache
def _outer_products() -> Any:
    """Torch's function for them, where this torch has one and Triton is installed."""
    try:
        return importlib.import_module("torch._native.ops.bmm_outer_product.triton_kernels").bmm_outer_product
    except ImportError:
        return None


def _result(addend: Tensor | None, left: Tensor, right: Tensor, out: Tensor | None, dtype: torch.dtype) -> Any:
    """Where the product goes, or None if it is empty, invalid or of a type that is not sent on."""
    shared = (*left.shape[:-2], left.shape[-1])  # the batch, if there is one, and the axis that is summed
    if right.shape[: len(shared)] != shared:
        return None
    shape = [*left.shape[:-1], *right.shape[len(shared) :]]
    others = [tensor for tensor in (addend, out) if tensor is not None]
    if not are_dense(_TYPES, left, right) or (others and not are_dense([dtype], *others)):
        return None
    if 0 in (left.numel(), right.numel()) or (dtype == torch.float64 and _is_for_a_reference()):
        return None
    if addend is not None and (
        not is_expandable_to(addend.shape, shape) or (out is addend and list(out.shape) != shape)
    ):
        return None
    if out is None:
        return allocate(shape, dtype)
    if list(out.shape) != shape:
        written_from_device(out.resize_(shape))
    overlaps_itself = any(step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True))
    return None if overlaps_itself else out


def _prime(result: Tensor, addend: Tensor | None, beta: float, operands: Sequence[Tensor]) -> None:
    """Give the result what BLAS will add to, or else a value that shows where it wrote nothing."""
    if addend is not None and beta != 0:
        if result is not addend:
            result.copy_(addend)
    elif not any(result.untyped_storage() is operand.untyped_storage() for operand in operands):
        result.fill_(UNWRITTEN)


class Products:
    def __init__(self, rocblas: RocBlas, preferences: Preferences) -> None:
        self._activity, self._preferences = rocblas.gpu.activity, preferences
        self._rocblas, self._hipblaslt = rocblas, HipBlasLt(rocblas.gpu)

    def routes(self) -> dict[str, Route]:
        routes: dict[str, Route] = {"dot": self._dot, "vdot": self._dot}
        routes["_addmm_activation"] = routes["_addmm_activation.out"] = self._addmm_activation
        for (plain, adding), ranks in _OPERATORS.items():
            routes[plain] = routes[f"{plain}.out"] = functools.partial(self._product, plain, ranks, None, beta=0)
            routes[adding] = routes[f"{adding}.out"] = functools.partial(self._product, adding, ranks)
            routes[f"{adding}_"] = functools.partial(self._in_place, routes[adding])
            for operator in (plain, adding) if ranks != _MATRIX_AND_VECTOR else ():
                for overload in ("dtype", "dtype_out"):
                    routes[f"{operator}.{overload}"] = functools.partial(self._to_type, operator, routes[operator])
        routes["bmm"] = functools.partial(self._bmm, routes["bmm"])
        return routes

    def _bmm(self, route: Route, left: Tensor, right: Tensor) -> Any:
        """Send a batched product on. From 2.13, torch gives a batch of outer products to a Triton kernel of its own."""
        fits = left.dim() == right.dim() == 3 and left.shape[2] == right.shape[1] == 1 and len(left) == len(right)
        if not (fits and are_dense(_TYPES, left, right) and left.numel() and right.numel() and _outer_products()):
            return route(left, right)
        with self._rocblas.gpu.using(()):
            result = _outer_products()(left, right)
        self._activity.ran_on_amd("bmm", "Triton")
        return result

    def _to_type(self, operator: str, route: Route, *arguments: Any, **options: Any) -> Tensor:
        """A product with `out_dtype`. The CPU has no such kernel, so its checks are made here."""
        *addend, left, right, dtype = arguments
        if dtype != left.dtype and not (dtype == torch.float32 and left.dtype in _NARROW):
            raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        if left.dtype != right.dtype:
            raise RuntimeError("input dtypes must be the same")
        addend = [tensor.to(dtype) for tensor in addend]
        result = route(*addend, left, right, **options, dtype=dtype)
        if result is NotImplemented:
            result = getattr(torch, operator)(*addend, left.to(dtype), right.to(dtype), **options)
            self._activity.ran_on_cpu(operator)
        return result

    @staticmethod
    def _in_place(route: Route, target: Tensor, *operands: Tensor, **scales: float) -> Any:
        return route(target, *operands, **scales, out=target)

    def _multiply(self, operator: str, product: Gemm) -> None:
        # torch gives hipBLASLt no float64.
        is_preferred = product.a.tensor.dtype != torch.float64 and self._preferences.hipblaslt_for_products
        if is_preferred and self._has_hipblaslt and self._hipblaslt.multiply(product):
            self._activity.ran_on_amd(operator, self._hipblaslt.name)
            return
        self._rocblas.multiply(product)
        is_substitute = is_preferred and not self._has_hipblaslt
        self._activity.ran_on_amd(operator, self._rocblas.name + f"{IN_PLACE_OF}{self._hipblaslt.name}" * is_substitute)

    @functools.cached_property
    def _has_hipblaslt(self) -> bool:
        """Whether this build has its kernels. Where it has only rocBLAS's, those run instead."""
        gpu = self._rocblas.gpu
        return gpu.has_kernels("hipblaslt") or not gpu.has_kernels("rocblas")

    def _product(
        self,
        operator: str,
        ranks: tuple[int, int],
        addend: Tensor | None,
        left: Tensor,
        right: Tensor,
        *,
        beta: float = 1,
        alpha: float = 1,
        out: Tensor | None = None,
        dtype: torch.dtype | None = None,
        epilogue: Epilogue = Epilogue.BIAS,
    ) -> Any:
        result = _result(addend, left, right, out, dtype or left.dtype) if (left.dim(), right.dim()) == ranks else None
        if result is None:
            return NotImplemented

        is_bias = addend is not None and addend.shape == right.shape[1:] and addend.is_contiguous() and beta == 1
        fuses = ranks == _MATRICES and is_bias and result.is_contiguous() and min(right.shape) > 1
        fuses = fuses and result.dtype == left.dtype != torch.float64
        if fuses and self._preferences.hipblaslt_for_bias and self._has_hipblaslt:
            _prime(result, None, 0, (left, right, addend))
            if self._hipblaslt.multiply(gemm.single(left, right, result, alpha, 0), addend, epilogue):
                self._activity.ran_on_amd(operator, self._hipblaslt.name)
                return result

        _prime(result, addend, beta, (left, right))
        if ranks == _MATRIX_AND_VECTOR:
            self._multiply_vector(operator, left, right, result, alpha, beta)
            return result
        product = (gemm.single if ranks == _MATRICES else gemm.batched)(left, right, result, alpha, beta)
        self._multiply(operator, product)
        gemm.deliver(product, result)
        if epilogue == Epilogue.RELU_BIAS:
            self._activity.ran_on_cpu("relu")
            result.relu_()
        elif epilogue == Epilogue.GELU_BIAS:
            self._activity.ran_on_cpu("gelu")
            torch.ops.aten.gelu_(result, approximate="tanh")
        return result

    def _addmm_activation(self, *operands: Tensor, use_gelu: bool = False, **options: Any) -> Any:
        epilogue = Epilogue.GELU_BIAS if use_gelu else Epilogue.RELU_BIAS
        return self._product("_addmm_activation", _MATRICES, *operands, **options, epilogue=epilogue)

    def _multiply_vector(
        self, operator: str, matrix: Tensor, vector: Tensor, result: Tensor, alpha: float, beta: float
    ) -> None:
        vector = vector if vector.stride(0) else vector.contiguous()
        by_rows = not gemm.is_by_columns(matrix)
        if by_rows and not gemm.is_by_rows(matrix):
            matrix = matrix.contiguous()
        if matrix.dtype in LETTERS:
            self._rocblas.multiply_vector(gemm.as_matrix(matrix, by_rows), vector, result, alpha, beta)
            self._activity.ran_on_amd(operator, self._rocblas.name)
            return
        # BLAS has no such routine for the narrow types, so both vectors become matrices of one row.
        alpha, beta = torch.tensor([alpha, beta], dtype=matrix.dtype, device="cpu").tolist()
        row, answer = (gemm.as_matrix(values[None], False) for values in (vector, result))
        transpose = gemm.as_matrix(matrix.mT, not by_rows)
        self._multiply(operator, Gemm(1, len(result), len(vector), row, transpose, answer, alpha, beta))

    def _dot(self, left: Tensor, right: Tensor) -> Any:
        if not are_dense(_TYPES, left, right) or left.dim() != 1 or left.shape != right.shape or not len(left):
            return NotImplemented
        result = unwritten((), left.dtype)
        self._rocblas.dot(left, right, result)
        self._activity.ran_on_amd("dot", self._rocblas.name)
        return result
