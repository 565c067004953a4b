"""A quick first look at a large elementwise call on the CPU, which is most of what an optimiser does.

Every value is compared with float64, under the strictest bound, in pieces that fit the CPU's cache.
Only the pieces that do not plainly pass are left for `judge_call`, whose many passes take several times as long.
"""

from __future__ import annotations

import re

import torch

from casebook.worker.oracle.axes import is_elementwise
from casebook.worker.oracle.call import Call, Outputs
from casebook.worker.oracle.judgement import Judgement
from casebook.worker.oracle.operator_judge import judge_call
from casebook.worker.oracle.reference import dense_copy, evaluate, formula_for, wide_settings
from casebook.worker.oracle.rounding import Rounding, roundings_for, size_of

_PIECE = 2**17  # elements
_LEAST_PIECES = 4
_OPTIMISERS = re.compile("_fused_(adamw?|sgd|adagrad)")
_REAL = (torch.float32, torch.float16, torch.bfloat16)


def is_worth_screening(call: Call, outputs: Outputs) -> bool:
    tensors = [*outputs.values(), *(tensor for _, tensor in call.tensors())]
    shape = tensors[0].shape
    if shape.numel() < _LEAST_PIECES * _PIECE or formula_for(call.family) or "out" in call.arguments:
        return False
    if not (is_elementwise(call) or _OPTIMISERS.fullmatch(call.family)):
        return False
    are_alike = all(it.dim() == 0 or (it.shape == shape and it.is_contiguous()) for it in tensors)
    return (
        are_alike
        and all(it.device.type == "cpu" for it in tensors)
        and all(it.dtype in _REAL for it in outputs.values())
    )


def judge_at_a_glance(call: Call, outputs: Outputs, roundings: dict[str, Rounding] | None) -> Judgement | None:
    """The judgement, if the call suits a quick look and is right. The first piece is always judged in full."""
    if not is_worth_screening(call, outputs):
        return None
    flat_call = call.map(lambda _, tensor: tensor.detach().view(-1) if tensor.dim() else tensor)
    flat_outputs = {key: output.detach().view(-1) for key, output in outputs.items()}
    roundings, settings, found = roundings or roundings_for(call, outputs), wide_settings(call, "cpu"), []
    total = next(iter(outputs.values())).numel()
    for start in range(0, total, _PIECE):
        piece = _from(start, flat_call)
        got = {key: output[start : start + _PIECE] for key, output in flat_outputs.items()}
        if not start or not _plainly_passes(
            piece.map(lambda _, it: dense_copy(it, "cpu")).replace(settings), got, roundings
        ):
            found.append(judge_call(piece, got, False, roundings))
            if found[-1]["kind"] != "right":
                return None
    return {**found[0], "summary": f"all {total:,} values are right"}


def _from(start: int, call: Call) -> Call:
    return call.map(lambda _, tensor: tensor[start : start + _PIECE] if tensor.dim() else tensor)


def _plainly_passes(copies: Call, got: Outputs, roundings: dict[str, Rounding]) -> bool:
    """Not if it meets NaN or infinity, which have rules of their own."""
    if not all(abs(float(tensor.sum())) < float("inf") for _, tensor in copies.tensors() if tensor.is_floating_point()):
        return False
    for key, expected in evaluate(copies).items():
        allowed = roundings[key]
        error = got[key].double().sub_(expected).abs_()
        if not float(error.sub_(size_of(expected), alpha=allowed.relative).max()) <= allowed.floor:
            return False
    return True
