"""Turns a call into a recipe, which holds no tensor's values, and saves its tensors where those are needed."""

from __future__ import annotations

import keyword
import math
import re
import statistics
from typing import Any

import torch

from casebook.worker.oracle.axes import axes_of
from casebook.worker.oracle.call import Call, main_type, tensors_in
from casebook.worker.oracle.judgement import Uncheckable
from casebook.worker.oracle.reference import formula_for, wide_settings
from casebook.worker.replay.recipe import ForwardCall, Recipe, RecipeArgument, TensorSpec
from casebook.worker.replay.settings import Settings
from casebook.worker.torch_internals import unobserved

_RESERVED = {"result", "expected", "error", "forward", "exact", "strided", "min", "max", "saved", "window", "wrong"}
_SAMPLE = 4096
_MOST_SAVED_BYTES = 2**26

# A backward operator's inputs must fit each other, so the forward operator makes some: its arguments and results.
_POOL = "self kernel_size stride padding"
_LAYERS = "num_layers batch_first dropout train bidirectional batch_sizes dropout_state"
_FORWARD = {
    "_cudnn_rnn": (
        f"input weight weight_stride0 None hx cx mode hidden_size proj_size {_LAYERS}",
        "output _ _ reserve weight_buf",
    ),
    "miopen_rnn": (f"input weight weight_stride0 hx cx mode hidden_size {_LAYERS}", "output _ _ reserve weight_buf"),
    "mkldnn_rnn_layer": (
        "input weight1 weight2 weight3 weight4 hx_ cx_tmp reverse batch_sizes mode hidden_size num_layers has_biases"
        " bidirectional batch_first train",
        "output hy_ cy_ workspace",
    ),
    "_embedding_bag": (
        "TABLE indices offsets scale_grad_by_freq mode False per_sample_weights LAST padding_idx=",
        "_ offset2bag bag_size maximum_indices",
    ),
    "convolution": ("input weight None stride padding dilation transposed output_padding groups", "forward"),
    r"avg_pool\dd": (f"{_POOL} ceil_mode count_include_pad divisor_override", "forward"),
    r"max_pool\dd_with_indices": (f"{_POOL} dilation ceil_mode", "forward indices"),
    r"adaptive_max_pool\dd": ("self POOLED", "forward indices"),
    "_scaled_dot_product_flash_attention_for_cpu": (
        "query key value 0.0 is_causal attn_mask= scale=",
        "out logsumexp",
    ),
    "_scaled_dot_product_flash_attention": (
        "query key value 0.0 is_causal scale=",
        "out logsumexp cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset _",
    ),
    "_scaled_dot_product_efficient_attention": (
        "query key value attn_bias True 0.0 is_causal scale=",
        "out logsumexp philox_seed philox_offset",
    ),
    "_scaled_dot_product_cudnn_attention": (
        "query key value attn_bias True 0.0 is_causal scale=",
        "out logsumexp cum_seq_q cum_seq_k max_q max_k philox_seed philox_offset _",
    ),
}


def recipe_for(name: str, inputs: dict[str, Any], settings: Settings) -> Recipe:
    with unobserved():
        return {**describe(Call("torch.compile", (), inputs), settings), "name": name, "family": name}


def describe(call: Call, settings: Settings) -> Recipe:
    axes = axes_of(call)
    tensors = [tensor for _, tensor in call.tensors()]
    dtype = main_type(call)
    devices = [t.device for t in tensors] + [v for v in call.arguments.values() if isinstance(v, torch.device)]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    wide = wide_settings(call, "cpu")

    arguments = []
    for name, value in call.arguments.items():
        variable = "x" if name == "self" else name
        variable += "_" * (variable in _RESERVED or variable in axes.sizes or keyword.iskeyword(variable))
        entry: RecipeArgument = {"name": name, "variable": variable, "keyword": name not in call.positional}
        if name == "weight_buf":  # the same weights once more, which the operator can gather for itself
            entry["code"] = "None"
        elif isinstance(value, torch.Tensor):
            entry["tensor"] = _tensor(value, axes.labels.get(name), axes.limits.get(name), device)
            if name in axes.made:
                entry["made"] = axes.made[name]
        elif tensors_in(value):
            parts = zip(value, axes.parts.get(name) or [axes.labels.get(name, ())] * len(value))
            entry["tensors"] = [
                None if item is None else _tensor(item, labels, axes.limits.get(name), device) for item, labels in parts
            ]
        else:
            entry["code"] = _code(value, axes.labels.get(name), dtype)
            if name in wide:
                entry["wide"] = _code(wide[name], None, None)
        arguments.append(entry)

    formula = formula_for(call.family)
    return {
        "name": call.name,
        "family": call.family,
        "sizes": {label: int(size) for label, size in axes.sizes.items()},
        "cuts": axes.cuts,
        "dtype": _type_name(dtype),
        "device": str(device),
        "shapes": [list(tensor.shape) for tensor in tensors],
        "arguments": arguments,
        "forward": _forward(call, arguments),
        "written": call.written,
        "formula": formula and formula.__name__,
        "settings": settings.changed(on_gpu=device.type == "cuda"),
        "inference": torch.is_inference_mode_enabled(),
    }


def _forward(call: Call, arguments: list[RecipeArgument]) -> ForwardCall | None:
    forward = call.family[: -len("_backward")]
    found = next((parts for name, parts in _FORWARD.items() if re.fullmatch(f"{name}_backward", call.family)), None)
    if not found:
        return None
    # The dispatcher leaves out a last argument that has its default.
    words = {word: repr(call.get(word)) for word in found[0].split() if call.get(word) is False}
    words.update({entry["name"]: entry.get("code", entry["variable"]) for entry in arguments})
    if "POOLED" in found[0]:
        words["POOLED"] = str(list(call.arguments["grad_output"].shape[-int(forward[-2]) :]))
    if "TABLE" in found[0]:
        words["TABLE"] = "torch.randn(table, features).to(grad)"
        words["LAST"] = str(len(call.arguments["offsets"]) > len(call.arguments["grad"]))
    given = [
        f"{word}{words.get(word[:-1])}" if word.endswith("=") else words.get(word, word)
        for word in found[0].split()
        if not word.endswith("=") or word[:-1] in words
    ]
    makes = found[1].split()
    callee = f"torch.ops.aten.{forward}"
    if "workspace" in makes:  # oneDNN fills it only while gradients are on
        callee = f"torch.enable_grad()({callee}.default)"
    return {"makes": makes, "line": f"{', '.join(makes)} = {callee}({', '.join(given)})"}


def _type_name(dtype: Any) -> str:
    return str(dtype).split(".")[1]


def _code(value: Any, labels: Any, dtype: Any) -> str:
    if isinstance(value, (list, tuple)):
        items = zip(value, labels or [None] * len(value))
        return f"[{', '.join(_code(item, [label], dtype) for item, label in items)}]"
    if labels and labels[0]:
        return str(labels[0])
    if isinstance(value, torch.device):
        return '"cpu"' if value.type == "cpu" else "device"
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return "dtype" if value == dtype else str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or isinstance(value, (bool, int, float, complex, str)):
        return repr(value)
    if isinstance(value, torch.Generator):
        return "None"
    raise Uncheckable(f"it takes a {type(value).__name__}")


def _tensor(tensor: Any, labels: Any, limit: str | None, device: Any) -> TensorSpec:
    labels = labels or [None] * tensor.dim()
    dims = [label or str(size) for label, size in zip(labels, tensor.shape)]
    expanded = [place for place in range(tensor.dim()) if tensor.stride(place) == 0 and tensor.shape[place] > 1]
    return {
        "dims": dims,
        "dtype": _type_name(tensor.dtype),
        "on_device": tensor.device.type == device.type,
        "expanded": expanded,
        "layout": _layout(tensor, dims, expanded),
        "values": _values(tensor),
        "limit": limit,
    }


def _layout(tensor: Any, dims: list[str], expanded: list[int]) -> Any:
    """Describe a tensor's layout: None if dense and in order, a common layout's name, or strides by the axes."""
    offset = tensor.storage_offset() % max(16 // tensor.element_size(), 1)  # kernels choose by alignment
    if not offset and not expanded:
        if tensor.is_contiguous():
            return None
        if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
            return "channels_last"
        if tensor.transpose(-1, -2 if tensor.dim() > 1 else -1).is_contiguous():
            return "transposed"
    strides, reach, expression = ["1"] * tensor.dim(), 1, "1"
    moving = [place for place in range(tensor.dim()) if place not in expanded]
    for place in sorted(moving, key=lambda place: (tensor.stride(place), tensor.shape[place] > 1, -place)):
        stride = tensor.stride(place)
        if tensor.shape[place] > 1 and stride > reach > 0:
            gap = f"{expression} * {stride // reach}" if stride % reach == 0 else f"({expression} + {stride - reach})"
            expression, reach = gap, stride
        strides[place] = re.sub(r"^1 \* ", "", expression)
        expression, reach = f"{expression} * {dims[place]}", reach * tensor.shape[place]
    in_order = not offset and tensor[tuple(0 if p in expanded else slice(None) for p in range(len(dims)))]
    return None if in_order is not False and in_order.is_contiguous() else {"strides": strides, "offset": offset}


def _values(tensor: Any) -> dict[str, float]:
    """Round figures of a sample, which is all that random stand-ins need."""
    if not tensor.numel() or tensor.is_complex():
        return {"low": -1.0, "high": 1.0, "mean": 0.0, "deviation": 1.0, "common": 1.0}
    sample = tensor.detach()
    for place in range(sample.dim()):
        step = min(sample.shape[place], max(sample.numel() // _SAMPLE, 1) | 1)
        sample = sample[(slice(None),) * place + (slice(None, None, step),)]
    sample = sample.cpu().reshape(-1)
    if not tensor.is_floating_point():
        # Indices must stay in range, so their ends are exact. torch has no min() for the wide unsigned types.
        numbers = sorted(map(int, sample.tolist()))
        can_index = _type_name(tensor.dtype).startswith(("int", "uint8"))
        low, high = (int(tensor.min()), int(tensor.max())) if can_index else (numbers[0], numbers[-1])
        return {"low": low, "high": high, "common": statistics.mode(numbers)}
    sample = sample.double()
    sample = sample[sample.abs() < (6e4 if tensor.element_size() == 2 else 1e30)]  # without a mask's -inf
    sample = sample if len(sample) else sample.new_zeros(1)
    figures = {"low": sample.min(), "high": sample.max(), "mean": sample.mean(), "common": sample.abs().max()}
    figures["deviation"] = sample.std() if len(sample) > 1 else 0
    if figures["deviation"] > 10 * abs(figures["mean"]):
        figures["mean"] = 0
    # Values that lie close together, far from zero, need more digits to stay apart.
    offset = abs(float(figures["mean"])) / float(figures["deviation"] or math.inf)
    digits = 3 + int(math.log10(max(offset, 1)))
    rounded = {name: float(f"{float(figure):.{digits}g}") for name, figure in figures.items()}
    return {**rounded, "missing": 1} if tensor.element_size() > 1 and tensor.max().isnan() else rounded


def is_worth_saving(call: Call) -> bool:
    """Whether the inputs are small enough to keep, so that workarounds can be tried on them."""
    return sum(tensor.numel() * tensor.element_size() for _, tensor in call.tensors()) <= _MOST_SAVED_BYTES


def save_inputs(call: Call, path: str) -> None:
    tensors = {}
    for name, value in call.arguments.items():
        for index, item in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(item, torch.Tensor):
                tensors[f"{name}{index}"] = item.detach().to("cpu", copy=True).contiguous()
    torch.save(tensors, path)
