"""References for operators that have no float64 kernel, or whose CPU kernel is no safe judge of another.

They call only torch and each other, so that a reproducer can carry them. NaN stands where any value is right.
"""

from __future__ import annotations

from typing import Any, Callable

import torch


def attention(query: Any, key: Any, value: Any, is_causal: bool = False, scale: Any = None, **rest: Any) -> Any:
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = rest.get("attn_mask", rest.get("attn_bias"))
    scores = scores if mask is None else scores + mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    scores[scores.amax(-1) < -6e4] = torch.nan  # a row that is masked throughout has no one right answer
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def attention_backward(query: Any, key: Any, value: Any, out: Any, scale: Any = None, **rest: Any) -> Any:
    grad, group = rest.get("grad_out", rest.get("grad_out_")), query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    mask = rest.get("attn_mask", rest.get("attn_bias"))
    scores = query @ key.transpose(-1, -2) * scale + (0 if mask is None else mask)
    if rest.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    weights, peak = scores.softmax(-1), scores.amax(-1, keepdim=True)
    if (peak < -6e4).any():  # a row that is masked throughout attends evenly or not at all, and its output tells which
        even = scores.isfinite().to(out) / scores.isfinite().sum(-1, keepdim=True).clamp(min=1)
        is_even = (peak < -1e20) & ((even @ value - out).abs() <= 0.02 * (even @ value.abs())).all(-1, keepdim=True)
        is_idle = (torch.eq(out, 0).all(-1) | torch.eq(grad, 0).all(-1))[..., None]
        weights = torch.where(peak < -6e4, even.masked_fill(~is_even, torch.nan).masked_fill(is_idle, 0), weights)
    slope = scale * weights * (grad @ value.transpose(-1, -2) - (grad * out).sum(-1, keepdim=True))
    shared = slope.transpose(-1, -2) @ query, weights.transpose(-1, -2) @ grad
    return (slope @ key, *(part.unflatten(1, (-1, group)).sum(2) for part in shared))


def multi_head_attention(query: Any, key: Any, value: Any, mask: Any = None, **rest: Any) -> Any:
    parts = zip((query, key, value), rest["qkv_weight"].chunk(3), rest["qkv_bias"].chunk(3))
    query, key, value = ((x @ w.T + b).unflatten(2, (rest["num_head"], -1)).transpose(1, 2) for x, w, b in parts)
    scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if rest.get("mask_type") == 1 and mask.dim() == 2 else mask
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(mask.bool(), -torch.inf)
    scores[scores.amax(-1) < -6e4] = torch.nan
    weights = scores.softmax(-1)
    output = (weights @ value).transpose(1, 2).flatten(2) @ rest["proj_weight"].T + rest["proj_bias"]
    return output, weights.mean(1) if rest.get("average_attn_weights", True) else weights


def encoder_layer(src: Any, num_heads: int, norm_first: bool, use_gelu: bool, eps: float, **rest: Any) -> Any:
    functional = torch.nn.functional

    def attend(x: Any) -> Any:
        return multi_head_attention(x, x, x, num_head=num_heads, **rest)[0]

    def feed_forward(x: Any) -> Any:
        hidden = (functional.gelu if use_gelu else functional.relu)(x @ rest["ffn_weight_1"].T + rest["ffn_bias_1"])
        return hidden @ rest["ffn_weight_2"].T + rest["ffn_bias_2"]

    for number, block in ((1, attend), (2, feed_forward)):
        norm = src.shape[-1:], rest[f"norm_weight_{number}"], rest[f"norm_bias_{number}"], eps
        if norm_first:
            src = src + block(functional.layer_norm(src, *norm))
        else:
            src = functional.layer_norm(src + block(src), *norm)
    return src


def batch_norm(input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, **rest: Any) -> Any:
    settings = rest["training"], rest["exponential_average_factor"], rest["epsilon"]
    return torch.native_batch_norm(input, weight, bias, running_mean, running_var, *settings)


def batch_norm_backward(input: Any, grad_output: Any, weight: Any, epsilon: float, **rest: Any) -> Any:
    saved = rest["running_mean"], rest["running_var"], rest["save_mean"], rest["save_var"]
    return torch.ops.aten.native_batch_norm_backward(grad_output, input, weight, *saved, True, epsilon, [True] * 3)


def rms_norm(input: Any, normalized_shape: Any, weight: Any, eps: float, **rest: Any) -> Any:
    rstd = (input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True) + eps).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def rms_norm_backward(grad_out: Any, input: Any, normalized_shape: Any, rstd: Any, weight: Any, **rest: Any) -> Any:
    normal, grad = input * rstd, grad_out * (1 if weight is None else weight)
    along = (grad * normal).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return (grad - normal * along) * rstd, (grad_out * normal).reshape(-1, *normalized_shape).sum(0)


def dropout(input: Any, p: float, mask: Any, **rest: Any) -> Any:
    return (input * mask * (1 / (1 - p) if p < 1 else 0),)


def grouped_product(self: Any, mat2: Any, offs: Any = None, **rest: Any) -> Any:
    if offs is None:
        return self @ mat2
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends)]
    if self.dim() == mat2.dim() == 2:
        return torch.stack([self[:, group] @ mat2[group] for group in groups])
    output = self.new_full((self.shape[-2], mat2.shape[-1]), torch.nan)  # nothing is written past the last group
    for index, group in enumerate(groups):
        if self.dim() == 2:
            output[group] = self[group] @ mat2[index]
        else:
            output[:, group] = self[index] @ mat2[:, group]
    return output


def bag_members(indices: Any, offsets: Any, bags: int, mode: int, **rest: Any) -> Any:
    """Each index that counts, with its bag and its share in that bag's result."""
    bag = torch.bucketize(torch.arange(len(indices), device=indices.device), offsets.long(), right=True) - 1
    counts = (indices != rest.get("padding_idx", -1)) & (bag < bags)
    bag, weights = bag[counts], rest.get("per_sample_weights")
    share = torch.ones_like(bag, dtype=torch.float64) if weights is None else weights[counts]
    return indices[counts].long(), bag, (share / bag.bincount()[bag] if mode == 1 else share)[:, None]


def embedding_bag(weight: Any, indices: Any, offsets: Any, mode: int = 0, **rest: Any) -> Any:
    bags = len(offsets) - bool(rest.get("include_last_offset"))
    rows, bag, share = bag_members(indices, offsets, bags, mode, **rest)
    output, members = weight.new_zeros(bags, weight.shape[1]), weight[rows] * share
    if mode == 2:
        return (output.scatter_reduce(0, bag[:, None].expand_as(members), members, "amax", include_self=False),)
    return (output.index_add(0, bag, members),)


def embedding_bag_backward(grad: Any, indices: Any, offsets: Any, num_weights: int, mode: int, **rest: Any) -> Any:
    rows, bag, share = bag_members(indices, offsets, len(grad), mode, **rest)
    output = grad.new_zeros(num_weights, grad.shape[1])
    if mode == 2:
        filled = bag.unique()
        return output.scatter_add(0, rest["maximum_indices"][filled].long(), grad[filled])
    share = share / indices.bincount()[rows, None] if rest["scale_grad_by_freq"] else share
    return output.index_add(0, rows, grad[bag] * share)


def max_pool_2d_backward(grad_output: Any, self: Any, indices: Any, space: int = 2, **rest: Any) -> Any:
    places, values = indices.flatten(-space), grad_output.flatten(-space)
    return torch.zeros_like(self).flatten(-space).scatter_add_(-1, places, values).view_as(self)


def max_pool_3d_backward(**arguments: Any) -> Any:
    return max_pool_2d_backward(space=3, **arguments)


def grid_sampler(self: Any, grid: Any) -> Any:
    return torch.grid_sampler_2d(self, grid, 0, 0, True)


def grid_sampler_backward(self: Any, grid: Any, grad_output: Any) -> Any:
    return torch.ops.aten.grid_sampler_2d_backward(grad_output, self, grid, 0, 0, True, [True, True])


BY_FAMILY: dict[str, Callable[..., Any]] = {
    r"_scaled_dot_product_\w+_attention(_for_cpu)?": attention,
    r"_scaled_dot_product_\w+_attention(_for_cpu)?_backward": attention_backward,
    "(cudnn|miopen)_batch_norm": batch_norm,
    "(cudnn|miopen)_batch_norm_backward": batch_norm_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "_native_multi_head_attention": multi_head_attention,
    "_transformer_encoder_layer_fwd": encoder_layer,
    "native_dropout": dropout,
    "_grouped_mm": grouped_product,
    "_embedding_bag(_forward_only)?": embedding_bag,
    "_embedding_bag_backward": embedding_bag_backward,
    "(adaptive_|fractional_)?max_pool2d(_with_indices)?_backward": max_pool_2d_backward,
    "(adaptive_|fractional_)?max_pool3d(_with_indices)?_backward": max_pool_3d_backward,
    "cudnn_grid_sampler": grid_sampler,
    "cudnn_grid_sampler_backward": grid_sampler_backward,
}
