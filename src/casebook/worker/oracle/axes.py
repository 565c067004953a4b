"""Names the axes of a call: which are tied to each other, and along which the work falls into separate pieces."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

import torch

from casebook.worker.oracle.call import Call, resolve, tensors_in
from casebook.worker.oracle.families import ATTENTION, PRODUCTS_OF_TWO_MATRICES

_ELEMENTWISE = re.compile(
    r"_foreach_(?!norm|max$|powsum)\w+|copy|_to_copy|clone|fill|zero|masked_fill|where|(zeros|ones|full)_like"
    r"|native_dropout\w*|add|sub|rsub|mul|div|pow|neg|sqrt|rsqrt|exp|log|addcmul|addcdiv|lerp|clamp\w*|floor_divide"
    r"|_fused_(adamw?|sgd|adagrad)|remainder|fmod|eq|ne|lt|le|gt|ge|softshrink|hardshrink|relu6"
    r"|(relu|gelu|silu|mish|elu|tanh|sigmoid|softplus|threshold|leaky_relu|hard(tanh|swish|sigmoid))(_backward)?"
)
_ALONG_AN_AXIS = r"_?(safe_|log_)?softmax(_backward_data)?|cumsum|cumprod|logcumsumexp|sort|topk"
_REDUCTIONS = r"sum|nansum|mean|prod|a?max|a?min|argmax|argmin|any|all|var|std|(var|std)_mean|logsumexp|median"
_NORMS = "norm|linalg_vector_norm"
SUMMED = -1


@dataclass
class Axes:
    sizes: dict[str, int] = field(default_factory=dict)
    # For each argument, an expression for each of its axes or numbers. None stands for a size that stays as it is.
    labels: dict[str, Sequence[Any]] = field(default_factory=dict)
    # For each axis that the work may be cut along, where it lies in each result. The last place serves the rest.
    cuts: dict[str, list[int]] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)  # the axis that an argument of indices points into
    parts: dict[str, list[Sequence[Any]]] = field(default_factory=dict)  # labels for each tensor, where a list's differ
    made: dict[str, str] = field(default_factory=dict)  # code for an argument whose values must fit the sizes
    terms: int = 0  # how many numbers are summed into one, where the shapes alone do not tell
    group: int | None = None  # how many values are normalised together
    scratch: int = 0  # the elements of the largest intermediate

    def tie(self, call: Call, names: str, labels: Sequence[Any]) -> None:
        """Label each of these arguments from its last axis, as broadcasting does. An axis of another size stays."""
        for name in names.split():
            value = call.arguments.get(name)
            if value is None or isinstance(value, (bool, float)):
                continue
            tensors = tensors_in(value)
            shape = tensors[0].shape if tensors else value if isinstance(value, (list, tuple)) else [value]
            padded = [None] * len(shape) + list(labels)
            self.labels[name] = [
                label if label and (not label.isidentifier() or self.sizes.setdefault(label, size) == size) else None
                for label, size in zip(padded[len(padded) - len(shape) :], shape)
            ]


def is_elementwise(call: Call) -> bool:
    if _ELEMENTWISE.fullmatch(call.family):
        return True
    tags = getattr(resolve(call.name), "tags", ()) if call.name.startswith("aten.") else ()
    return any(str(tag).endswith("pointwise") for tag in tags)


def has_rule(family: str) -> bool:
    return bool(_ELEMENTWISE.fullmatch(family)) or any(re.fullmatch(pattern, family) for pattern, _ in _RULES)


def axes_of(call: Call) -> Axes:
    rule = next((rule for pattern, rule in _RULES if re.fullmatch(pattern, call.family)), None)
    rule = _elementwise if is_elementwise(call) else rule
    if rule:
        axes = Axes()
        try:
            rule(call, axes)
            return axes
        except (KeyError, IndexError, AttributeError, TypeError, ValueError, RuntimeError, ZeroDivisionError):
            pass  # a form of the operator that its rule does not know
    axes = Axes()
    _equal_sizes(call, axes)
    return axes


def _plain(count: int) -> list[str]:
    return {1: ["length"], 2: ["rows", "columns"]}.get(count) or [f"axis{index}" for index in range(count)]


def _leading(count: int) -> list[str]:
    return {1: ["rows"], 2: ["batch", "rows"]}.get(count) or _plain(count)


def _space(count: int) -> list[str]:
    return ["length"] if count == 1 else ["depth", "height", "width"][3 - count :]


def _tie_tensors(call: Call, axes: Axes, labels: Sequence[Any]) -> None:
    for name, _ in call.tensors():
        axes.tie(call, name, labels)


def _elementwise(call: Call, axes: Axes) -> None:
    shape = torch.broadcast_shapes(*(tensor.shape for name, tensor in call.tensors() if name != "out"))
    labels = _plain(len(shape))
    axes.sizes, axes.terms = dict(zip(labels, shape)), 1
    _tie_tensors(call, axes, labels)
    axes.cuts = {label: [place] for place, label in enumerate(labels)}


def _filled(call: Call, axes: Axes) -> None:
    labels = _plain(len(call.arguments["size"]))
    axes.tie(call, "size", labels)
    axes.cuts = {label: [place] for place, label in enumerate(labels)}


def _product(call: Call, axes: Axes) -> None:
    *bias, (left, a), (right, b) = [(name, tensor) for name, tensor in call.tensors() if name != "out"]
    if min(a.dim(), b.dim()) < 2:
        raise ValueError("a vector")
    shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    batch = ["batch"] if len(shape) == 1 else [f"batch{index}" for index in range(len(shape))]
    axes.sizes = {"rows": a.shape[-2], **dict(zip(batch, shape))}
    axes.tie(call, left, [*batch, "rows", "inner"])
    axes.tie(call, right, [*batch, "inner", "columns"])
    for name, _ in bias:
        axes.tie(call, name, [*batch, "rows", "columns"])
    axes.cuts = {label: [place] for place, label in enumerate([*batch, "rows", "columns"])}
    axes.cuts.update({} if bias else {"inner": [SUMMED]})
    axes.terms = a.shape[-1]


def _linear(call: Call, axes: Axes) -> None:
    leading = _leading(call.arguments["input"].dim() - 1)
    axes.tie(call, "input", [*leading, "inner"])
    axes.tie(call, "weight", ["columns", "inner"])
    axes.tie(call, "bias", ["columns"])
    axes.cuts = {label: [place] for place, label in enumerate(leading)}
    axes.terms = axes.sizes["inner"]


def _convolution(call: Call, axes: Axes) -> None:
    image, weight = call.arguments["input"], call.arguments["weight"]
    if image.dim() != weight.dim():
        raise ValueError("no batch")
    space = image.dim() - 2
    into, out = ("channels", "filters") if call.get("groups", 1) == 1 else (None, None)
    transposed = call.get("transposed") or "transpose" in call.family
    axes.tie(call, "input", ["batch", into, *_space(space)])
    axes.tie(call, "weight", [*((into, out) if transposed else (out, into)), *[None] * space])
    axes.tie(call, "bias", [out])
    if any(call.get("bias_sizes") or ()):
        axes.tie(call, "bias_sizes", [out])
    axes.tie(call, "grad_output", ["batch", out, *(f"forward.shape[{2 + index}]" for index in range(space))])
    axes.cuts = {"batch": [0, SUMMED]}
    axes.terms = weight[0].numel()
    if "grad_output" in call.arguments:
        axes.terms = max(axes.terms, call.arguments["grad_output"][:, 0].numel())


def _pooling(call: Call, axes: Axes) -> None:
    space = int(re.findall(r"(\d)d", call.family)[0])
    leading = ["batch", "channels"][space + 2 - call.arguments["self"].dim() :]
    axes.tie(call, "self", [*leading, *_space(space)])
    derived = re.fullmatch(r"(avg_pool\dd|max_pool\dd_with_indices)_backward", call.family)
    pooled = [f"forward.shape[{len(leading) + index}]" if derived else None for index in range(space)]
    axes.tie(call, "grad_output indices", [*leading, *pooled])
    axes.cuts = {label: [place] for place, label in enumerate(leading)}


def _upsampling_backward(call: Call, axes: Axes) -> None:
    axes.tie(call, "grad_output input_size", ["batch", "channels", *[None] * (call.arguments["grad_output"].dim() - 2)])
    axes.cuts = {"batch": [0], "channels": [1]}


def _grid_sampler(call: Call, axes: Axes) -> None:
    space = _space(call.arguments["grid"].dim() - 2)
    axes.tie(call, "input self", ["batch", "channels", *space])
    axes.tie(call, "grid", ["batch", *(f"out_{label}" for label in space), None])
    axes.tie(call, "grad_output", ["batch", "channels", *(f"out_{label}" for label in space)])
    axes.cuts = {"batch": [0]}
    if "backward" in call.family:  # every sample may fall on one pixel
        axes.terms = call.arguments["grid"][0, ..., 0].numel()


def _layer_norm(call: Call, axes: Axes) -> None:
    count = len(call.arguments["normalized_shape"])
    leading = _leading(call.arguments["input"].dim() - count)
    features = ["features"] if count == 1 else [f"features{index}" for index in range(count)]
    axes.tie(call, "input grad_out weight bias normalized_shape", [*leading, *features])
    axes.tie(call, "mean rstd", [*leading, *[None] * count])
    backward = "backward" in call.family
    axes.group = math.prod(call.arguments["normalized_shape"])
    axes.cuts = {label: [place, SUMMED if backward else place] for place, label in enumerate(leading)}


def _batch_norm(call: Call, axes: Axes) -> None:
    image = call.arguments["input"]
    for name, tensor in call.tensors():
        if tensor.is_floating_point():
            axes.tie(call, name, ["batch", "channels", *_space(image.dim() - 2)] if tensor.dim() > 1 else ["channels"])
    axes.cuts = {"channels": [1, 0]}
    axes.terms = image.numel() // image.shape[1]
    axes.group = axes.terms if call.get("training", call.get("train", "backward" in call.family)) else None


def _group_norm(call: Call, axes: Axes) -> None:
    space = _space(call.arguments["input"].dim() - 2)
    axes.tie(call, "input grad_out", ["batch", None, *space])
    axes.tie(call, "mean rstd", ["batch", None])
    axes.tie(call, "N", ["batch"])
    axes.tie(call, "HxW", [f"({' * '.join(space) or 1})"])
    axes.cuts = {"batch": [0, SUMMED if "backward" in call.family else 0]}
    axes.terms = call.arguments["input"][0].numel()


def _dims(call: Call, count: int) -> list[int]:
    dims = call.get("dim")
    return [dim % count for dim in ([dims] if isinstance(dims, int) else dims or range(count))]


def _along_an_axis(call: Call, axes: Axes) -> None:
    labels = _plain(call.tensors()[0][1].dim())
    _tie_tensors(call, axes, labels)
    dims = _dims(call, len(labels))
    axes.cuts = {label: [place] for place, label in enumerate(labels) if place not in dims}
    axes.terms = axes.sizes[labels[dims[0]]]


def _reduction(call: Call, axes: Axes) -> None:
    if "other" in call.arguments or any(isinstance(value, str) for value in call.arguments.values()):
        raise ValueError("not a plain reduction")
    labels = _plain(call.arguments["self"].dim())
    axes.tie(call, "self", labels)
    dims = _dims(call, len(labels))
    for place, label in enumerate(labels):
        if place not in dims:
            axes.cuts[label] = [place if call.get("keepdim") else place - sum(dim < place for dim in dims)]
    if call.family in ("sum", "mean") or norm_power(call):
        axes.cuts.update({labels[dim]: [SUMMED] for dim in dims})


def norm_power(call: Call) -> float | None:
    """The power that a norm sums, if this is one."""
    power = call.get("ord", call.get("p", 2)) if re.fullmatch(_NORMS, call.family) else 0
    power = 2 if power is None else power
    return power if isinstance(power, (int, float)) and 0 < power < 100 else None


def _embedding(call: Call, axes: Axes) -> None:
    leading = _leading(call.arguments["indices"].dim())
    axes.tie(call, "indices", leading)
    axes.tie(call, "grad_output", [*leading, "features"])
    axes.tie(call, "weight", ["table", "features"])
    axes.tie(call, "num_weights", ["table"])
    axes.limits = {"indices": "table"}
    axes.terms = call.arguments["indices"].numel() if "backward" in call.family else 1
    axes.cuts = {"features": [1 if "backward" in call.family else len(leading)]}


def _embedding_bag(call: Call, axes: Axes) -> None:
    offsets, grad = call.arguments["offsets"], call.get("grad")
    bags = len(offsets) - bool(call.get("include_last_offset")) if grad is None else len(grad)
    count = "bags" if len(offsets) == bags else "(bags + 1)"
    axes.tie(call, "indices per_sample_weights", ["length"])
    axes.sizes["bags"] = bags
    axes.tie(call, "offsets", [count])
    axes.tie(call, "weight", ["table", "features"])
    axes.tie(call, "num_weights", ["table"])
    axes.tie(call, "grad", ["bags", "features"])
    if call.get("mode") == 2:
        axes.tie(call, "maximum_indices", ["bags", "features"])
    axes.limits = {"indices": "table", "offsets": "(length + 1)"}
    axes.made = {"offsets": f"torch.arange({count}) * length // bags"}
    axes.cuts, axes.terms = {"features": [1]}, axes.sizes["length"] // (bags if grad is None else 1)
    axes.scratch = axes.sizes["length"] * axes.sizes["features"]


def _nll_loss(call: Call, axes: Axes) -> None:
    if call.arguments["self"].dim() < 2:
        raise ValueError("one sample")
    first, *space = ["batch", *_space(2)] if "2d" in call.family else ["rows"]
    axes.tie(call, "self", [first, "classes", *space])
    axes.tie(call, "weight", ["classes"])
    axes.tie(call, "target grad_output", [first, *space])
    axes.limits = {"target": "classes"}
    axes.cuts = {first: [0]} if "backward" in call.family else {}


def _concatenation(call: Call, axes: Axes) -> None:
    """Label the joined axis as one axis, of which each part keeps its share."""
    tensors = call.arguments["tensors"]
    labels = _plain(max(tensor.dim() for tensor in tensors))
    dim = call.get("dim") % len(labels)
    lengths = [tensor.shape[dim] if tensor.numel() else 0 for tensor in tensors]
    shape, total = list(tensors[lengths.index(max(lengths))].shape), sum(lengths)
    axes.sizes = dict(zip(labels, [*shape[:dim], total, *shape[dim + 1 :]]))
    ends = [f"{labels[dim]} * {end} // {total}" for end in itertools.accumulate(lengths)]
    shares = [f"({ends[0]})", *(f"({end} - {start})" for start, end in zip(ends, ends[1:]))]
    axes.parts["tensors"] = [
        [*labels[:dim], share, *labels[dim + 1 :]] if tensor.dim() == len(labels) else [None]  # an empty cache
        for tensor, share in zip(tensors, shares)
    ]
    if all(tensor.dim() == len(labels) for tensor in tensors):
        axes.labels["tensors"] = [*labels[:dim], None, *labels[dim + 1 :]]
        axes.cuts = {label: [place] for place, label in enumerate(labels) if place != dim}


def _grouped_product(call: Call, axes: Axes) -> None:
    axes.tie(call, "self", ["rows", "inner"])
    axes.tie(call, "mat2", ["inner", "columns"])
    dims = call.arguments["self"].dim(), call.arguments["mat2"].dim()
    grouped = {(2, 3): "rows", (3, 2): "columns", (2, 2): "inner"}.get(dims)
    if grouped:
        axes.made = {"offs": f"torch.tensor({call.arguments['offs'].tolist()}) * {grouped} // {axes.sizes[grouped]}"}
    first = int(dims[0] == dims[1])  # the result then has an axis of groups
    axes.cuts = {label: [first + place] for place, label in enumerate(["rows", "columns"]) if label != grouped}
    axes.terms = axes.sizes["inner"]


def _recurrent(call: Call, axes: Axes) -> None:
    if call.get("batch_sizes"):
        return  # packed sequences keep their sizes
    axes.tie(
        call,
        "input output grad_output",
        ["batch", "steps", None] if call.get("batch_first") else ["steps", "batch", None],
    )
    axes.tie(call, "hx cx grad_hy grad_cy", ["batch", None])
    axes.terms = axes.sizes["steps"] * axes.sizes["batch"] if "backward" in call.family else call.get("hidden_size")


def _lstm_layer(call: Call, axes: Axes) -> None:
    axes.tie(call, "input output grad_output", ["steps", "batch", None])
    axes.tie(call, "hx_ cx_ cx_tmp hy_ cy_ grad_hy grad_cy", ["batch", None])
    backward = "backward" in call.family
    axes.cuts = {"batch": [1, *[SUMMED] * 4, 0] if backward else [1, 0]}
    axes.terms = axes.sizes["steps"] * axes.sizes["batch"] if backward else call.get("hidden_size")


def _recurrent_cell(call: Call, axes: Axes) -> None:
    _tie_tensors(call, axes, ["batch", None])


def _attention_layer(call: Call, axes: Axes) -> None:
    axes.tie(call, "src query key value", ["batch", "steps", None])
    if (mask := call.get("mask")) is not None:
        padding = call.get("mask_type") == 1 and mask.dim() == 2
        axes.tie(call, "mask", ["batch", "steps"] if padding else ["batch", None, "steps", "steps"])
    axes.cuts = {"batch": [0]}
    axes.terms = max(axes.sizes["steps"], call.get("embed_dim"))
    axes.scratch = axes.sizes["batch"] * call.get("num_heads", call.get("num_head")) * axes.sizes["steps"] ** 2


def _attention(call: Call, axes: Axes) -> None:
    query, key, value = (call.arguments[name] for name in ("query", "key", "value"))
    if query.dim() != 4:
        raise ValueError("no heads")
    heads = "heads" if query.shape[1] == key.shape[1] else None
    width = "head_size" if value.shape[3] == query.shape[3] else "value_size"
    axes.tie(call, "query", ["batch", heads, "queries", "head_size"])
    keys = "queries" if call.get("is_causal") and query.shape[2] == key.shape[2] else "keys"
    axes.tie(call, "key", ["batch", heads, keys, "head_size"])
    axes.tie(call, "value", ["batch", heads, keys, width])
    axes.tie(call, "out grad_out grad_out_", ["batch", heads, "queries", width])
    axes.tie(call, "attn_mask attn_bias", ["batch", heads, "queries", keys])
    axes.cuts = {"batch": [0], **({"heads": [1]} if heads else {})}
    axes.terms, axes.scratch = key.shape[2], query[..., 0].numel() * key.shape[2]


def _equal_sizes(call: Call, axes: Axes) -> None:
    """Tie the axes of one size to each other, for an operator that has no rule."""
    by_size: dict[int, str] = {}
    for name, value in call.arguments.items():
        shapes = [tensor.shape for tensor in tensors_in(value)]
        if shapes and len({len(shape) for shape in shapes}) == 1:
            agreed = [sizes[0] if len(set(sizes)) == 1 else 0 for sizes in zip(*shapes)]
            for place, size in enumerate(agreed):
                if size > 1:
                    by_size.setdefault(size, f"{name}_axis{place}")
            axes.tie(call, name, [by_size.get(size) for size in agreed])
    for name in ("size", "sizes", "input_size", "input_sizes"):
        if isinstance(call.arguments.get(name), (list, tuple)):
            axes.tie(call, name, [by_size.get(size) for size in call.arguments[name]])
    target, dim = axes.labels.get("self"), call.get("dim")
    if target and "index" in call.arguments and isinstance(dim, int) and target[dim]:
        axes.limits = {"index": target[dim]}
    if call.get("accumulate") or call.family in ("index_add", "scatter_add", "scatter_reduce"):
        axes.terms = max(tensor.numel() for _, tensor in call.tensors() if not tensor.is_floating_point())
    if call.family == "arange" and len(call.positional) == 1 and isinstance(call.get("end"), int):
        axes.tie(call, "end", ["length"])


_RULES: list[tuple[str, Callable[[Call, Axes], None]]] = [
    (PRODUCTS_OF_TWO_MATRICES, _product),
    ("linear", _linear),
    (r"_?convolution(_backward)?|conv(_transpose)?\dd", _convolution),
    (r"_?(adaptive_)?(avg|max)_pool\dd(_with_indices)?(_backward)?|_?upsample_[a-z_]+\dd(_aa)?", _pooling),
    (r"(native_|_fused_)?(layer|rms)_norm(_backward)?", _layer_norm),
    (r"(_?native_|cudnn_|miopen_)?batch_norm(_backward|_legit\w*)?", _batch_norm),
    (r"native_group_norm(_backward)?", _group_norm),
    (_ALONG_AN_AXIS, _along_an_axis),
    (f"{_REDUCTIONS}|{_NORMS}", _reduction),
    ("embedding|embedding_dense_backward", _embedding),
    ("_embedding_bag(_forward_only|_backward)?", _embedding_bag),
    ("nll_loss(2d)?_(forward|backward)", _nll_loss),
    (r"_?upsample_\w+_backward", _upsampling_backward),
    (r"(cudnn_)?grid_sampler(_\dd)?(_backward)?", _grid_sampler),
    ("cat", _concatenation),
    ("_grouped_mm", _grouped_product),
    ("(_cudnn|miopen)_rnn(_backward)?", _recurrent),
    ("mkldnn_rnn_layer(_backward)?", _lstm_layer),
    (r"_thnn_fused_\w+_cell\w*", _recurrent_cell),
    ("_native_multi_head_attention|_transformer_encoder_layer_fwd", _attention_layer),
    (ATTENTION, _attention),
    ("zeros|ones|full|new_zeros|new_ones|new_full", _filled),
]
