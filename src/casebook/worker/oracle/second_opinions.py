"""Second opinions on a CPU kernel, whose float64 form shares any slip in its logic.

Each works the result out in another way. It gives the float64 kernel's outputs, corrected where it is sure.
"""

from __future__ import annotations

import re
from typing import Any, Callable

import torch

from casebook.worker.oracle.call import Call, Outputs, resolve
from casebook.worker.oracle.judgement import SecondOpinionKind
from casebook.worker.oracle.rounding import size_of
from casebook.worker.torch_internals import decomposition_of, schema_of

# Those that torch writes out in simpler operators, and that agree with healthy kernels on torch's own test inputs.
_DECOMPOSED = re.compile(
    r"native_(layer|group|batch)_norm(_backward)?|_weight_norm_interface|renorm|_(log_)?softmax(_backward_data)?"
    r"|nll_loss(2d)?_(forward|backward)|(mse|huber|smooth_l1|soft_margin|multi_margin)_loss"
    r"|multilabel_margin_loss_forward|binary_cross_entropy(_backward|_with_logits)?"
    r"|(gelu|silu|mish|elu|softplus|leaky_relu|hardswish|hardsigmoid|logit|glu|_prelu_kernel)(_backward)?"
    r"|log_sigmoid_forward|(hard|soft)shrink|_adaptive_avg_pool2d|upsample_((bi|tri)?linear|bicubic)\dd|grid_sampler_2d"
    r"|(reflection|replication)_pad\dd|im2col|col2im|unfold_backward|pixel_(un)?shuffle|channel_shuffle|roll|tri[lu]"
    r"|embedding_dense_backward|index_add|var|std|(var|std)_mean|logsumexp|logaddexp2?|linalg_cross|addr|lerp"
)
# A gradient that depends on nothing but the forward call's arguments.
_DIFFERENCED = re.compile(
    r"(_?(adaptive_)?avg_pool\dd|_?upsample_\w+|(reflection|replication)_pad\dd|convolution|grid_sampler_\dd"
    r"|_[cp]dist|(mse|huber|smooth_l1|(soft|multi|multilabel)_margin)_loss)_backward"
)
_ANTIALIASED = re.compile("_upsample_bi(linear|cubic)2d_aa")
_SURE_FROM = 1e-4  # of a value's size; a float64 kernel may hold a constant in float32
_STEP = 1e-6
_WITHOUT_PRODUCTS = 2  # cdist's mode that stays exact near zero
_MOST_SLOPES = 300
_MOST_ELEMENTS = 2**26  # that the forward calls of one search may read


class SecondOpinion:
    """Corrects a reference by other means. `overruled` says whether it has corrected anything yet."""

    def __init__(self, name: SecondOpinionKind, correct: Callable[[Call, Outputs], Outputs]) -> None:
        self.name, self._correct = name, correct
        self.overruled = False

    def corrected(self, call: Call, kernels: Outputs) -> Outputs:
        """Check and correct `kernels`, which the kernel gave for the float64 copies in `call`."""
        outputs = dict(kernels)
        for key, own in self._correct(call, kernels).items():
            theirs = kernels.get(key)
            if theirs is None or not theirs.is_floating_point() or own.numel() != theirs.numel():
                continue
            own = own.reshape(theirs.shape).to(theirs.dtype)
            differs = own.isfinite() & ~((own - theirs).abs() <= _SURE_FROM * size_of(own))
            if differs.any():
                outputs[key], self.overruled = torch.where(differs, own, theirs), True
        return outputs


def second_opinion_on(call: Call) -> SecondOpinion | None:
    if not call.name.startswith("aten.") or any(tensor.is_complex() for _, tensor in call.tensors()):
        return None
    if _DIFFERENCED.fullmatch(call.family):
        return SecondOpinion("finite differences", _Differences().gradients)
    if _is_antialiased(call):
        return SecondOpinion("definition", lambda call, _: _antialiased(call))
    if _DECOMPOSED.fullmatch(call.family) and decomposition_of(resolve(call.name)):
        return SecondOpinion("decomposition", _decomposed)
    return None


def _decomposed(call: Call, _: Outputs) -> Outputs:
    written = call.written
    call = call.map(lambda name, tensor: tensor.clone() if name in written else tensor)
    args, kwargs = call.split_arguments()
    return call.outputs(decomposition_of(resolve(call.name))(*args, **kwargs))


def _is_antialiased(call: Call) -> bool:
    """Kernels differ on where the samples lie if corners are aligned, and round on the way for bytes."""
    is_real = _ANTIALIASED.fullmatch(call.family) and "self" in call.arguments and call.get("self").is_floating_point()
    return bool(is_real and not call.get("align_corners"))


def _antialiased(call: Call) -> Outputs:
    """Resize by the definition: each pixel is a weighted mean, under a filter that widens as the image shrinks."""
    image = call.arguments["self"]
    for dim, count, factor in zip((-2, -1), call.arguments["output_size"], map(call.get, ("scales_h", "scales_w"))):
        size = image.shape[dim]
        if count != size:
            step = 1 / factor if factor else size / count
            sources, targets = (torch.arange(length, dtype=image.dtype) + 0.5 for length in (size, count))
            distance = (sources[:, None] - targets * step).abs() / max(step, 1)
            weights = _keys_cubic(distance) if "cubic" in call.family else (1 - distance).clamp(min=0)
            image = (image.movedim(dim, -1) @ (weights / weights.sum(0))).movedim(-1, dim)
    return {"result": image}


def _keys_cubic(x: Any) -> Any:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)


class _Differences:
    """Holds a backward kernel's gradients against the slopes of its forward operator.

    One slope along a random direction vouches for every value at once. Where it disagrees, halving finds the values.
    """

    def __init__(self) -> None:
        self._slopes_left, self._elements_left = _MOST_SLOPES, _MOST_ELEMENTS

    def gradients(self, call: Call, kernels: Outputs) -> Outputs:
        forward, found = _forward_of(call), {}
        incoming = call.arguments[call.positional[0]]
        for key, name in zip(("result[0]", "result[1]") if "result" not in kernels else ["result"], forward.positional):
            if key in kernels and kernels[key].numel():
                found[key] = self._gradient(forward, name, incoming, kernels[key])
        return found

    def _gradient(self, forward: Call, name: str, incoming: Any, claimed: Any) -> Any:
        point, gradient = forward.arguments[name], claimed.reshape(-1).clone()
        step, typical = _STEP * (float(point.abs().max()) or 1.0), float(size_of(gradient).min())
        direction = torch.rand(len(gradient), dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.5

        def moved(start: int, stop: int, sign: int) -> Any:
            shifted = point.clone()
            shifted.view(-1)[start:stop] += sign * step * direction[start:stop]
            call = forward.replace({name: shifted})
            return next(iter((_antialiased(call) if _is_antialiased(call) else call.run()).values()))

        def slope(high: Any, low: Any) -> float:
            return float(((high - low) * incoming).sum()) / step

        spans = [(0, len(gradient))]
        while spans and self._slopes_left > 0 and self._elements_left > 0:
            start, stop = spans.pop()
            self._slopes_left, self._elements_left = self._slopes_left - 1, self._elements_left - 2 * point.numel()
            above, below = moved(start, stop, 1), moved(start, stop, -1)
            terms, measured = gradient[start:stop] * direction[start:stop], slope(above, below) / 2
            if abs(measured - float(terms.sum())) <= _SURE_FROM * max(float(terms.norm()), typical):
                continue
            if stop - start > 1:
                spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                continue
            here = moved(start, stop, 0)
            # At a kink the two sides differ, and a kernel may take either. Rounding has its say in both as well.
            doubt = (
                abs(slope(above, here) - slope(here, below)) + 2.0**-48 * float((here * incoming).abs().max()) / step
            )
            if abs(measured - float(terms.sum())) > 100 * doubt or terms.isnan().any():
                gradient[start] = measured / direction[start]
        return gradient


def _forward_of(backward: Call) -> Call:
    family = backward.family[: -len("_backward")]
    name = f"aten.{family}{'_forward' if family.endswith('dist') else ''}.default"
    incoming = backward.arguments[backward.positional[0]]
    space = re.search(r"(\d)d", name)
    stand_ins: dict[str, Any] = {"compute_mode": _WITHOUT_PRODUCTS}
    if space:
        stand_ins["output_size"] = list(incoming.shape[-int(space[1]) :])
    if "input_size" in backward.arguments:  # the operator is linear, so any input will do
        stand_ins["self"] = incoming.new_zeros(backward.arguments["input_size"])
    names = [parameter.name for parameter in schema_of(resolve(name)).arguments]
    return Call(name, [backward.get(name, stand_ins.get(name)) for name in names], {})
