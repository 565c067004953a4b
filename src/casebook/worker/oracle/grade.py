"""Gathers the oracle's findings on the pieces of one output, and says what sort of error it has and where."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, Callable

import torch

from casebook.worker.oracle import HEADROOM, count_wrong, error_ratios
from casebook.worker.oracle.judgement import Judgement, JudgementKind, judgement
from casebook.worker.oracle.reference import is_inexact
from casebook.worker.oracle.rounding import Rounding, size_of

# Healthy kernels keep parts of some sums in fp16 or bf16. Up to this many bounds, their drift is only noted.
_MOST_DRIFT = 4.0
_PICTURE = 64  # cells a side: few enough that one wrong row is a visible line
_SPOTS = 4
_ASTRAY_FROM = 0.1  # of a value's size
_CLASSES = {"nan": "NaN", "infinite": "infinite", "unwritten": "unwritten", "zero": "zero", "skipped": "not updated"}
_LOST = "finite where an input's NaN should come through"


class Grade:
    def __init__(
        self, key: str, output: Any, rounding: Rounding, inputs_overflowed: Callable[[], bool], pictures: bool
    ) -> None:
        self.key, self.rounding = key, rounding
        self._shape, self._inputs_overflowed = output.shape, inputs_overflowed
        self.ratio = 0.0  # the largest error over its bound
        self.worst_place: list[int] = []
        self.astray = 0.0  # the share of values that are far from the reference, whatever excuses them
        self._error = 0.0
        self._about_worst: Judgement = {}
        self._counts: Counter[str] = Counter()
        self._first = math.inf  # the first wrong element, counted through the whole output
        self._box: list[list[int]] = []  # the first and last wrong place along each dim
        self._sketch = _Sketch(output.shape) if pictures else None

    @property
    def is_wrong(self) -> bool:
        return self.ratio > 1

    def first_look(self, got: Any, expected: Any) -> tuple[Any, Any, Any]:
        """The values' sizes, the bounds that those alone allow, and the ratios."""
        size = size_of(expected) if is_inexact(got.dtype) else 0
        bound = self.rounding.bound(size)
        return size, bound, self.ratios(got, expected, bound)

    def ratios(self, got: Any, expected: Any, bound: Any) -> Any:
        """The oracle's ratios, with zero wherever the call has no one right answer."""
        if not is_inexact(got.dtype):
            return (got != expected).double() * 1e6  # in float64, large integers that differ would be equal
        largest = self.rounding.largest
        ratio = error_ratios(got, expected, bound, largest)
        if not math.isfinite(float(ratio.max())):
            # On the way past the type's range, a kernel may give NaN or stop at its largest number.
            undefined = expected.isnan() | ((expected.abs() + bound >= largest) & ~(got.abs() < largest / 2))
            if self._inputs_overflowed():
                undefined |= ~(got.isfinite() & expected.isfinite())
            ratio.masked_fill_(undefined, 0)
        return ratio

    def count_astray(self, got: Any, expected: Any, size: Any) -> None:
        near = ((got - expected).abs() <= _ASTRAY_FROM * size + self.rounding.floor) | (got == expected)
        self.astray += int((~near & ~expected.isnan()).sum()) / self._shape.numel()

    def count_open(self, expected: Any) -> None:
        """Count the values that a formula leaves open, which it marks with NaN."""
        self.astray += int(expected.isnan().sum()) / self._shape.numel()

    def count_skipped(self, skipped: Any) -> None:
        self._counts["skipped"] += int(skipped.sum())

    def add(self, got: Any, expected: Any, bound: Any, ratio: Any, dim: int = 0, start: int = 0) -> None:
        """Take in the piece that begins at `start` along `dim`."""
        peak = float(ratio.max())
        if self._sketch:
            self._sketch.add(got, expected, ratio, dim, is_worst=peak > self.ratio)
        if peak > 1:
            got, expected = (part if part.is_complex() else part.double() for part in (got, expected))
            self._count(got, expected, ratio)
            self._locate(ratio > 1, dim, start)
            if peak > self.ratio:
                self._remember_worst(expected, bound + torch.zeros_like(ratio), ratio, dim, start)
        self.ratio = max(self.ratio, peak)

    def _count(self, got: Any, expected: Any, ratio: Any) -> None:
        wrong, loose = ratio > 1, ratio > 1 / HEADROOM  # a healthy kernel seldom uses the bound's headroom
        error = (got - expected).abs()
        relative = (error / (size_of(expected) + 1e-300)).nan_to_num_(0.0, 0.0).mul_(loose)
        masks = {
            "loose": loose,
            "nonzero": expected != 0,
            "lost": wrong & expected.isnan(),
            "shrunk": wrong & (error < expected.abs()) & (got.abs() < expected.abs()),
            "gross": wrong & (relative > 0.5),
        }
        self._counts.update({**count_wrong(got, ratio), **{name: int(mask.sum()) for name, mask in masks.items()}})
        self._error = max(self._error, float(relative.max()))

    def _locate(self, wrong: Any, dim: int, start: int) -> None:
        first = _unravel(int(wrong.reshape(-1).byte().argmax()), wrong.shape, dim, start)
        strides = [math.prod(self._shape[axis + 1 :]) for axis in range(wrong.dim())]
        self._first = min(self._first, sum(place * stride for place, stride in zip(first, strides)))
        for axis in range(wrong.dim()):
            hit = wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1).nonzero()
            low, high = (int(hit[end]) + (start if axis == dim else 0) for end in (0, -1))
            if axis == len(self._box):
                self._box.append([low, high])
            self._box[axis] = [min(low, self._box[axis][0]), max(high, self._box[axis][1])]

    def _remember_worst(self, expected: Any, bound: Any, ratio: Any, dim: int, start: int) -> None:
        worst = ratio.reshape(-1).topk(min(_SPOTS, ratio.numel())).indices.tolist()
        self.worst_place = _unravel(worst[0], ratio.shape, dim, start)
        spots = []
        for flat in worst:
            here = tuple(_unravel(flat, ratio.shape))
            if ratio[here] > 1 and not expected.is_complex():
                spots.append((_unravel(flat, ratio.shape, dim, start), float(expected[here]), float(bound[here])))
        absolute = (bound - self.rounding.relative * expected.abs()).nan_to_num_(0.0, 0.0, 0.0)
        self._about_worst = {"spots": spots, "rtol": self.rounding.relative, "atol": float(absolute.max())}

    def judgement(self, scatters: bool, in_float64_too: bool = False) -> Judgement:
        """Name the error. With `scatters`, the operator adds many values into a few places, and leaves the rest."""
        if not self.is_wrong:
            summary = f"all {self._shape.numel():,} values are right (worst error: {self.ratio:.2g} of what is allowed)"
            found = judgement("right", summary, self.ratio)
        elif self._is_narrow_drift() and not in_float64_too:
            summary = f"off by up to {_percent(self._error)}, {self.ratio:.1f} times what is allowed"
            found = judgement("rough", summary, self.ratio)
        else:
            is_rounding = self._is_lost_precision(scatters) and not in_float64_too
            kind: JudgementKind = "lost precision" if is_rounding else "wrong result"
            found = judgement(kind, self._how_wrong() + self._where_wrong(), self.ratio)
            found["spoils"] = self._error >= 10 or any(map(self._counts.get, ("nan", "infinite", "unwritten")))
            found["spoilt_inputs"] = self._inputs_overflowed() and not self._counts["lost"]
        found.update({"output": self.key, "error": self._error, "astray": self.astray})
        return {**found, **self._about_worst, **(self._sketch.pictures() if self._sketch else {})}

    def _could_be_rounding(self) -> bool:
        """Whether every value is written and finite, and few are zero, as rounding leaves them."""
        counts = self._counts
        spoilt = any(counts[name] for name in ("nan", "infinite", "unwritten", "lost", "skipped"))
        return bool(self.rounding.relative) and not spoilt and counts["zero"] <= 0.2 * counts["wrong"]

    def _is_mild(self) -> bool:
        return self._counts["gross"] <= 0.05 * self._counts["loose"]

    def _is_narrow_drift(self) -> bool:
        return self.rounding.may_drift and self.ratio <= _MOST_DRIFT and self._could_be_rounding() and self._is_mild()

    def _is_lost_precision(self, scatters: bool) -> bool:
        """Whether the error touches most values, and is either mild or a sum that stopped growing."""
        counts = self._counts
        stalled = counts["shrunk"] >= 0.9 * counts["wrong"] and (scatters or self.rounding.terms >= 64)
        widespread = scatters or counts["loose"] >= 0.1 * counts["nonzero"]
        return self._could_be_rounding() and widespread and (self._is_mild() or stalled)

    def _how_wrong(self) -> str:
        counts, total = self._counts, self._shape.numel()
        parts = [f"{counts['wrong']:,} of {total:,} values are wrong" if total > 1 else "the value is wrong"]
        parts += [f"by up to {_percent(self._error)}"] if self._error else []
        classes = {"lost": _LOST} if counts["lost"] == counts["wrong"] else {**_CLASSES, "lost": _LOST}
        for name, word in classes.items():
            parts += [f"{counts[name]:,} of them {word}" if total > 1 else f"and is {word}"] if counts[name] else []
        return ", ".join(parts)

    def _where_wrong(self) -> str:
        spans = [
            ":" if high - low + 1 == size else f"{low}" if low == high else f"{low}:{high + 1}"
            for (low, high), size in zip(self._box, self._shape)
        ]
        name = self.key + (f"[{', '.join(spans)}]" if set(spans) - {":"} else "")
        where = "" if name == "result" else f", in {name}"
        if self._first >= 2**16 and math.log2(self._first).is_integer():  # a hint of an offset that overflows
            where += f", from element 2^{math.log2(self._first):.0f} on"
        return where


class _Sketch:
    """Small pictures of an output, its reference and their difference, drawn in strips as the pieces come."""

    def __init__(self, shape: Any) -> None:
        self._shape = shape
        self._strips: list[list[Any]] = []
        self._across = False  # whether the strips are columns

    def add(self, got: Any, expected: Any, ratio: Any, dim: int, is_worst: bool) -> None:
        parts = [(part.abs() if part.is_complex() else part).double() for part in (got, expected, ratio)]
        parts.insert(2, (parts[0] - parts[1]).abs().masked_fill_(ratio == 0, 0))
        if got.dim() > 3:  # a stack of images: show the worst one
            if self._strips and not is_worst:
                return
            plane = int(ratio.flatten(-2).amax(-1).argmax())
            parts, share, self._strips = [part.flatten(0, -3)[plane] for part in parts], 1.0, []
        else:
            share = got.numel() / self._shape.numel()
            whole_rows = got.dim() > 1 and dim < got.dim() - 1
            parts = [part.reshape(-1, got.shape[-1]) if whole_rows else part.reshape(-1, 1) for part in parts]
            if got.dim() > 1 and not whole_rows:
                parts = [part.reshape(-1, got.shape[-1]).T for part in parts]
        size = min(len(parts[0]), math.ceil(_PICTURE * share)), min(parts[0].shape[1], _PICTURE)
        picks = [torch.arange(count, device=got.device) * n // count for count, n in zip(size, parts[0].shape)]
        peaks = [torch.nn.functional.adaptive_max_pool2d(part[None], size)[0] for part in parts[2:]]
        shown = [*(part[picks[0]][:, picks[1]] for part in parts[:2]), peaks[0], peaks[1].clamp(max=1e30)]
        self._strips.append([part.float().cpu() for part in shown])
        self._across = got.dim() in (2, 3) and dim == got.dim() - 1

    def pictures(self) -> Judgement:
        images = [torch.cat(strips) for strips in zip(*self._strips)]
        shape = self._shape
        if len(shape) > 3:
            extent = [shape[-1], shape[-2]]
        else:
            extent = [shape[-1], math.prod(shape[:-1])] if len(shape) > 1 else [1, self._shape.numel()]
        got, reference, difference, excess = ((image.T if self._across else image).tolist() for image in images)
        return {
            "picture": got,
            "reference": reference,
            "difference": difference,
            "error_over_bound": excess,
            "extent": extent,
        }


def _unravel(flat: int, shape: Any, dim: int = 0, start: int = 0) -> list[int]:
    places = [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return [place + (start if axis == dim else 0) for axis, place in enumerate(places)]


def _percent(share: float) -> str:
    if share >= 10:
        return f"{float(f'{share:.2g}'):,g} times their size"
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"
