"""Says where a NaN among a call's inputs must come through.

An output owes a NaN where it depends on the missing number: it changes when one stand-in takes the place of another.
So a kernel may skip a NaN that a mask hides or that zero multiplies, though the reference lets it in.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from casebook.worker.hunt.axes import is_elementwise
from casebook.worker.hunt.call import Call, Outputs
from casebook.worker.hunt.reference import evaluate

# These owe it even if their float64 kernel drops it too. Others, such as nansum, sign and sort, may do so by design.
_NEVER_DROPS = re.compile(
    r"\w*pool\dd(_with_indices)?|\w+_loss(_forward)?|_[cp]dist_forward|\w*_norm|norm|_(safe_|log_)?softmax"
    r"|a?max|a?min|aminmax|cum(max|min)|log(cum)?sumexp|(scatter|index|segment)_reduce|_linalg_det"
    r"|relu|hard(tanh|swish|sigmoid|shrink)|softshrink|clamp(_min|_max)?|maximum|minimum|_foreach_max"
)


def holds_nan(call: Call) -> bool:
    return any(_has_nan(call, name, tensor) for name, tensor in call.tensors())


def _has_nan(call: Call, name: str, tensor: Any) -> bool:
    # torch documents that a grid's NaN is read as -1, and an activation's slope at NaN is a matter of convention.
    if name == "grid" or (call.family.endswith("backward") and name != call.positional[0] and is_elementwise(call)):
        return False
    return bool(tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and tensor.max().isnan())


def owed_nans(copies: Call, expected: Outputs) -> Outputs:
    """A mask for each output of real numbers. `copies` is the call in float64."""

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
