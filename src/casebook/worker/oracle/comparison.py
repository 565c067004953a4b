"""Compares the outputs of a call with float64 references, one piece at a time.

A value first gets the bound that its size alone allows, which is cheap and is enough for most. Only a piece that fails
that gets a second look, with the spread of its terms, the operator's other right answers and, for some operators, the
CPU's answer in the same type.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Any, Callable

import torch

from casebook.worker.oracle import HEADROOM
from casebook.worker.oracle.axes import SUMMED, is_elementwise, norm_power
from casebook.worker.oracle.call import Call, Outputs
from casebook.worker.oracle.families import is_attention_backward
from casebook.worker.oracle.grade import Grade
from casebook.worker.oracle.judgement import Uncheckable
from casebook.worker.oracle.pieces import Cutter, Piece
from casebook.worker.oracle.reference import dense_copy, evaluate, is_inexact, wide_settings
from casebook.worker.oracle.rounding import Rounding, bias_size, size_of, smoothed, squared_spreads
from casebook.worker.oracle.second_opinions import SecondOpinion
from casebook.worker.oracle.special_cases import holds_nan, is_right_too, owed_nans, skipped_updates, value_before

# The CPU's answer in the same type may be right too, where float64 has another.
STEPWISE = re.compile(r"_?upsample_nearest\w+|\w*_loss\w*|arange|linspace|logspace|hist(c|ogram\w*)|renorm")
# The last bit of an input or a setting decides which way these go, so their two answers may be far apart.
_JUMPS = re.compile(
    r"_?upsample_nearest\w+|hist(c|ogram\w*)|(_foreach_)?(floor_divide|remainder|fmod|round|threshold|hardshrink)"
    r"|(threshold|hard\w+|softshrink|logit|\w*margin_loss)_backward"
)
_OVERWRITES = ("copy", "fill", "zero", "zeros_like", "ones_like", "full_like")
_BEYOND_DOUBT = 2500.0  # bounds; after such an error, the other pieces are spared the second look


class PieceComparison:
    """One pass over some pieces of a call, with references made on one device."""

    def __init__(
        self,
        call: Call,
        outputs: Outputs,
        roundings: dict[str, Rounding],
        device: Any,
        pictures: bool,
        opinion: SecondOpinion | None = None,
    ) -> None:
        self._call, self._outputs, self._roundings = call, outputs, roundings
        self._device, self._pictures, self._opinion = device, pictures, opinion
        self._holds_nan = holds_nan(call)
        self._cutter, self._elementwise = Cutter(call, outputs), is_elementwise(call)
        self._integers_only = not any(is_inexact(output.dtype) for output in outputs.values())
        self._inputs_overflowed = functools.lru_cache(None)(functools.partial(inputs_overflowed, call))
        self._grades: dict[str, Grade] = {}

    def worst_grade(self, pieces: list[Piece]) -> Grade:
        totals: Outputs = {}
        owed_to_totals: Outputs = {}
        for piece in pieces:
            copies, expected = self._reference(piece)
            spreads = functools.lru_cache(None)(functools.partial(squared_spreads, copies, expected))
            owed = owed_nans(copies, expected) if self._holds_nan and holds_nan(copies) else {}
            expected = self._opinion.corrected(copies, expected) if self._opinion else expected
            for key in [key for key in expected if key in self._outputs and self._outputs[key].numel()]:
                if piece.axis and self._cutter.dim_of(key, piece.axis) == SUMMED:
                    totals[key] = totals.get(key, 0) + self._part_of_total(expected[key], piece)
                    if key in owed:
                        owed_to_totals[key] = owed[key] | owed_to_totals.get(key, False)
                else:
                    self._grade_slices(key, piece, copies, expected, spreads, owed.get(key))
        for key, total in totals.items():
            self._grade_total(key, total, pieces, owed_to_totals.get(key))
        if not self._grades:
            raise Uncheckable("it gives nothing to compare")
        # Where all is well, the picture is of the main result.
        grades = self._grades.values()
        worst = max(grades, key=lambda grade: max(grade.ratio, 1) if self._pictures else grade.ratio)
        worst.astray = max(grade.astray for grade in grades)
        return worst

    def is_overruled_on(self, piece: Piece) -> bool:
        """Whether the opinion finds the float64 kernel wrong on this piece."""
        assert self._opinion
        self._opinion.corrected(*self._reference(piece))
        return self._opinion.overruled

    def _reference(self, piece: Piece, own_type: bool = False) -> tuple[Call, Outputs]:
        """Copies of a piece's inputs, and what they should give: in float64, or on the CPU in the script's own type."""
        call = self._cutter.call_for(piece)
        device, wide = "cpu" if own_type else self._device, not (own_type or self._integers_only)
        copies = call.map(lambda _, tensor: dense_copy(tensor, device, wide)).replace(wide_settings(call, device, wide))
        written = call.written
        return copies, evaluate(copies.map(lambda name, tensor: tensor.clone() if name in written else tensor))

    def _grade_slices(
        self, key: str, piece: Piece, copies: Call, expected: Outputs, spreads: Callable[[], Outputs], owed: Any
    ) -> None:
        """Grade the part of an output that this piece alone decides. `owed` marks where it must be NaN."""
        dim = self._cutter.dim_of(key, piece.axis) if piece.axis else 0
        got = self._outputs[key].narrow(dim, piece.start, piece.length) if piece.axis else self._outputs[key]
        if got.numel() != expected[key].numel():
            if key in ("result", "result[0]"):
                raise Uncheckable("its reference has another shape")
            return  # workspace, which differs from one device to the next
        got = dense_copy(got, self._device)
        wanted = expected[key].reshape(got.shape).to(got.device, got.dtype)

        grade = self._grade_of(key)
        size, bound, ratio = grade.first_look(got, wanted)
        if float(ratio.max()) > 1 and not _loses_counts(copies, got, wanted, grade.rounding):
            if grade.rounding.relative and grade.ratio < _BEYOND_DOUBT:
                grade.count_astray(got, wanted, size)
                spread = spreads()[key].sqrt().reshape(got.shape).to(got.device)
                spread = spread if self._elementwise else smoothed(copies, spread)
                bound = grade.rounding.bound(size + bias_size(copies), spread)
                ratio = grade.ratios(got, wanted, bound)
            if (
                float(ratio.max()) > 1
                and (right := is_right_too(copies, key, got, expected, grade.rounding)) is not None
            ):
                ratio = ratio.masked_fill(right, 0)
            if float(ratio.max()) > 1 and (self._elementwise or STEPWISE.fullmatch(copies.family)):
                ratio = torch.minimum(ratio, self._ratios_in_own_type(piece, grade, got, wanted))
        if (before := value_before(copies, key)) is not None:
            bound, ratio = _with_updates_owed(grade, before, got, wanted, bound, ratio)
        if is_attention_backward(copies.family) and not self._holds_nan:
            grade.count_open(wanted)
        wanted, ratio = _with_nans_owed(owed, got, wanted, ratio)
        grade.add(got, wanted, bound, ratio, dim, piece.start)

    def _part_of_total(self, result: Any, piece: Piece) -> Any:
        """What a piece adds to a summed output. A norm sums powers, and a mean weighs each piece by its length."""
        if power := norm_power(self._call):
            return result**power
        return result * (piece.length / self._cutter.axes.sizes[piece.axis]) if self._call.family == "mean" else result

    def _grade_total(self, key: str, total: Any, pieces: list[Piece], owed: Any) -> None:
        """Grade an output that every piece adds to, such as a weight's gradient."""
        grade, got, power = self._grade_of(key), dense_copy(self._outputs[key], self._device), norm_power(self._call)
        wanted = total ** (1 / power) if power else total
        size, bound, ratio = grade.first_look(got, wanted)
        if float(ratio.max()) > 1 and grade.rounding.relative:
            grade.count_astray(got, wanted, size)
        if float(ratio.max()) > 1 and grade.rounding.relative and not power:  # a norm's terms cannot cancel
            squares = sum(
                self._part_of_total(squared_spreads(*self._reference(piece))[key].sqrt(), piece).square()
                for piece in pieces
            )
            bound = grade.rounding.bound(size, smoothed(self._call, squares**0.5))
            ratio = grade.ratios(got, wanted, bound)
        wanted, ratio = _with_nans_owed(owed, got, wanted, ratio)
        grade.add(got, wanted, bound, ratio)

    def _grade_of(self, key: str) -> Grade:
        if key not in self._grades:
            output, rounding = self._outputs[key], self._roundings[key]
            self._grades[key] = Grade(key, output, rounding, self._inputs_overflowed, self._pictures)
        return self._grades[key]

    def _ratios_in_own_type(self, piece: Piece, grade: Grade, got: Any, wanted: Any) -> Any:
        """The ratios against the CPU in the script's own type, where a tail may vanish or a step move."""
        try:
            copies, outputs = self._reference(piece, own_type=True)
            own = dense_copy(outputs[grade.key], got.device).to(got.dtype)
        except (RuntimeError, KeyError):
            return torch.full_like(got, math.inf, dtype=torch.float64)
        if not grade.rounding.relative:
            return grade.ratios(got, own, 0)
        # Where the call ran on the CPU, that is its own answer. So it counts only as far as rounding explains it.
        inputs = [tensor for _, tensor in copies.tensors() if tensor.is_floating_point() and tensor.numel()]
        largest = max((float(tensor.double().nan_to_num(0.0, 0.0, 0.0).abs().max()) for tensor in inputs), default=0)
        lost, rounding = (own - wanted).abs(), grade.rounding.relative * largest
        jumps = not self._opinion and (_JUMPS.fullmatch(copies.family) or copies.get("rounding_mode"))
        explained = lost.isfinite() if jumps else lost <= max(rounding, 0 if self._opinion else grade.rounding.relative)
        bound = grade.rounding.bound(size_of(own))
        if self._elementwise:  # what the CPU loses to rounding its inputs, another device may lose a few times over
            bound = bound + HEADROOM**2 * float(lost.masked_fill(~(lost <= rounding / HEADROOM), 0).max())
        return grade.ratios(got, torch.where(explained, own, wanted), bound)


def _loses_counts(call: Call, got: Any, wanted: Any, rounding: Rounding) -> bool:
    """Whether a histogram has lost values. Rounding may only move one to the next bin."""
    return call.family == "histc" and float(got.sum()) < (1 - rounding.relative) * float(wanted.sum())


def _with_updates_owed(grade: Grade, before: Any, got: Any, wanted: Any, bound: Any, ratio: Any) -> tuple[Any, Any]:
    """The bounds and the ratios, where a value that was due to move and did not is wrong."""
    found = skipped_updates(before, got, wanted, grade.rounding.eps, grade.rounding.floor)
    if not found:
        return bound, ratio
    skipped, unseen = found
    grade.count_skipped(skipped)
    return torch.where(skipped, unseen, bound), torch.where(skipped, (got - wanted).abs() / unseen, ratio)


def _with_nans_owed(owed: Any, got: Any, wanted: Any, ratio: Any) -> tuple[Any, Any]:
    """The reference and the ratios, where a finite value in the place of a NaN that is owed is wrong."""
    if owed is None:
        return wanted, ratio
    owed = owed.reshape(got.shape).to(got.device)
    return wanted.masked_fill(owed, math.nan), ratio.masked_fill(owed, 0).masked_fill_(owed & got.isfinite(), math.inf)


def inputs_overflowed(call: Call) -> bool:
    """Whether an input holds NaN, or numbers whose squares overflow. A mask's -inf does not count."""
    skipped = ["out", "logsumexp", *(["self"] if call.family in _OVERWRITES else [])]
    inputs = [tensor.detach() for name, tensor in call.tensors() if name not in skipped]
    inputs = [t for t in inputs if t.is_floating_point() and t.numel() and t.element_size() > 1]
    return not all(float(tensor.max()) < 1e18 for tensor in inputs)
