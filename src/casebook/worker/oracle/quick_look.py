"""A quick first look at a large elementwise call on the CPU, which is most of what an optimiser does.

Every value is compared with float64, under the strictest bound that `judge` has, in pieces that fit the CPU's cache.
Only the pieces that do not plainly pass are left for `judge`, whose many passes take several times as long.
"""

from __future__ import annotations

import re
from typing import Any, Iterator

import torch

from casebook.worker.oracle.axes import is_elementwise
from casebook.worker.oracle.call import Call, Outputs
from casebook.worker.oracle.reference import evaluate, formula_for, wide_settings
from casebook.worker.oracle.rounding import Rounding, size_of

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


def pieces_to_judge(call: Call, outputs: Outputs, allowances: dict[str, Rounding]) -> Iterator[tuple[Call, Outputs]]:
    """The first piece, which also gets whatever second opinion there is, and then each that is in doubt."""
    flat_call = call.map(lambda _, tensor: tensor.detach().view(-1) if tensor.dim() else tensor)
    flat_outputs = {key: output.detach().view(-1) for key, output in outputs.items()}
    settings = wide_settings(call, "cpu")
    for start in range(0, next(iter(outputs.values())).numel(), _PIECE):
        piece = _from(start, flat_call)
        got = {key: output[start : start + _PIECE] for key, output in flat_outputs.items()}
        if not start or not _plainly_passes(piece.map(_wide_copy).replace(settings), got, allowances):
            yield piece, got


def _from(start: int, call: Call) -> Call:
    return call.map(lambda _, tensor: tensor[start : start + _PIECE] if tensor.dim() else tensor)


def _wide_copy(_: str, tensor: Any) -> Any:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _plainly_passes(copies: Call, got: Outputs, allowances: dict[str, Rounding]) -> bool:
    """Not if it meets NaN or infinity, which have rules of their own."""
    if not all(abs(float(tensor.sum())) < float("inf") for _, tensor in copies.tensors() if tensor.is_floating_point()):
        return False
    for key, expected in evaluate(copies).items():
        allowed = allowances[key]
        error = got[key].double().sub_(expected).abs_()
        if not float(error.sub_(size_of(expected), alpha=allowed.relative).max()) <= allowed.floor:
            return False
    return True
