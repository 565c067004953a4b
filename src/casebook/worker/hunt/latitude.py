"""Finds the values of an output that differ from the reference and are right all the same."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch

from casebook.worker.hunt.allowance import BICUBIC, Allowance
from casebook.worker.hunt.axes import is_attention_backward
from casebook.worker.hunt.call import Call, Outputs
from casebook.worker.hunt.reference import evaluate, is_inexact

# The argument that is factored or inverted.
_MATRICES = {
    "_linalg_(slog)?det|linalg_inv_ex|_linalg_solve_ex|triangular_solve": "A",
    "linalg_cholesky_ex|linalg_solve_triangular|cholesky_inverse": "self",
    "cholesky_solve": "input2",
    "linalg_lu_solve": "LU",
}
_SINGULAR_FROM = 0.03  # the condition number times eps, past which an error is no longer in step with its cause
_GRID_SAMPLER = re.compile(r"\w*grid_sampler\w*")
_RANDOM_SHIFTS = 4


def why_left_open(family: str) -> str:
    """For an operator whose values may have no one right answer, the reason to give when many had none."""
    if _GRID_SAMPLER.fullmatch(family):
        return "in this type, rounding decides which pixel it reads"
    if is_attention_backward(family):
        return "kernels differ on the gradient of a row that is masked throughout"
    return "its matrix is singular, or too near it for its type" if _matrix_name(family) else ""


def is_right_too(copies: Call, key: str, got: Any, expected: Outputs, allowance: Allowance) -> Any:
    """A mask over `got`, or None if the operator has one right answer. `copies` is the call in float64."""
    wanted = expected[key].reshape(got.shape).to(got.device)
    is_index = key == "result[1]" or copies.family in ("argmax", "argmin")
    if is_index and (picked := _picked_values(copies, got)) is not None:
        right = _picked_values(copies, wanted)
        return (picked == right) | right.isnan()
    if copies.family in ("_euclidean_dist", "_cdist_forward") and copies.get("p") in (None, 2):
        # It is the root of |x|^2 + |y|^2 - 2xy, and near zero a root magnifies what that sum rounds away.
        first, second = (copies.get(name).square().sum(-1).to(got.device) for name in ("x1", "x2"))
        rounding = allowance.relative / 32 * (first[..., :, None] + second[..., None, :])
        return (got * got.abs() - wanted.square()).abs() <= rounding
    if _GRID_SAMPLER.fullmatch(copies.family):
        reach = 2 * _reach_of_rounded_positions(copies, key, wanted, allowance.eps)
        if key == "result[1]" and copies.get("interpolation_mode") == BICUBIC:
            reach = reach + allowance.eps * _terms_of_cubic_slopes(copies).to(got.device)
        return (got - wanted).abs() <= reach
    if name := _matrix_name(copies.family):
        return _has_no_answer(copies, copies.arguments[name], got, wanted, allowance.eps)
    return None


def _picked_values(call: Call, indices: Any) -> Any:
    """What a result of indices points at, where equal values make several answers right. Otherwise None."""
    source = call.tensors()[0][1] if call.tensors() else None
    if source is None or indices.dtype != torch.int64 or not source.numel():
        return None
    pooled = re.search(r"max_pool(\d)d", call.family)
    if pooled:
        flat, where, dim = source.flatten(-int(pooled[1])), indices.flatten(-int(pooled[1])), -1
    elif re.fullmatch("argmax|argmin|max|min|sort|topk|kthvalue|(nan)?median|cummax|cummin", call.family):
        dim = call.get("dim")
        flat, dim = (source.flatten(), 0) if dim is None or not source.dim() else (source, dim)
        where = indices.reshape(-1) if flat.dim() == 1 else indices
        where = where.unsqueeze(dim) if where.dim() < flat.dim() else where
    else:
        return None
    inside = where.clamp(0, flat.shape[dim] - 1)
    return flat.gather(dim, inside).double().masked_fill(inside != where, float("inf")).reshape(indices.shape)


def _reach_of_rounded_positions(copies: Call, key: str, wanted: Any, eps: float) -> Any:
    """How far each value moves when the grid does, by what a kernel loses in turning it into pixels."""
    grid, draws = copies.arguments["grid"], torch.Generator().manual_seed(0)
    corners = [grid.new_tensor(signs) for signs in itertools.product((-1, 1), repeat=grid.shape[-1])]
    scattered = [torch.randint(2, grid.shape, generator=draws).to(grid) * 2 - 1 for _ in range(_RANDOM_SHIFTS)]
    reach = torch.zeros_like(wanted)
    for signs in [*corners, *(2 * corner for corner in corners), *scattered]:
        moved = evaluate(copies.replace({"grid": grid + signs * eps * (1 + grid.abs())}))[key]
        reach = torch.maximum(reach, (moved.to(wanted.device) - wanted).abs())
    return reach


def _terms_of_cubic_slopes(copies: Call) -> Any:
    """The size of the sixteen terms in a grid's gradient. They cancel where the image is flat, as past its border."""
    image, incoming = copies.arguments["input"], copies.arguments["grad_output"]
    peaks = (incoming.abs() * image.abs().amax((2, 3), keepdim=True)).sum(1)
    return 16 * peaks[..., None] * peaks.new_tensor([image.shape[3], image.shape[2]]) / 2


def _matrix_name(family: str) -> str:
    return next((name for pattern, name in _MATRICES.items() if re.fullmatch(pattern, family)), "")


def _has_no_answer(copies: Call, matrices: Any, got: Any, wanted: Any, eps: float) -> Any:
    """The results for each matrix that is singular to the precision of its type, or that has no Cholesky factor."""
    family, least = copies.family, max(eps, 2.0**-40) / _SINGULAR_FROM
    matrices = matrices.cpu().nan_to_num(0.0, 0.0, 0.0)
    if family == "linalg_cholesky_ex":
        scales = torch.linalg.eigvalsh(matrices, "U" if copies.get("upper") else "L")
        lowest, margin = scales[..., 0].to(got.device), least * scales.abs().amax(-1).to(got.device)
        if not is_inexact(got.dtype):  # info, which must be set if the matrix is clearly not positive definite
            return (lowest.abs() <= margin) | ((got > 0) & (wanted > 0))
        singular = lowest <= margin
    else:
        if not family.startswith(("_linalg_", "linalg_inv")):  # it reads one triangle
            matrices = matrices.triu() if copies.get("upper", True) else matrices.tril()
            if copies.get("unitriangular"):
                matrices.diagonal(0, -2, -1).fill_(1)
        scales = torch.linalg.svdvals(matrices) ** (2 if "cholesky" in family else 1)
        singular = scales[..., -1] <= least * scales[..., 0]
    own_dims = min(got.dim() - singular.dim(), 2)
    return singular.reshape([*singular.shape, *[1] * own_dims]).to(got.device).expand(got.shape)
