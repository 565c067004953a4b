"""The values that a plain comparison misjudges: other right answers, NaNs that are owed, and skipped updates."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch

from casebook.worker.oracle.axes import is_elementwise
from casebook.worker.oracle.call import Call, Outputs
from casebook.worker.oracle.families import is_attention_backward
from casebook.worker.oracle.reference import evaluate, is_inexact
from casebook.worker.oracle.rounding import BICUBIC, Rounding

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

_UPDATES = re.compile(r"(_foreach_)?(add|sub|mul|div|addcmul|addcdiv|lerp)|_fused_(adamw?|sgd|adagrad)")
_LAST_BITS = 2  # how far a value must be due to move
_LEAST_SKIPPED = 2
_LEAST_SHARE = 0.25  # of those that are due; in a few, the terms of an update may cancel

# These owe it even if their float64 kernel drops it too. Others, such as nansum, sign and sort, may do so by design.
_NEVER_DROPS = re.compile(
    r"\w*pool\dd(_with_indices)?|\w+_loss(_forward)?|_[cp]dist_forward|\w*_norm|norm|_(safe_|log_)?softmax"
    r"|a?max|a?min|aminmax|cum(max|min)|log(cum)?sumexp|(scatter|index|segment)_reduce|_linalg_det"
    r"|relu|hard(tanh|swish|sigmoid|shrink)|softshrink|clamp(_min|_max)?|maximum|minimum|_foreach_max"
)


def why_left_open(family: str) -> str:
    """For an operator whose values may have no one right answer, the reason to give when many had none."""
    if _GRID_SAMPLER.fullmatch(family):
        return "in this type, rounding decides which pixel it reads"
    if is_attention_backward(family):
        return "kernels differ on the gradient of a row that is masked throughout"
    return "its matrix is singular, or too near it for its type" if _matrix_name(family) else ""


def is_right_too(copies: Call, key: str, got: Any, expected: Outputs, rounding: Rounding) -> Any:
    """A mask of the values that differ and are right, or None if there is one answer. `copies` is in float64."""
    wanted = expected[key].reshape(got.shape).to(got.device)
    is_index = key == "result[1]" or copies.family in ("argmax", "argmin")
    if is_index and (picked := _picked_values(copies, got)) is not None:
        right = _picked_values(copies, wanted)
        return (picked == right) | right.isnan()
    if copies.family in ("_euclidean_dist", "_cdist_forward") and copies.get("p") in (None, 2):
        # It is the root of |x|^2 + |y|^2 - 2xy, and near zero a root magnifies what that sum rounds away.
        first, second = (copies.get(name).square().sum(-1).to(got.device) for name in ("x1", "x2"))
        rounding = rounding.relative / 32 * (first[..., :, None] + second[..., None, :])
        return (got * got.abs() - wanted.square()).abs() <= rounding
    if _GRID_SAMPLER.fullmatch(copies.family):
        reach = 2 * _reach_of_rounded_positions(copies, key, wanted, rounding.eps)
        if key == "result[1]" and copies.get("interpolation_mode") == BICUBIC:
            reach = reach + rounding.eps * _terms_of_cubic_slopes(copies).to(got.device)
        return (got - wanted).abs() <= reach
    if name := _matrix_name(copies.family):
        return _has_no_answer(copies, copies.arguments[name], got, wanted, rounding.eps)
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


def value_before(copies: Call, key: str) -> Any:
    """What an output held before the call, or None if the call is no update of it."""
    written = copies.written if _UPDATES.fullmatch(copies.family) and "out" not in copies.arguments else []
    before = copies.outputs(None).get(written[0] if key == "result" else key) if written else None
    return before if before is not None and before.is_floating_point() else None


# An optimiser's step is often smaller than the bound on its weight. But however a kernel rounds, it cannot leave most
# values exactly as they were when they should move by several last bits.
def skipped_updates(before: Any, got: Any, wanted: Any, eps: float, floor: float) -> tuple[Any, Any] | None:
    """A mask of the values that were left as they were, and how far each could have moved unseen."""
    before = before.reshape(got.shape).to(got.device)
    unchanged = got == before
    if int(unchanged.sum()) < _LEAST_SKIPPED:
        return None
    unseen = _LAST_BITS * eps * torch.maximum(before.abs(), wanted.abs()) + floor
    due = (wanted - before).abs() > unseen
    skipped = due & unchanged
    return (skipped, unseen) if int(skipped.sum()) >= max(_LEAST_SKIPPED, _LEAST_SHARE * int(due.sum())) else None


def holds_nan(call: Call) -> bool:
    return any(_has_nan(call, name, tensor) for name, tensor in call.tensors())


def _has_nan(call: Call, name: str, tensor: Any) -> bool:
    # torch documents that a grid's NaN is read as -1, and an activation's slope at NaN is a matter of convention.
    if name == "grid" or (call.family.endswith("backward") and name != call.positional[0] and is_elementwise(call)):
        return False
    return bool(tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and tensor.max().isnan())


# An output owes a NaN where it changes when one stand-in takes the place of another. So a kernel may skip a NaN that a
# mask hides or that zero multiplies, though the reference lets it in.
def owed_nans(copies: Call, expected: Outputs) -> Outputs:
    """For each output, a mask of where an input's NaN must come through. `copies` is the call in float64."""

    def with_stand_ins(sign: int) -> Outputs:
        def fill(name: str, tensor: Any) -> Any:
            if not _has_nan(copies, name, tensor):
                return tensor.clone()
            beyond = 1 + float(tensor.nan_to_num(0.0, 0.0, 0.0).abs().max())
            return tensor.masked_fill(tensor.isnan(), sign * beyond)

        return evaluate(copies.map(fill))

    try:
        high, low = with_stand_ins(1), with_stand_ins(-2)
    except RuntimeError:  # the operator refuses such numbers
        return {}
    masks = {}
    for key, value in expected.items():
        if value.is_floating_point() and high[key].shape == low[key].shape == value.shape:
            moves = high[key].isfinite() & low[key].isfinite() & ~torch.isclose(high[key], low[key], 1e-6, 1e-12)
            masks[key] = moves if _NEVER_DROPS.fullmatch(copies.family) else moves & value.isnan()
    return masks
