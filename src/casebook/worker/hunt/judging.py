"""Judges a call that has run, in pieces small enough to fit in memory and to stay under the limits being hunted."""

from __future__ import annotations

import contextlib
import math
import os
import re
from typing import Any

import torch

from casebook.worker.emulators import own_emulator
from casebook.worker.hunt.allowance import Allowance, smoothed, squared_response
from casebook.worker.hunt.axes import PRODUCTS, RECURRENT, SUMMED, Axes, axes_of, is_elementwise, norm_power
from casebook.worker.hunt.call import Call, Uncheckable, tensors_in
from casebook.worker.hunt.grading import FAULT_RATIO, Grade
from casebook.worker.hunt.reference import (
    dense_copy,
    evaluate,
    is_inexact,
    picked_values,
    require_plain,
    wide_settings,
    writes_twice,
)

FAULTS = ("wrong result", "lost precision")
_PIECE = {"cpu": 2**20, "cuda": 2**24}  # elements
_SMALL = 2**17  # up to this many elements, the CPU does all of a GPU's reference
_MOST_ROWS = 2**15
_BEYOND_DOUBT = 1e4  # allowances; after such an error, the other pieces are spared the dear second look
_COPIES = 8  # of a piece in float64, at the worst moment
_SCATTERS = re.compile(r"embedding\w*backward|_?index_put\w*|index_add|scatter_(add|reduce)|put|histc|bincount")
# The last bit of an input decides which way these go, so the CPU's answer in the same type is right too.
_STEPS = re.compile(r"_?upsample_nearest\w+|grid_sampler\w*|\w*_loss\w*|arange|linspace|logspace|histogram\w*|renorm")
_OVERWRITES = ("copy", "fill", "zero", "zeros_like", "ones_like", "full_like")


def before_running(call: Call) -> Call:
    """The call with copies of whatever it is about to overwrite."""
    targets = {_storage(tensor) for name in call.written for tensor in tensors_in(call.arguments[name])}

    def keep(_: str, tensor: Any) -> Any:
        if _storage(tensor) not in targets:
            return tensor
        size = tensor.numel() * tensor.element_size()
        if size > 2**26 and size * 4 > free_bytes(tensor.device):
            if size * 2 > free_bytes(torch.device("cpu")):
                raise Uncheckable("there is no memory for a copy of what it overwrites")
            return tensor.detach().to("cpu", copy=True)
        return tensor.detach().clone().to(tensor.device)  # on the emulator, an unobserved copy is the CPU's

    return call.map(keep) if targets else call


def _storage(tensor: Any) -> int:
    return int(tensor.data_ptr() - tensor.storage_offset() * tensor.element_size())


def free_bytes(device: Any) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return float(torch.cuda.mem_get_info(device)[0] + cached)
    with contextlib.suppress(OSError, IndexError), open("/proc/meminfo") as lines:
        return 1024.0 * int(re.findall(r"MemAvailable:\s*(\d+)", lines.read())[0])
    return 2.0**32 if os.name == "nt" else 2.0**33


def judge(call: Call, outputs: dict[str, Any], pictures: bool = False, allowances: Any = None) -> dict[str, Any]:
    """The verdict on the worst output. `call` holds the inputs as they were before it ran."""
    require_plain(outputs.values())
    if call.family == "native_dropout":
        if call.get("train") is False:
            raise Uncheckable("it drops nothing")
        call, outputs = call.replace({"mask": outputs["result[1]"]}), {"result[0]": outputs["result[0]"]}
    if call.family == "topk" and not call.get("sorted"):
        raise Uncheckable("it has more than one right answer")
    comparison = _Comparison(call, outputs, pictures, allowances)
    if comparison.axes.group in (1, 2):
        raise Uncheckable("it normalises so few values that little but rounding is left")
    device = next((t.device for t in [*outputs.values(), *(t for _, t in call.tensors())] if t.is_cuda), None)
    # torch holds a lock around a recurrent layer on the GPU, so a second one there would wait for ever.
    cpu_only = _STEPS.fullmatch(call.family) or re.fullmatch(RECURRENT, call.family) or own_emulator()
    on_device = device and comparison.elements > _SMALL and not cpu_only
    grade = comparison.on_device(device) if on_device else comparison.whole(torch.device("cpu"))
    if grade.ratio > 1 and writes_twice(call):
        raise Uncheckable("it writes to one place twice, so either value may end up there")
    return grade.verdict(scatters=bool(_SCATTERS.fullmatch(call.family)))


def allowances_for(call: Call, outputs: dict[str, Any]) -> dict[str, Allowance]:
    axes = axes_of(call)
    return {key: Allowance(call, axes, output) for key, output in outputs.items()}


class _Comparison:
    def __init__(self, call: Call, outputs: dict[str, Any], pictures: bool, allowances: Any) -> None:
        self.call, self.outputs, self.pictures = call, outputs, pictures
        self.axes: Axes = axes_of(call)
        self.allowances = allowances or {key: Allowance(call, self.axes, value) for key, value in outputs.items()}
        self.elementwise = is_elementwise(call)
        self.exact = not any(is_inexact(output.dtype) for output in outputs.values())
        tensors = [*(tensor for _, tensor in call.tensors()), *outputs.values()]
        self.elements = max([self.axes.scratch, *(tensor.numel() for tensor in tensors)])

    def on_device(self, device: Any) -> Grade:
        """The device does the bulk in float64, and the CPU checks it at both ends and at its worst."""
        cpu = torch.device("cpu")
        try:
            grade = self.whole(device)
        except (RuntimeError, Uncheckable):  # no float64 kernel there, or no room
            return self.whole(cpu)
        cut = self._choose_cut(
            _SMALL, [cut for cut in self.axes.cuts if self._place(next(iter(self.outputs)), cut) != SUMMED]
        )
        if cut is None or self._left_whole(cut) > _PIECE["cuda"]:
            return self.whole(cpu) if grade.ratio > FAULT_RATIO or self.elements <= 4 * _PIECE["cpu"] else grade
        size, place = self.axes.sizes[cut], self._place(grade.key, cut)
        step = max(1, size * _SMALL // 4 // self.elements)
        suspect = grade.ratio > FAULT_RATIO and grade.worst.get("spots") and place != SUMMED
        starts = [grade.worst["spots"][0][0][place]] if suspect else sorted({0, size - step})
        spot = self._compare(cpu, cut, [(start, min(step, size - start)) for start in starts], sums=False)
        if (spot.ratio > FAULT_RATIO >= grade.ratio) or (suspect and spot.ratio <= 1):
            return self.whole(cpu)  # the device's reference cannot be trusted
        return grade

    def whole(self, device: Any) -> Grade:
        limit = _PIECE[device.type]
        if device.type == "cuda":
            limit = int(max(2**18, min(limit, free_bytes(device) / (8 * _COPIES * 4))))
        cut = self._choose_cut(limit, list(self.axes.cuts)) if self.elements > limit else None
        spans, held = [(0, 0)], self.elements
        if cut:
            size, rest = self.axes.sizes[cut], self._left_whole(cut)
            step = max(1, size * max(limit, min(rest, 4 * limit)) // self.elements)
            step = min(step, _MOST_ROWS) if re.fullmatch(f"{PRODUCTS}|linear", self.call.family) else step
            spans = [(start, min(step, size - start)) for start in range(0, size, step)]
            held = max(rest, self.elements * step // size)
        if held > limit and held * 8 * _COPIES > free_bytes(device):
            raise Uncheckable("it is too large to check whole, and cannot be cut into pieces")
        return self._compare(device, cut, spans)

    def _place(self, key: str, cut: str) -> int:
        name, _, index = key.rstrip("]").partition("[")
        if name in self.axes.labels and cut in self.axes.labels[name]:
            return list(self.axes.labels[name]).index(cut)
        places = self.axes.cuts[cut]
        return places[min(int(index or 0), len(places) - 1)] if name == "result" else places[0]

    def _left_whole(self, cut: str) -> int:
        inputs = [tensor for name, tensor in self.call.tensors() if cut not in self.axes.labels.get(name, ())]
        sums = [output for key, output in self.outputs.items() if self._place(key, cut) == SUMMED]
        return max((tensor.numel() for tensor in inputs + sums), default=0)

    def _choose_cut(self, limit: int, among: list[str]) -> str | None:
        def largest_piece(cut: str) -> int:
            return max(limit, self._left_whole(cut), self.elements // max(self.axes.sizes[cut], 1))

        return min((cut for cut in among if self.axes.sizes.get(cut, 0) > 1), key=largest_piece, default=None)

    def _piece(self, cut: str | None, start: int, length: int) -> Call:
        def narrow(name: str, tensor: Any) -> Any:
            labels = list(self.axes.labels.get(name, ()))
            if name == "out" and name in self.call.written:
                return tensor.new_empty(0)
            return tensor.narrow(labels.index(cut), start, length) if cut in labels else tensor

        if cut is None:
            return self.call
        numbers: dict[str, Any] = {}
        for name, labels in self.axes.labels.items():
            value = self.call.arguments[name]
            if cut in labels and isinstance(value, int):
                numbers[name] = length
            elif cut in labels and not tensors_in(value):
                numbers[name] = [length if label == cut else number for label, number in zip(labels, value)]
        return self.call.map(narrow).replace(numbers)

    def _reference(self, piece: Call, device: Any, wide: bool) -> tuple[Call, dict[str, Any]]:
        """The inputs as copies, and what they should give."""
        copies = piece.map(lambda _, tensor: dense_copy(tensor, device, wide))
        copies = copies.replace(wide_settings(piece, device, wide))
        written = piece.written
        return copies, evaluate(copies.map(lambda name, tensor: tensor.clone() if name in written else tensor))

    def _compare(self, device: Any, cut: str | None, spans: list[tuple[int, int]], sums: bool = True) -> Grade:
        grades: dict[str, Grade] = {}
        totals: dict[str, Any] = {}
        power = norm_power(self.call) or 1

        def grade_of(key: str) -> Grade:
            if key not in grades:
                grades[key] = Grade(key, self.outputs[key], self.allowances[key], self._has_overflowed, self.pictures)
            return grades[key]

        for start, length in spans:
            piece = self._piece(cut, start, length)
            copies, expected = self._reference(piece, device, wide=not self.exact)
            response = None
            for key in [key for key in expected if key in self.outputs and self.outputs[key].numel()]:
                place = self._place(key, cut) if cut else 0
                if place == SUMMED:
                    part = expected[key] if power == 1 else expected[key] ** power
                    totals[key] = totals.get(key, 0) + (part if self.exact else part * self._weight(cut, length))
                    continue
                got = self.outputs[key].narrow(place, start, length) if cut else self.outputs[key]
                got, wanted = self._comparable(key, copies, dense_copy(got, device), expected[key])
                if got is None:
                    continue
                grade, spread = grade_of(key), None
                ratio = grade.ratios(got, wanted)
                if grade.allowance.relative and grade.ratio < _BEYOND_DOUBT and float(ratio.max()) > 1:
                    response = response or squared_response(copies, expected)
                    spread = response[key].sqrt() if self.elementwise else smoothed(response[key].sqrt())
                    ratio = grade.ratios(got, wanted, spread)
                if (self.elementwise or _STEPS.fullmatch(self.call.family)) and float(ratio.max()) > 1:
                    ratio = torch.minimum(ratio, self._second_opinion(piece, grade, got, wanted))
                grade.add(got, wanted, ratio, place, start, spread)

        for key, total in totals.items() if sums else ():
            grade, got, spread = grade_of(key), dense_copy(self.outputs[key], device), None
            wanted = total if power == 1 else total ** (1 / power)
            ratio = grade.ratios(got, wanted)
            if grade.allowance.relative and float(ratio.max()) > 1 and not norm_power(self.call):
                squares: Any = 0
                for start, length in spans:
                    response = squared_response(*self._reference(self._piece(cut, start, length), device, True))
                    squares = squares + response[key] * self._weight(cut, length) ** 2
                spread = smoothed(squares.sqrt())
                ratio = grade.ratios(got, wanted, spread)
            grade.add(got, wanted, ratio, 0, 0, spread)
        if not grades:
            raise Uncheckable("it gives nothing to compare")
        # Where all is well, the picture is of the main result.
        return max(grades.values(), key=lambda grade: max(grade.ratio, 1) if self.pictures else grade.ratio)

    def _weight(self, cut: Any, length: int) -> float:
        return length / self.axes.sizes[cut] if self.call.family == "mean" else 1

    def _comparable(self, key: str, copies: Call, got: Any, wanted: Any) -> tuple[Any, Any]:
        if got.shape != wanted.shape:
            if key in ("result", "result[0]") and got.numel() != wanted.numel():
                raise Uncheckable("its reference has another shape")
            return (got, wanted.reshape(got.shape)) if got.numel() == wanted.numel() else (None, None)
        is_index = key == "result[1]" or self.call.family in ("argmax", "argmin")
        if is_index and not torch.equal(got, wanted.to(got)) and (picked := picked_values(copies, got)) is not None:
            right = picked_values(copies, wanted)
            return torch.where((picked == right) | right.isnan(), wanted, got), wanted
        wanted = wanted.to(got.device, got.dtype)
        if self.call.family in ("_euclidean_dist", "_cdist_forward") and self.call.get("p") in (None, 2):
            # It is the root of |x|^2 + |y|^2 - 2xy, and near zero a root magnifies what that sum rounds away.
            first, second = (copies.get(name).square().sum(-1).to(got.device) for name in ("x1", "x2"))
            rounding = self.allowances[key].relative / 8 * (first[..., :, None] + second[..., None, :])
            return torch.where((got * got.abs() - wanted.square()).abs() <= rounding, wanted, got), wanted
        return got, wanted

    def _second_opinion(self, piece: Call, grade: Grade, got: Any, wanted: Any) -> Any:
        """The ratios against the CPU in the script's own type, in which a tail may vanish or a step fall elsewhere."""
        try:
            own = dense_copy(self._reference(piece, "cpu", wide=False)[1][grade.key], got.device).to(got.dtype)
        except (RuntimeError, KeyError):
            return torch.full_like(got, math.inf, dtype=torch.float64)
        if not grade.allowance.sensitive:
            return grade.ratios(got, own)
        inputs = [tensor for _, tensor in piece.tensors() if tensor.is_floating_point() and tensor.numel()]
        reach = grade.allowance.relative * max((float(tensor.double().abs().max()) for tensor in inputs), default=0)
        lost = (own - wanted).abs()
        lost = float(lost.masked_fill_(~(lost <= reach), 0).max()) if self.elementwise else 0.0
        return grade.ratios(got, own, 4 * lost / grade.allowance.sensitive)

    @property
    def _has_overflowed(self) -> bool:
        """Whether an input holds NaN, or numbers whose squares overflow. A mask's -inf does not count."""
        if not hasattr(self, "_overflowed"):
            skipped = ["out", "logsumexp", *(["self"] if self.call.family in _OVERWRITES else [])]
            inputs = [tensor.detach() for name, tensor in self.call.tensors() if name not in skipped]
            inputs = [t for t in inputs if t.is_floating_point() and t.numel() and t.element_size() > 1]
            self._overflowed = not all(float(tensor.max()) < 1e18 for tensor in inputs)
        return self._overflowed
