"""Refuses an operator whose tensors are on two devices, where torch does and in its words."""

import re
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.placement import DEVICE, is_on_device, is_undecided, tensors_in

# These move values between devices, or take each tensor by itself.
_TAKES_ANY_DEVICE = re.compile(
    r"_?copy\w*|_to_copy|to|set|resize_as|\w+_scatter|_foreach_\w+|_fused_\w+|_amp_\w+|is_\w+|_has_\w+|sym_\w+"
    r"|\w*ctc_loss\w*|_new_zeros_with_same_feature_meta|\w*(sparse|nested)\w*"
)
_INDEXES = re.compile(r"_?(unsafe_)?index(_put(_impl)?)?")
# Arguments that torch reads on the CPU.
_ON_THE_HOST = {"lengths", "batch_sizes", "tensor_indices_or_sections", "philox_seed", "philox_offset"}
_PLAIN = (Tensor, torch.nn.Parameter)
_MIXED = "Expected all tensors to be on the same device"


def checks_devices(family: str) -> bool:
    return "::" not in family and not _TAKES_ANY_DEVICE.fullmatch(family)


def is_surely_on_host(tensor: Tensor) -> bool:
    return not is_on_device(tensor) and not is_undecided(tensor)


def refuse_mixed(family: str, operator: Any, args: Any, kwargs: Any) -> None:
    """Raise torch's error for a call that has a tensor on the device and another on the host."""
    parameters = {parameter.name: parameter for parameter in operator._schema.arguments}
    arguments = dict(zip(parameters, args, strict=False)) | kwargs
    if _INDEXES.fullmatch(family):
        if is_surely_on_host(args[0]) and any(map(is_on_device, tensors_in([arguments["indices"]]))):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        del arguments["indices"]
    for name, value in arguments.items():
        is_written = bool(parameters[name].alias_info and parameters[name].alias_info.is_write)
        # One number on the CPU may be read beside any tensor.
        tensors = [tensor for tensor in tensors_in([value]) if tensor.numel() and (tensor.dim() or is_written)]
        if name in _ON_THE_HOST or not any(
            type(it) in _PLAIN and it.is_cpu and is_surely_on_host(it) for it in tensors
        ):
            continue
        if torch.Tag.pointwise in operator.tags:  # ATen/TensorIterator.cpp
            raise RuntimeError(f"{_MIXED}, but found at least two devices, {DEVICE} and cpu!")
        raise RuntimeError(  # ATen/core/adaption.cpp
            f"{_MIXED}, but got {name} is on cpu, different from other tensors on {DEVICE} "
            f"(when checking argument in method wrapper_CUDA_{family})"
        )
