"""Lets a check run a script's work again without touching the script's tensors or random numbers."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

_ALIGNMENT = 64  # elements; kernels choose by it


def own_random_numbers() -> Any:
    return torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])


def strided_copies(values: Sequence[Any], copy: Callable[[Any], Any] = torch.clone) -> list[Any]:
    """Detached copies with the same strides, which overlap as these tensors do. `copy` gets each stretch of memory."""
    sharing: dict[Any, list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            start = value.data_ptr() - value.storage_offset() * value.element_size() if value.numel() else -index
            sharing.setdefault((start, value.dtype, value.device), []).append(index)
    copies = list(values)
    for indices in sharing.values():
        tensors = [values[index].detach() for index in indices]
        first = min(tensor.storage_offset() for tensor in tensors) // _ALIGNMENT * _ALIGNMENT
        length = max(map(_end, tensors)) - first if tensors[0].numel() else 0
        memory = copy(tensors[0].as_strided([length], [1], first))
        for index, tensor in zip(indices, tensors):
            copies[index] = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - first).detach()
    return copies


def _end(tensor: Any) -> int:
    return int(tensor.storage_offset() + 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride())))
