"""Cuts a call into pieces that fit in memory and stay under the limits being hunted."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

from casebook.worker.oracle.axes import SUMMED, axes_of
from casebook.worker.oracle.call import Call, Outputs, free_bytes, tensors_in
from casebook.worker.oracle.families import is_matrix_product
from casebook.worker.oracle.judgement import Uncheckable

PIECE_ELEMENTS = {"cpu": 2**20, "cuda": 2**24}
_SPOT_ELEMENTS = 2**15
_MOST_PRODUCT_ROWS = 2**15
_BYTES_PER_ELEMENT = 8 * 8  # eight copies in float64, at the worst moment


class Piece(NamedTuple):
    """A run of slices along one axis. The default is the whole call."""

    axis: str = ""
    start: int = 0
    length: int = 0


class Cutter:
    def __init__(self, call: Call, outputs: Outputs) -> None:
        self._call, self._outputs = call, outputs
        self.axes = axes_of(call)
        tensors = [*(tensor for _, tensor in call.tensors()), *outputs.values()]
        self.elements: int = max([self.axes.scratch, *(tensor.numel() for tensor in tensors)])

    def pieces_for(self, device: Any) -> list[Piece]:
        """Pieces that cover the call, each small enough for a float64 reference on this device."""
        limit = PIECE_ELEMENTS[device.type]
        if device.type == "cuda":  # most of what is free is left to the script
            limit = int(max(2**18, min(limit, free_bytes(device) / (4 * _BYTES_PER_ELEMENT))))
        axis = self._best_axis(limit, self.axes.cuts) if self.elements > limit else ""
        pieces, held = [Piece()], self.elements
        if axis:
            size, uncut = self.axes.sizes[axis], self._largest_uncut(axis)
            # What stays whole is copied for every piece, so a large one is worth larger pieces.
            step = max(1, size * max(limit, min(uncut, 4 * limit)) // self.elements)
            if is_matrix_product(self._call.family):
                step = min(step, _MOST_PRODUCT_ROWS)
            pieces = [Piece(axis, start, min(step, size - start)) for start in range(0, size, step)]
            held = max(uncut, self.elements * step // size)
        if held > limit and held * _BYTES_PER_ELEMENT > free_bytes(device):
            raise Uncheckable("it is too large to check whole, and cannot be cut into pieces", "no memory")
        return pieces

    def axis_for_spot_checks(self) -> str:
        """An axis along which a few slices of every output can be checked alone, if there is one."""
        kept = [axis for axis in self.axes.cuts if all(self.dim_of(key, axis) != SUMMED for key in self._outputs)]
        return self._best_axis(4 * _SPOT_ELEMENTS, kept)

    def spots(self, axis: str, start: int | None = None) -> list[Piece]:
        """A small piece that begins at `start`, or else one at each end of the axis."""
        size = self.axes.sizes[axis]
        step = min(size, max(1, size * _SPOT_ELEMENTS // self.elements))
        starts = sorted({0, size - step}) if start is None else [start]
        return [Piece(axis, start, min(step, size - start)) for start in starts]

    def dim_of(self, key: str, axis: str) -> int:
        """Where an axis lies in an output, or SUMMED if each piece along it adds to the whole output."""
        name, _, index = key.rstrip("]").partition("[")
        if axis in self.axes.labels.get(name, ()):
            return list(self.axes.labels[name]).index(axis)
        dims = self.axes.cuts[axis]
        return dims[min(int(index or 0), len(dims) - 1)] if name == "result" else dims[0]

    def call_for(self, piece: Piece) -> Call:
        """The call with its tensors, and the numbers that state their sizes, cut down to the piece."""
        call, axis = self._call, piece.axis
        if not axis:
            return call

        def narrow(name: str, tensor: Any) -> Any:
            labels = list(self.axes.labels.get(name, ()))
            if name == "out" and name in call.written:
                return tensor.new_empty(0)
            return tensor.narrow(labels.index(axis), piece.start, piece.length) if axis in labels else tensor

        numbers: dict[str, int | list[int]] = {}
        for name, labels in self.axes.labels.items():
            value = call.arguments[name]
            if axis in labels and isinstance(value, int):
                numbers[name] = piece.length
            elif axis in labels and not tensors_in(value):
                numbers[name] = [piece.length if label == axis else number for label, number in zip(labels, value)]
        return call.map(narrow).replace(numbers)

    def _best_axis(self, limit: int, among: Iterable[str]) -> str:
        def largest_piece(axis: str) -> int:
            return max(limit, self._largest_uncut(axis), self.elements // self.axes.sizes[axis])

        return min((axis for axis in among if self.axes.sizes.get(axis, 0) > 1), key=largest_piece, default="")

    def _largest_uncut(self, axis: str) -> int:
        """The elements of the largest tensor that cutting along this axis leaves whole."""
        inputs = [tensor for name, tensor in self._call.tensors() if axis not in self.axes.labels.get(name, ())]
        sums = [output for key, output in self._outputs.items() if self.dim_of(key, axis) == SUMMED]
        return max((tensor.numel() for tensor in inputs + sums), default=0)
