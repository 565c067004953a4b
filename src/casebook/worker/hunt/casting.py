"""Moves a call to another type, as a user would who casts its inputs."""

from __future__ import annotations

from typing import Any

import torch

from casebook.worker.hunt.call import Call, Uncheckable
from casebook.worker.hunt.source import STATISTICS


def main_type(call: Call) -> Any:
    """That of its largest tensor, among those of real numbers if it has any."""
    tensors = [tensor for _, tensor in call.tensors()]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()] or tensors
    asked = call.arguments.get("dtype") or torch.float32
    return max(floats, key=lambda tensor: tensor.numel()).dtype if floats else asked


def cast_to(call: Call, dtype: Any) -> Call:
    if any(name in ("reserve", "workspace") and not tensor.is_floating_point() for name, tensor in call.tensors()):
        raise Uncheckable("its workspace cannot be cast")
    main = main_type(call)

    def cast(name: str, tensor: Any) -> Any:
        if name == "logsumexp" or (name in STATISTICS and tensor.is_cuda):
            return tensor.to(torch.promote_types(dtype, torch.float32))
        follows = tensor.dtype == main or (dtype == torch.float64 and tensor.is_floating_point())
        return tensor.to(dtype) if follows else tensor

    return call.map(cast).replace({name: dtype for name, value in call.arguments.items() if value is main})
