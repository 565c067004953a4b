"""Judges a call of an operator that has run, and decides which device makes its reference.

`pieces` cuts the call up, `comparison` holds each piece against float64 under the bound of `rounding`, and `grade`
names the error. Where the reference runs the very kernel that it judges, or finds a fault, `second_opinions` are asked.
"""

from __future__ import annotations

import re
from typing import Any, Callable

import torch

from casebook.worker.emulators import own_emulator
from casebook.worker.oracle.axes import is_elementwise
from casebook.worker.oracle.call import CPU, Call, Outputs
from casebook.worker.oracle.comparison import STEPWISE, PieceComparison, inputs_overflowed
from casebook.worker.oracle.families import ATTENTION, RECURRENT, is_plain_product
from casebook.worker.oracle.grade import Grade
from casebook.worker.oracle.judgement import Judgement, Uncheckable
from casebook.worker.oracle.pieces import Cutter, Piece
from casebook.worker.oracle.reference import (
    dense_copy,
    evaluate,
    formula_for,
    require_plain,
    wide_settings,
    writes_twice,
)
from casebook.worker.oracle.rounding import Rounding, roundings_for, size_of
from casebook.worker.oracle.second_opinions import second_opinion_on
from casebook.worker.oracle.special_cases import skipped_updates, value_before, why_left_open

_MOST_FOR_THE_CPU = 2**17  # elements; a GPU's call that is no larger gets its whole reference from the CPU
_SCATTERS = re.compile(r"_?embedding\w*backward|_?index_put\w*|index_add|scatter_(add|reduce)|put|histc|bincount")
_MOST_ASTRAY = 0.25  # the share of a result that may have no one right answer, in a call that counts as checked
_SECONDED_ELEMENTS = 2**15  # a second opinion is on a part of about this size
_MOST_SECONDED_ELEMENTS = 2**21
_PIECE = 2**17  # elements that fit the CPU's cache, for a glance
_LEAST_PIECES = 4
_OPTIMISERS = re.compile("_fused_(adamw?|sgd|adagrad)")
_REAL = (torch.float32, torch.float16, torch.bfloat16)


def judge_call(
    call: Call, outputs: Outputs, pictures: bool = False, roundings: dict[str, Rounding] | None = None
) -> Judgement:
    """The judgement on the worst output. `call` holds the inputs as they were before it ran. Raises Uncheckable."""
    if not pictures and suits_a_glance(call, outputs) and (right := _judge_at_a_glance(call, outputs, roundings)):
        return right
    require_plain(outputs.values())
    if call.family == "native_dropout":  # given the mask that it drew, the rest is plain arithmetic
        if call.get("train") is False:
            raise Uncheckable("it drops nothing")
        call, outputs = call.replace({"mask": outputs["result[1]"]}), {"result[0]": outputs["result[0]"]}
    if call.family == "topk" and not call.get("sorted"):
        raise Uncheckable("it has more than one right answer", "no one answer")
    if re.fullmatch(ATTENTION, call.family) and "backward" not in call.family:
        outputs = _with_comparable_logsumexp(call, outputs)
    cutter, allowed = Cutter(call, outputs), roundings or roundings_for(call, outputs)
    if cutter.axes.group in (1, 2):
        raise Uncheckable("it normalises so few values that little but rounding is left", "no one answer")

    def compare(device: Any, pieces: list[Piece]) -> Grade:
        return PieceComparison(call, outputs, allowed, device, pictures).worst_grade(pieces)

    gpu = _gpu_for_reference(call, outputs) if cutter.elements > _MOST_FOR_THE_CPU else None
    grade = (gpu and _grade_on_gpu(gpu, cutter, compare)) or compare(CPU, cutter.pieces_for(CPU))
    if grade.is_wrong and writes_twice(call):
        raise Uncheckable("it writes to one place twice, so either value may end up there", "no one answer")
    if not grade.is_wrong and grade.astray > _MOST_ASTRAY and (reason := why_left_open(call.family)):
        raise Uncheckable(reason, "no one answer")
    about_reference: Judgement = {}
    # A slip in the CPU's float64 kernel would clear that same kernel, and blame a right one on another device.
    if (grade.is_wrong and not formula_for(call.family)) or _reference_runs_same_kernel(call, outputs):
        overruling, about_reference = _second_opinion(call, outputs, allowed, cutter, pictures)
        grade = overruling or grade
    verdict = grade.judgement(
        bool(_SCATTERS.fullmatch(call.family)), in_float64_too="second_opinion" in about_reference
    )
    return {**verdict, **about_reference}


def _with_comparable_logsumexp(call: Call, outputs: Outputs) -> Outputs:
    """Cut the padding off fused attention's logsumexp, or drop it on ROCm, whose base is its own affair."""
    kept = {key: output for key, output in outputs.items() if key != "result[1]"}
    logsumexp = outputs.get("result[1]")
    if logsumexp is None or logsumexp.dim() < 3 or (logsumexp.is_cuda and torch.version.hip):
        return kept
    return {**kept, "result[1]": logsumexp[:, :, : call.arguments["query"].shape[2]]}


def _reference_runs_same_kernel(call: Call, outputs: Outputs) -> bool:
    tensors = [*outputs.values(), *(tensor for _, tensor in call.tensors())]
    if formula_for(call.family) or own_emulator() or any(tensor.is_cuda for tensor in tensors):
        return False
    # A BLAS library has a routine for each type.
    return not is_plain_product(call.family) or tensors[0].dtype not in (torch.float32, torch.float16, torch.bfloat16)


def _second_opinion(
    call: Call, outputs: Outputs, allowed: dict[str, Rounding], cutter: Cutter, pictures: bool
) -> tuple[Grade | None, Judgement]:
    """A grade, if a opinion finds the kernel wrong in float64 too, and what the verdict should say of its reference."""
    axis = max(cutter.axes.cuts, key=lambda axis: cutter.axes.sizes.get(axis, 1), default="")
    size = cutter.axes.sizes.get(axis, 1)
    length = min(size, max(1, size * _SECONDED_ELEMENTS // max(cutter.elements, 1)))
    trial, opinion = second_opinion_on(call), second_opinion_on(call)
    if not (trial and opinion) or cutter.elements * length // size > _MOST_SECONDED_ELEMENTS or inputs_overflowed(call):
        return None, {"same_kernel": True}
    try:
        part = Piece(axis, 0, length) if length < size else Piece()
        if not PieceComparison(call, outputs, allowed, CPU, False, trial).is_overruled_on(part):
            return None, {}
        grade = PieceComparison(call, outputs, allowed, CPU, pictures, opinion).worst_grade(cutter.pieces_for(CPU))
    except Exception:  # a form of the call that this release's decomposition does not take
        return None, {"same_kernel": True}
    return grade, {"second_opinion": opinion.name} if grade.is_wrong else {}


def _gpu_for_reference(call: Call, outputs: Outputs) -> Any:
    """The GPU that the call ran on, unless only the CPU can make this reference."""
    # torch holds a lock around a recurrent layer on the GPU, so a second one there would wait for ever.
    if STEPWISE.fullmatch(call.family) or re.fullmatch(RECURRENT, call.family) or own_emulator():
        return None
    tensors = [*outputs.values(), *(tensor for _, tensor in call.tensors())]
    return next((tensor.device for tensor in tensors if tensor.is_cuda), None)


def _grade_on_gpu(gpu: Any, cutter: Cutter, compare: Callable[[Any, list[Piece]], Grade]) -> Grade | None:
    """The GPU's own grade, if the CPU agrees with it on a few slices. None leaves the whole call to the CPU."""
    axis = cutter.axis_for_spot_checks()
    if not axis:  # an output is summed over the whole call, so no slice of the work can vouch for it
        return None
    try:
        grade = compare(gpu, cutter.pieces_for(gpu))
    except (RuntimeError, Uncheckable):  # no float64 kernel there, or no room
        return None
    worst = grade.worst_place[cutter.dim_of(grade.key, axis)] if grade.is_wrong else None
    return grade if compare(CPU, cutter.spots(axis, worst)).is_wrong == grade.is_wrong else None


def suits_a_glance(call: Call, outputs: Outputs) -> bool:
    """Whether it is a large elementwise call on the CPU, as most of an optimiser's are."""
    tensors = [*outputs.values(), *(tensor for _, tensor in call.tensors())]
    shape = tensors[0].shape
    if shape.numel() < _LEAST_PIECES * _PIECE or formula_for(call.family) or "out" in call.arguments:
        return False
    if not (is_elementwise(call) or _OPTIMISERS.fullmatch(call.family)):
        return False
    are_alike = all(it.dim() == 0 or (it.shape == shape and it.is_contiguous()) for it in tensors)
    return (
        are_alike
        and all(it.device.type == "cpu" for it in tensors)
        and all(it.dtype in _REAL for it in outputs.values())
    )


def _judge_at_a_glance(call: Call, outputs: Outputs, roundings: dict[str, Rounding] | None) -> Judgement | None:
    """The judgement if the call is right. Its first piece, and any that does not plainly pass, is judged in full."""
    flat_call = call.map(lambda _, tensor: tensor.detach().view(-1) if tensor.dim() else tensor)
    flat_outputs = {key: output.detach().view(-1) for key, output in outputs.items()}
    roundings, settings, found = roundings or roundings_for(call, outputs), wide_settings(call, "cpu"), []
    total = next(iter(outputs.values())).numel()
    for start in range(0, total, _PIECE):
        piece = _from(start, flat_call)
        got = {key: output[start : start + _PIECE] for key, output in flat_outputs.items()}
        if not start or not _plainly_passes(piece.replace(settings), got, roundings):
            found.append(judge_call(piece, got, False, roundings))
            if found[-1]["kind"] != "right":
                return None
    return {**found[0], "summary": f"all {total:,} values are right"}


def _from(start: int, call: Call) -> Call:
    return call.map(lambda _, tensor: tensor[start : start + _PIECE] if tensor.dim() else tensor)


def _plainly_passes(piece: Call, got: Outputs, roundings: dict[str, Rounding]) -> bool:
    """Whether every input is finite, every value is within its strictest bound, and no update was skipped."""
    copies = piece.map(lambda _, tensor: dense_copy(tensor, "cpu"))
    if not all(abs(float(tensor.sum())) < float("inf") for _, tensor in copies.tensors() if tensor.is_floating_point()):
        return False
    for key, expected in evaluate(copies).items():
        rounding, before = roundings[key], value_before(piece, key)
        error = got[key].double().sub_(expected).abs_()
        if not float(error.sub_(size_of(expected), alpha=rounding.relative).max()) <= rounding.floor:
            return False
        if before is not None and skipped_updates(before, got[key], expected, rounding.eps, rounding.floor):
            return False
    return True
