"""Compares the outputs of a call with float64 references, one piece at a time.

A value first gets the bound that its size alone allows, which is cheap and is enough for most. Only a piece that fails
that gets a second look, with the spread of its terms and, for some operators, the CPU's answer in the same type.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Any, Callable

import torch

from casebook.worker.hunt.allowance import Allowance, bias_size, size_of, smoothed, squared_spreads
from casebook.worker.hunt.axes import SUMMED, is_elementwise, norm_power
from casebook.worker.hunt.call import Call, Outputs, Uncheckable
from casebook.worker.hunt.grading import Grade
from casebook.worker.hunt.pieces import Cutter, Piece
from casebook.worker.hunt.reference import dense_copy, evaluate, is_inexact, picked_values, wide_settings
from casebook.worker.oracle import HEADROOM

# The last bit of an input decides which way these go, so the CPU's answer in the same type is right too.
STEPWISE = re.compile(r"_?upsample_nearest\w+|grid_sampler\w*|\w*_loss\w*|arange|linspace|logspace|histogram\w*|renorm")
_OVERWRITES = ("copy", "fill", "zero", "zeros_like", "ones_like", "full_like")
_BEYOND_DOUBT = 2500.0  # bounds; after such an error, the other pieces are spared the second look


class Comparison:
    """One pass over some pieces of a call, with references made on one device."""

    def __init__(
        self, call: Call, outputs: Outputs, allowances: dict[str, Allowance], device: Any, pictures: bool
    ) -> None:
        self._call, self._outputs, self._allowances = call, outputs, allowances
        self._device, self._pictures = device, pictures
        self._cutter, self._elementwise = Cutter(call, outputs), is_elementwise(call)
        self._integers_only = not any(is_inexact(output.dtype) for output in outputs.values())
        self._inputs_overflowed = functools.lru_cache(None)(functools.partial(_inputs_overflowed, call))
        self._grades: dict[str, Grade] = {}

    def worst_grade(self, pieces: list[Piece]) -> Grade:
        totals: Outputs = {}
        for piece in pieces:
            copies, expected = self._reference(piece)
            spreads = functools.lru_cache(None)(functools.partial(squared_spreads, copies, expected))
            for key in [key for key in expected if key in self._outputs and self._outputs[key].numel()]:
                if piece.axis and self._cutter.dim_of(key, piece.axis) == SUMMED:
                    totals[key] = totals.get(key, 0) + self._part_of_total(expected[key], piece)
                else:
                    self._grade_slices(key, piece, copies, expected[key], spreads)
        for key, total in totals.items():
            self._grade_total(key, total, pieces)
        if not self._grades:
            raise Uncheckable("it gives nothing to compare")
        # Where all is well, the picture is of the main result.
        return max(self._grades.values(), key=lambda grade: max(grade.ratio, 1) if self._pictures else grade.ratio)

    def _reference(self, piece: Piece, own_type: bool = False) -> tuple[Call, Outputs]:
        """Copies of a piece's inputs, and what they should give: in float64, or on the CPU in the script's own type."""
        call = self._cutter.call_for(piece)
        device, wide = "cpu" if own_type else self._device, not (own_type or self._integers_only)
        copies = call.map(lambda _, tensor: dense_copy(tensor, device, wide)).replace(wide_settings(call, device, wide))
        written = call.written
        return copies, evaluate(copies.map(lambda name, tensor: tensor.clone() if name in written else tensor))

    def _grade_slices(self, key: str, piece: Piece, copies: Call, wanted: Any, spreads: Callable[[], Outputs]) -> None:
        """The part of an output that this piece alone decides."""
        dim = self._cutter.dim_of(key, piece.axis) if piece.axis else 0
        got = self._outputs[key].narrow(dim, piece.start, piece.length) if piece.axis else self._outputs[key]
        if got.numel() != wanted.numel():
            if key in ("result", "result[0]"):
                raise Uncheckable("its reference has another shape")
            return  # workspace, which differs from one device to the next
        got = dense_copy(got, self._device)
        wanted = wanted.reshape(got.shape).to(got.device, got.dtype)
        got = self._with_equal_answers_accepted(key, copies, got, wanted)

        grade, size = self._grade_of(key), size_of(wanted) if is_inexact(got.dtype) else 0
        bound = grade.allowance.bound(size)
        ratio = grade.ratios(got, wanted, bound)
        if float(ratio.max()) > 1 and grade.allowance.relative and grade.ratio < _BEYOND_DOUBT:
            spread = spreads()[key].sqrt().reshape(got.shape).to(got.device)
            spread = spread if self._elementwise else smoothed(copies, spread)
            bound = grade.allowance.bound(size + bias_size(copies), spread)
            ratio = grade.ratios(got, wanted, bound)
        if float(ratio.max()) > 1 and (self._elementwise or STEPWISE.fullmatch(copies.family)):
            ratio = torch.minimum(ratio, self._ratios_in_own_type(piece, grade, got, wanted))
        grade.add(got, wanted, bound, ratio, dim, piece.start)

    def _part_of_total(self, result: Any, piece: Piece) -> Any:
        """What a piece adds to a summed output. A norm sums powers, and a mean weighs each piece by its length."""
        if power := norm_power(self._call):
            return result**power
        return result * (piece.length / self._cutter.axes.sizes[piece.axis]) if self._call.family == "mean" else result

    def _grade_total(self, key: str, total: Any, pieces: list[Piece]) -> None:
        """An output that every piece adds to, such as a weight's gradient."""
        grade, got, power = self._grade_of(key), dense_copy(self._outputs[key], self._device), norm_power(self._call)
        wanted = total ** (1 / power) if power else total
        size = size_of(wanted) if is_inexact(got.dtype) else 0
        bound = grade.allowance.bound(size)
        ratio = grade.ratios(got, wanted, bound)
        if float(ratio.max()) > 1 and grade.allowance.relative and not power:  # a norm's terms cannot cancel
            squares = sum(
                self._part_of_total(squared_spreads(*self._reference(piece))[key].sqrt(), piece).square()
                for piece in pieces
            )
            bound = grade.allowance.bound(size, smoothed(self._call, squares**0.5))
            ratio = grade.ratios(got, wanted, bound)
        grade.add(got, wanted, bound, ratio)

    def _grade_of(self, key: str) -> Grade:
        if key not in self._grades:
            output, allowance = self._outputs[key], self._allowances[key]
            self._grades[key] = Grade(key, output, allowance, self._inputs_overflowed, self._pictures)
        return self._grades[key]

    def _with_equal_answers_accepted(self, key: str, copies: Call, got: Any, wanted: Any) -> Any:
        """`got`, with the reference's answer wherever it gave another that is just as right."""
        is_index = key == "result[1]" or copies.family in ("argmax", "argmin")
        if is_index and not torch.equal(got, wanted) and (picked := picked_values(copies, got)) is not None:
            right = picked_values(copies, wanted)
            return torch.where((picked == right) | right.isnan(), wanted, got)
        if copies.family in ("_euclidean_dist", "_cdist_forward") and copies.get("p") in (None, 2):
            # It is the root of |x|^2 + |y|^2 - 2xy, and near zero a root magnifies what that sum rounds away.
            first, second = (copies.get(name).square().sum(-1).to(got.device) for name in ("x1", "x2"))
            rounding = self._allowances[key].relative / 32 * (first[..., :, None] + second[..., None, :])
            return torch.where((got * got.abs() - wanted.square()).abs() <= rounding, wanted, got)
        return got

    def _ratios_in_own_type(self, piece: Piece, grade: Grade, got: Any, wanted: Any) -> Any:
        """Against the CPU in the script's own type, in which a tail may vanish or a step fall elsewhere."""
        try:
            copies, outputs = self._reference(piece, own_type=True)
            own = dense_copy(outputs[grade.key], got.device).to(got.dtype)
        except (RuntimeError, KeyError):
            return torch.full_like(got, math.inf, dtype=torch.float64)
        if not grade.allowance.relative:
            return grade.ratios(got, own, 0)
        bound = grade.allowance.bound(size_of(own))
        if self._elementwise:
            # What the CPU loses to rounding its inputs, another device may lose a few times over.
            inputs = [tensor for _, tensor in copies.tensors() if tensor.is_floating_point() and tensor.numel()]
            largest = max((float(tensor.double().abs().max()) for tensor in inputs), default=0)
            lost = (own - wanted).abs()
            lost.masked_fill_(~(lost <= grade.allowance.relative / HEADROOM * largest), 0)
            bound = bound + HEADROOM**2 * float(lost.max())
        return grade.ratios(got, own, bound)


def _inputs_overflowed(call: Call) -> bool:
    """Whether an input holds NaN, or numbers whose squares overflow. A mask's -inf does not count."""
    skipped = ["out", "logsumexp", *(["self"] if call.family in _OVERWRITES else [])]
    inputs = [tensor.detach() for name, tensor in call.tensors() if name not in skipped]
    inputs = [t for t in inputs if t.is_floating_point() and t.numel() and t.element_size() > 1]
    return not all(float(tensor.max()) < 1e18 for tensor in inputs)
