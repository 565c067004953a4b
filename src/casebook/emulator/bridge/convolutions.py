"""Routes ATen's convolutions to MIOpen where ATen/native/Convolution.cpp would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from casebook.emulator.bridge.library import are_dense, unwritten
from casebook.emulator.bridge.miopen import TYPES, MiOpen
from casebook.emulator.bridge.miopen_convolution import Geometry, MiOpenConvolution, Pass
from casebook.emulator.bridge.mode import Route
from casebook.emulator.bridge.preferences import switches

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _as_planar(tensor: Tensor) -> Tensor:
    """A 1D convolution runs as a 2D one of height 1."""
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def _for_each_axis(values: Sequence[int], like: Tensor, neutral: int) -> tuple[int, ...]:
    rank = like.dim() - 2
    expanded = tuple(values) * rank if len(values) == 1 else tuple(values)
    return (neutral, *expanded) if rank == 1 else expanded


def _geometry(x: Tensor, weight: Tensor, *options: Any) -> Geometry | None:
    """The convolution as MIOpen takes it, or None if torch would use its own kernels."""
    stride, padding, dilation, transposed, _, groups = options
    if not torch.backends.cudnn.enabled or not 3 <= x.dim() <= 5 or not x.numel() or not weight.numel():
        return None
    if groups > 1 and any(step > 1 for step in dilation):
        return None
    is_channels_last = any(suggest_memory_format(tensor) != torch.contiguous_format for tensor in (x, weight))
    return Geometry(
        _for_each_axis(stride, x, 1),
        _for_each_axis(padding, x, 0),
        _for_each_axis(dilation, x, 1),
        groups,
        is_depthwise=not transposed and groups > 1 and groups == x.shape[1],
        channels_last=is_channels_last and any(switches("PYTORCH_MIOPEN_SUGGEST_NHWC")),  # ATen/native/ConvUtils.h
    )


def _output_shape(
    x: Tensor, weight: Tensor, geometry: Geometry, transposed: bool, output_padding: Sequence[int]
) -> list[int]:
    shape = [len(x), weight.shape[1] * geometry.groups if transposed else len(weight)]
    for axis, extra in enumerate(_for_each_axis(output_padding, x, 0)):
        length, stride = _as_planar(x).shape[2 + axis], geometry.stride[axis]
        reach = geometry.dilation[axis] * (_as_planar(weight).shape[2 + axis] - 1) + 1 - 2 * geometry.padding[axis]
        shape.append((length - 1) * stride + reach + extra if transposed else (length - reach) // stride + 1)
    return [*shape[:2], shape[3]] if x.dim() == 3 else shape


class Convolutions:
    def __init__(self, miopen: MiOpen) -> None:
        self._activity, self._library, self._passes = miopen.gpu.activity, miopen.name, MiOpenConvolution(miopen)
        self.listing_solvers = self._passes.listing_solvers

    def routes(self) -> dict[str, Route]:
        return {"convolution": self._forward, "_convolution": self._forward, "convolution_backward": self._backward}

    def _pass(self, which: Pass, geometry: Geometry, first: Tensor, second: Tensor, shape: Sequence[int]) -> Tensor:
        layout = _CHANNELS_LAST[len(shape)] if geometry.channels_last else torch.contiguous_format
        first, second = (_as_planar(tensor).contiguous(memory_format=layout) for tensor in (first, second))
        result = unwritten(shape, first.dtype, layout)
        self._passes.run(which, geometry, first, second, _as_planar(result))
        return result

    def _forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
        options = options[:6]  # `_convolution` adds the settings under which it was traced
        torch._C._select_conv_backend(x, weight, bias, *options)  # for torch's own checks of the shapes
        geometry = _geometry(x, weight, *options)
        if geometry is None or not are_dense(list(TYPES), x, weight, weight if bias is None else bias):
            return NotImplemented
        transposed, output_padding = options[3:5]
        shape = _output_shape(x, weight, geometry, transposed, output_padding)
        if min(shape) < 1:
            return NotImplemented
        # A transposed convolution is the backward pass of a plain one.
        output = self._pass(Pass.INPUT_GRADIENT if transposed else Pass.OUTPUT, geometry, x, weight, shape)
        self._activity.ran_on_amd("convolution", self._library)
        if bias is not None:  # torch adds it with a kernel of its own
            self._activity.ran_on_cpu("add")
            output += bias.reshape(-1, *[1] * (x.dim() - 2))
        return output

    def _backward(self, grad_output: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *arguments: Any) -> Any:
        *options, (wants_input, wants_weight, wants_bias) = arguments
        torch._C._select_conv_backend(x, weight, None, *options)
        geometry = _geometry(x, weight, *options)
        if geometry is None or not are_dense(list(TYPES), grad_output, x, weight) or not (wants_input or wants_weight):
            return NotImplemented
        transposed, output_padding = options[3:5]
        if list(grad_output.shape) != _output_shape(x, weight, geometry, transposed, output_padding):
            return NotImplemented
        grad_input = grad_weight = grad_bias = None
        if wants_input:
            which = Pass.OUTPUT if transposed else Pass.INPUT_GRADIENT
            grad_input = self._pass(which, geometry, grad_output, weight, x.shape)
        if wants_weight:
            dy, plain_input = (x, grad_output) if transposed else (grad_output, x)
            grad_weight = self._pass(Pass.WEIGHT_GRADIENT, geometry, dy, plain_input, weight.shape)
        self._activity.ran_on_amd("convolution_backward", self._library)
        if wants_bias:
            self._activity.ran_on_cpu("sum")
            grad_bias = grad_output.sum([0, *range(2, x.dim())])
        return grad_input, grad_weight, grad_bias
