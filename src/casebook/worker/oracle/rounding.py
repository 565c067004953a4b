"""Fits the oracle's rounding bound to any operator, by finding the size and the spread of each of its results."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from casebook.worker.oracle import HEADROOM, input_rounding, rounding_rates
from casebook.worker.oracle.axes import axes_of
from casebook.worker.oracle.call import Call, Outputs
from casebook.worker.oracle.families import _MATRIX_PRODUCT, ATTENTION, PRODUCTS, RECURRENT
from casebook.worker.oracle.reference import evaluate, is_inexact

_CONVOLUTION = re.compile(r"_?convolution(_backward)?|conv(_transpose)?\dd")
_MULTIPLIES = re.compile(
    rf"{PRODUCTS}|{ATTENTION}|linear|_grouped_mm|addbmm|addmv|mv|einsum|tensordot|_?trilinear|bilinear|_?cdist\w*|_euclidean_dist"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd|_?linalg_\w+"
)
_CONVOLVES = re.compile(rf"\w*conv(?!ert)\w*|{RECURRENT}")
# Many rounded steps lie between their inputs and their results.
_COMPOUND = re.compile(
    r"_native_multi_head_attention|_transformer_encoder_layer_fwd|\w*ctc_loss\w*|_?linalg_(?!vector)\w+"
    r"|_?cdist\w*|_euclidean_dist|\w*cholesky\w*|triangular_solve|(cum)?prod|_?upsample_\w+"
)
# How any other operator rounds is unknown, so it is allowed what a sum of at least this many terms is.
_LEAST_TERMS = 256
# And no more than a sum of this many: a longer reduction should be a tree, whose error hardly grows.
_MOST_TERMS = 2**16
_LONGEST_STRICT_PRODUCT = 8192  # a longer sum, as over a vocabulary, may be split into very many narrow parts
BICUBIC = 2  # its weights are polynomials whose terms cancel
_NUDGE = 2.0**-22
_NUDGES = 4


@dataclass(frozen=True)
class Rounding:
    """How far the values of one output may be off. The default, for integers, is not at all."""

    per_size: float = 0.0
    per_spread: float = 0.0
    least_spread: float = 0.0  # as a share of the size
    floor: float = 0.0
    eps: float = 0.0  # of the narrowest type in the call
    largest: float = math.inf  # in the output's type
    terms: int = 0  # how many numbers are summed into one
    may_drift: bool = False  # whether a healthy kernel may keep parts of a sum in fp16 or bf16

    @property
    def relative(self) -> float:
        """The share of its size that every value may be off by."""
        return self.per_size + self.per_spread * self.least_spread

    def bound(self, size: Any, spread: Any = None) -> Any:
        if spread is None:
            return self.relative * size + self.floor
        return self.per_size * size + self.per_spread * torch.maximum(spread, self.least_spread * size) + self.floor


def roundings_for(call: Call, outputs: Outputs) -> dict[str, Rounding]:
    """They depend on this process's device and settings."""
    terms = axes_of(call).terms
    return {key: _allowance(call, output, terms) for key, output in outputs.items()}


def _allowance(call: Call, output: Any, terms: int) -> Rounding:
    inputs = [tensor for _, tensor in call.tensors()]
    eps = max((torch.finfo(tensor.dtype).eps for tensor in [output, *inputs] if is_inexact(tensor.dtype)), default=0.0)
    if not is_inexact(output.dtype):
        return Rounding(eps=eps)
    if not terms and _MATRIX_PRODUCT.fullmatch(call.family):  # one factor is a vector
        terms = min(inputs[-2:], key=lambda factor: factor.dim()).shape[-1]
    terms = terms or max((tensor.numel() for tensor in inputs), default=1) // max(output.numel(), 1)
    narrow, dropped, number = eps > 2.0**-23, _factor_rounding(call, output), torch.finfo(output.dtype)

    is_product = bool(_MATRIX_PRODUCT.fullmatch(call.family)) and not _sums_in_fp16(output)
    is_narrow_convolution = bool(_CONVOLUTION.fullmatch(call.family)) and narrow
    steps = 8 if _COMPOUND.fullmatch(call.family) else 2 if re.fullmatch(ATTENTION, call.family) else 1
    if call.get("interpolation_mode") == BICUBIC:
        steps = 8
    if re.fullmatch(RECURRENT, call.family):  # in full fp32, the libraries' quick tanh and sigmoid show
        steps = 2 if narrow or dropped else 8
    # Winograd and FFT algorithms round more than the plain sum does.
    room = steps * (1 if not _CONVOLVES.fullmatch(call.family) else 2 if narrow or dropped else 4)
    counted = terms if is_product else min(max(terms, _LEAST_TERMS), _MOST_TERMS)
    per_size, per_spread = rounding_rates(eps, counted, dropped)
    # fp16 gradients often lie among the subnormal numbers, whose steps are even. Wider types may flush them to zero.
    subnormal_steps = HEADROOM * (2 if is_product else 4 * steps**4)
    return Rounding(
        per_size=room * per_size,
        per_spread=room * per_spread,
        # An operator of several steps rounds values on the way that are as large as its result.
        least_spread=0.0 if is_product or is_narrow_convolution else 1.0,
        floor=max(subnormal_steps * number.tiny * number.eps, HEADROOM * min(number.tiny, 2.0**-120)),
        eps=eps,
        largest=number.max,
        terms=terms,
        may_drift=narrow and (terms > _LONGEST_STRICT_PRODUCT if is_product else terms > 1 or steps > 1),
    )


def _sums_in_fp16(output: Any) -> bool:
    """Whether the script has asked for that."""
    if not output.is_cuda or output.dtype != torch.float16:
        return False
    try:
        return bool(torch.backends.cuda.matmul.allow_fp16_accumulation)
    except (AttributeError, AssertionError):  # how older releases refuse an unknown setting
        return False


def _factor_rounding(call: Call, output: Any) -> float:
    """What TF32, where it is on, drops of each factor."""
    if output.dtype != torch.float32:
        return 0.0
    if _CONVOLVES.fullmatch(call.family) and output.is_cuda and _convolutions_use_tf32():
        return 2.0**-10
    if not (_MULTIPLIES.fullmatch(call.family) or _CONVOLVES.fullmatch(call.family)):
        return 0.0
    return input_rounding(output)


def _convolutions_use_tf32() -> bool:
    # Of AMD's GPUs, only the MI300 and later have such a mode.
    arch = getattr(torch.cuda.get_device_properties(torch.cuda.current_device()), "gcnArchName", "")
    if torch.version.hip and not arch.startswith(("gfx94", "gfx95")):
        return False
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # the script has mixed the old and new ways of setting it
        return True


def size_of(reference: Any) -> Any:
    """Each value's size, and no less than the typical one's: what is near zero is mostly what is left of a sum."""
    size = reference.abs().nan_to_num_(0.0, 0.0, 0.0)
    sample = size.reshape(-1)[:: max(size.numel() // 2048, 1) | 1].cpu()
    sample = sample[(sample > 0) & (sample < 6e4)]  # neither padding nor a mask
    return size.clamp_(min=float(sample.median())) if len(sample) else size


def bias_size(call: Call) -> Any:
    """A product may be rounded before its bias is added, so the bias counts towards its size."""
    bias = call.get("bias" if call.family == "linear" else "self")
    if call.family not in ("linear", "addmm", "baddbmm", "addmv") or bias is None:
        return 0.0
    return (bias * call.get("beta", 1)).abs().nan_to_num_(0.0, 0.0, 0.0)


def squared_spreads(call: Call, expected: Outputs) -> Outputs:
    """For each value of each output, the sum of the squares of its terms. `call` holds float64 copies.

    Where terms cancel, its root is far larger than the value, and so is the error that rounding leaves.
    """
    if not (_MATRIX_PRODUCT.fullmatch(call.family) or _CONVOLUTION.fullmatch(call.family)):
        return _squared_responses(call, expected)
    scales: dict[str, float] = {
        name: abs(call.arguments[name]) ** 2 for name in ("alpha", "beta") if name in call.arguments
    }
    squares = evaluate(call.map(_squared).replace(scales))
    return {key: square.abs().nan_to_num_(0.0, 0.0, 0.0) for key, square in squares.items()}


def _squared(name: str, tensor: Any) -> Any:
    return tensor if name == "offs" else tensor.abs().square().to(tensor.dtype)


def _squared_responses(call: Call, expected: Outputs) -> Outputs:
    """Where the terms cannot be named, they show in how far an output moves when every input is nudged at random."""
    generators: dict[Any, Any] = {}

    def nudge(_: str, tensor: Any) -> Any:
        if not is_inexact(tensor.dtype):
            return tensor.clone()
        if tensor.device not in generators:
            generators[tensor.device] = torch.Generator(tensor.device).manual_seed(0)
        noise = torch.empty(tensor.shape, dtype=torch.float32, device=tensor.device)
        reach = 3**0.5 * _NUDGE
        return torch.addcmul(tensor, tensor, noise.uniform_(-reach, reach, generator=generators[tensor.device]))

    totals: Outputs = {key: 0.0 for key, value in expected.items() if is_inexact(value.dtype)}
    for _ in range(_NUDGES):
        moved = evaluate(call.map(nudge))
        for key in totals:
            change = (moved[key] - expected[key]).abs().nan_to_num_(0.0, 0.0, 0.0).double() / _NUDGE
            totals[key] = totals[key] + change.square_() / _NUDGES
    return totals


def smoothed(call: Call, spread: Any) -> Any:
    """Nudges may all miss one value, and Winograd mixes neighbours, so each also gets its row's and column's mean."""
    for dim in {0, spread.dim() - 1} if spread.dim() and not _MATRIX_PRODUCT.fullmatch(call.family) else ():
        # One singular matrix would lend its room to the whole batch.
        typical = (
            spread.median(dim, True).values if re.search("linalg|cholesky", call.family) else spread.mean(dim, True)
        )
        spread = torch.maximum(spread, typical)
    return spread
