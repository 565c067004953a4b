"""The operators miopen_rnn and miopen_rnn_backward, which call MIOpen as ATen/native/miopen/RNN_miopen.cpp does."""

import enum
import functools
from collections.abc import Sequence
from ctypes import c_float, c_size_t, c_ulonglong, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.library import unwritten
from casebook.emulator.bridge.miopen import TYPES, MiOpen, workspace
from casebook.emulator.bridge.mode import Route
from casebook.emulator.bridge.randomness import DeviceRandomness

# From miopen.h.
_LINEAR_INPUT = _DEFAULT_ALGORITHM = _XORWOW = 0


class RnnCell(enum.IntEnum):
    RNN_RELU = 0
    RNN_TANH = 1
    LSTM = 2
    GRU = 3


# Torch's gates in MIOpen's order. Each is one swap, so it also leads back.
_GATE_ORDER = {RnnCell.RNN_RELU: [0], RnnCell.RNN_TANH: [0], RnnCell.LSTM: [0, 1, 3, 2], RnnCell.GRU: [1, 0, 2]}


@dataclass(frozen=True)
class _Layers:
    """The arguments that both operators share, in their order."""

    cell: RnnCell
    hidden_size: int
    count: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: Sequence[int]  # of each step, if the sequences are packed

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def swap_to_steps_first(self, sequences: Tensor) -> Tensor:
        return sequences.transpose(0, 1) if self.batch_first and not self.batch_sizes else sequences

    def swap_gates(self, weight: Tensor) -> Tensor:
        order = _GATE_ORDER[self.cell]
        return weight.unflatten(0, (len(order), -1))[order].flatten(0, 1)


@dataclass(frozen=True)
class _Descriptors:
    network: c_void_p
    steps: int
    inputs: Any  # an array with a descriptor for each step
    outputs: Any
    state: c_void_p

    @property
    def first_input(self) -> c_void_p:
        return c_void_p(self.inputs[0])


def _check_shapes(layers: _Layers, x: Tensor, weights: Sequence[Tensor], hx: Tensor, cx: Tensor | None) -> None:
    batch = layers.batch_sizes[0] if layers.batch_sizes else x.shape[1]
    expected = (layers.count * layers.directions, batch, layers.hidden_size)
    if (cx is not None) != (layers.cell == RnnCell.LSTM):
        raise RuntimeError("miopen_rnn: an LSTM needs cx, and no other layer takes it")
    if layers.batch_sizes and sum(layers.batch_sizes) != len(x):
        raise RuntimeError(f"miopen_rnn: the batch sizes add up to {sum(layers.batch_sizes)}, not to {len(x)} rows")
    for state in (hx,) if cx is None else (hx, cx):
        if state.shape != expected:
            raise RuntimeError(f"Expected hidden size {expected}, got {list(state.shape)}")
        if not state.is_contiguous():
            raise RuntimeError("rnn: hx is not contiguous" if state is hx else "rnn: cx is not contiguous")
    for tensor in (*weights, hx, hx if cx is None else cx):
        if tensor.dtype != x.dtype:
            raise RuntimeError(f"Input and parameter tensors are not the same dtype: {x.dtype} and {tensor.dtype}")


class MiOpenRnn:
    def __init__(self, miopen: MiOpen, randomness: DeviceRandomness) -> None:
        self._miopen, self._randomness = miopen, randomness

    def routes(self) -> dict[str, Route]:
        return {"miopen_rnn": self._forward, "miopen_rnn_backward": self._backward}

    def _forward(
        self, sequences: Tensor, weights: list[Tensor], per_layer: int, hx: Tensor, cx: Tensor | None, *options: Any
    ) -> tuple[Tensor, ...]:
        miopen, layers, dtype = self._miopen, _Layers(*options[:8]), sequences.dtype
        x = layers.swap_to_steps_first(sequences).contiguous()
        _check_shapes(layers, x, weights, hx, cx)
        y = unwritten((*x.shape[:-1], layers.hidden_size * layers.directions), dtype)
        hy, cy = unwritten(hx.shape, dtype), unwritten([0] if cx is None else cx.shape, dtype)
        with miopen.descriptors:
            of = self._describe(layers, x, hx, has_bias=per_layer == 4, seeds_dropout=True)
            flat = torch.zeros(self._weight_count(of, dtype), dtype=dtype, device="cpu")
            for slot, weight in zip(self._slots(layers, of, flat, per_layer), weights, strict=True):
                slot.copy_(layers.swap_gates(weight).view_as(slot))

            problem = miopen.handle, of.network, of.steps, of.inputs
            scratch = workspace(miopen.size("miopenGetRNNWorkspaceSize", *problem), dtype)
            arguments = (
                *(*problem, x, of.state, hx, of.state, cx, miopen.describe(dtype, (len(flat), 1, 1)), flat),
                *(of.outputs, y, of.state, hy, of.state, cy, scratch, c_size_t(len(scratch))),
            )
            # The module's mode decides, whether or not gradients are wanted.
            reserve = workspace(miopen.size("miopenGetRNNTrainingReserveSize", *problem) if layers.train else 0, dtype)
            if layers.train:
                miopen.call("miopenRNNForwardTraining", *arguments, reserve, c_size_t(len(reserve)))
            else:
                miopen.call("miopenRNNForwardInference", *arguments)
        miopen.gpu.activity.ran_on_amd("miopen_rnn", miopen.name)
        return layers.swap_to_steps_first(y), hy, cy, reserve, flat

    def _backward(
        self,
        sequences: Tensor,
        weights: list[Tensor],
        per_layer: int,
        flat: Tensor,
        hx: Tensor,
        cx: Tensor | None,
        output: Tensor,
        grad_output: Tensor | None,
        grad_hy: Tensor | None,
        grad_cy: Tensor | None,
        *options: Any,
    ) -> tuple[Any, ...]:
        miopen, layers, dtype = self._miopen, _Layers(*options[:8]), sequences.dtype
        reserve, wanted = options[-2:]
        if not layers.train:
            raise RuntimeError("miopen RNN backward can only be called in training mode")

        def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
            return torch.zeros_like(like) if gradient is None else gradient

        x, y, dy = (
            layers.swap_to_steps_first(tensor).contiguous()
            for tensor in (sequences, output, or_zeros(grad_output, output))
        )
        _check_shapes(layers, x, weights, hx, cx)
        dx, dhx, dhy = unwritten(x.shape, dtype), unwritten(hx.shape, dtype), or_zeros(grad_hy, hx).contiguous()
        dcx, dcy = (None, None) if cx is None else (unwritten(cx.shape, dtype), or_zeros(grad_cy, cx).contiguous())
        grad_weights = []
        with miopen.descriptors:
            of = self._describe(layers, x, hx, has_bias=True)  # torch says so here, even of a layer with none
            network = miopen.handle, of.network, of.steps
            of_weights = miopen.describe(dtype, (len(flat), 1, 1))
            scratch = workspace(miopen.size("miopenGetRNNWorkspaceSize", *network, of.inputs), dtype)
            spaces = scratch, c_size_t(len(scratch)), reserve, c_size_t(len(reserve))
            miopen.call(
                "miopenRNNBackwardData",
                *(*network, of.outputs, y, of.outputs, dy, of.state, dhy, of.state, dcy, of_weights, flat),
                *(of.state, hx, of.state, cx, of.inputs, dx, of.state, dhx, of.state, dcx, *spaces),
            )
            if wanted[3]:
                of, dw = self._describe(layers, x, hx, has_bias=per_layer == 4), torch.zeros_like(flat)
                miopen.call(
                    "miopenRNNBackwardWeights",
                    *(miopen.handle, of.network, of.steps, of.inputs, x, of.state, hx, of.outputs, y),
                    *(of_weights, dw, *spaces),
                )
                slots = zip(self._slots(layers, of, dw, per_layer), weights, strict=True)
                grad_weights = [layers.swap_gates(slot.view_as(weight)) for slot, weight in slots]
        miopen.gpu.activity.ran_on_amd("miopen_rnn_backward", miopen.name)
        return layers.swap_to_steps_first(dx), dhx, dcx, grad_weights

    def _describe(
        self, layers: _Layers, x: Tensor, hx: Tensor, has_bias: bool, seeds_dropout: bool = False
    ) -> _Descriptors:
        miopen = self._miopen
        network = miopen.descriptor("miopenCreateRNNDescriptor")
        sizes = network, layers.hidden_size, layers.count
        kind = _LINEAR_INPUT, layers.bidirectional, layers.cell, has_bias, _DEFAULT_ALGORITHM, TYPES[x.dtype]
        if layers.dropout and layers.train:
            miopen.call("miopenSetRNNDescriptor_V2", *sizes, self._dropout(layers.dropout, seeds_dropout), *kind)
        else:
            miopen.call("miopenSetRNNDescriptor", *sizes, *kind)
        batches = layers.batch_sizes or [x.shape[1]] * len(x)
        padding = (1,) if layers.batch_sizes else (1, 1, 1)

        def each_step(width: int) -> Any:
            by_batch = {batch: miopen.describe(x.dtype, (batch, width, *padding)) for batch in set(batches)}
            return (c_void_p * len(batches))(*(by_batch[batch] for batch in batches))

        inputs, outputs = each_step(x.shape[-1]), each_step(layers.hidden_size * layers.directions)
        return _Descriptors(network, len(batches), inputs, outputs, miopen.describe(x.dtype, (*hx.shape, 1, 1)))

    @functools.cached_property
    def _dropout_states(self) -> tuple[c_void_p, c_size_t]:
        size = self._miopen.size("miopenDropoutGetStatesSize", self._miopen.handle)
        return c_void_p(self._miopen.gpu.allocate(size)), c_size_t(size)

    def _dropout(self, rate: float, reseeds: bool) -> c_void_p:
        """Describe the dropout to MIOpen. The backward pass needs no seed: it finds the mask in the reserve."""
        descriptor = self._miopen.descriptor("miopenCreateDropoutDescriptor")
        seed = c_ulonglong(self._randomness.draw_seed() if reseeds else 0)
        status = self._miopen.status_of(
            "miopenSetDropoutDescriptor" if reseeds else "miopenRestoreDropoutDescriptor",
            *(descriptor, self._miopen.handle, c_float(rate), *self._dropout_states, seed, False, False, _XORWOW),
        )
        if status:  # the likely cause is the install, so it must not pass for a fault
            raise self._miopen.gpu.activity.lacks("MIOpen's dropout, whose kernel needs rocRAND's headers to compile")
        return descriptor

    def _weight_count(self, of: _Descriptors, dtype: torch.dtype) -> int:
        size = (c_size_t * 1)()
        self._miopen.call("miopenGetRNNParamsSize", self._miopen.handle, of.network, of.first_input, size, TYPES[dtype])
        return int(size[0] // dtype.itemsize)

    def _slots(self, layers: _Layers, of: _Descriptors, flat: Tensor, per_layer: int) -> list[Tensor]:
        """Where MIOpen keeps each of torch's parameters in `flat`. It numbers the input's gates, then the state's."""
        miopen, gates = self._miopen, len(_GATE_ORDER[layers.cell])
        unused = miopen.descriptor("miopenCreateTensorDescriptor")
        slots = []
        for layer in range(layers.count * layers.directions):
            for part, gate in [("Param", 0), ("Param", gates), ("Bias", 0), ("Bias", gates)][:per_layer]:
                offset = miopen.size(f"miopenGetRNNLayer{part}Offset", of.network, layer, of.first_input, gate, unused)
                which = (layer, of.first_input, gate) if part == "Param" else (layer, gate)
                size = miopen.size(f"miopenGetRNNLayer{part}Size", miopen.handle, of.network, *which)
                slots.append(flat[offset : offset + gates * size // flat.element_size()])
        return slots
