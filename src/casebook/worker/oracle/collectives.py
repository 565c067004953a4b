"""What each collective should do: which tensors a rank sends, and from whose each one that it receives is made."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch

from casebook.worker.oracle import error_ratios
from casebook.worker.oracle.call import tensors_in
from casebook.worker.oracle.judgement import Uncheckable
from casebook.worker.torch_internals import schema_of

_KINDS = "allreduce|reduce_scatter|reduce|broadcast|allgather|gather|scatter|alltoall"
_COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Sender(NamedTuple):
    rank: int  # in the group
    chunk: int  # a place in what that rank sent


class Collective:
    """One rank's call of an operator of `c10d`. Its chunks are flat, and are read anew each time."""

    def __init__(self, operator: Any, args: Any, kwargs: Any) -> None:
        self._arguments = {**{it.name: value for it, value in zip(schema_of(operator).arguments, args)}, **kwargs}
        if not (kind := re.match(rf"c10d\._?({_KINDS})", str(operator))):
            raise Uncheckable("to wait for a message between two ranks could hang the script")
        self.kind, self._root = kind[1], self._arguments.get("root_rank", 0)
        self.group = torch.distributed.ProcessGroup.unbox(self._arguments["process_group"])
        self.rank, self.size = self.group.rank(), self.group.size()
        reduction = self._arguments.get("reduce_op")
        self.reduction = "" if reduction is None else torch.distributed.ReduceOp.RedOpType(reduction.op()).name
        if self.reduction not in ("", *_COMBINE):
            raise Uncheckable(f"its reduction {self.reduction} has no reference")
        in_place = self.kind in ("allreduce", "reduce", "broadcast")
        self._outputs, self._inputs = args[0], args[0 if in_place else 1]
        self.tensors = tensors_in([self._inputs] if in_place else [self._outputs, self._inputs])

    @property
    def elements(self) -> int:
        """The count of values that every rank agrees on, even where they send unequal parts."""
        agreed = {"allgather": self._outputs, "gather": [], "scatter": [], "alltoall": []}.get(self.kind, self._inputs)
        return sum(tensor.numel() for tensor in tensors_in(agreed))

    def sent(self) -> list[Any]:
        if self.kind in ("broadcast", "scatter") and self.rank != self._root:
            return []
        if self.kind in ("reduce_scatter", "scatter", "alltoall"):
            return self._for_each_rank(self._inputs, "input_split_sizes")
        return _flat(self._inputs)

    def received(self) -> list[tuple[Any, list[Sender]]]:
        ranks = range(self.size)
        if self.kind in ("reduce", "gather") and self.rank != self._root:
            return []
        if self.kind in ("allgather", "gather", "alltoall"):
            chunks = self._for_each_rank(self._outputs, "output_split_sizes")
            return [
                (chunk, [Sender(place % self.size, self.rank if self.kind == "alltoall" else place // self.size)])
                for place, chunk in enumerate(chunks)
            ]
        senders = [self._root] if self.kind in ("broadcast", "scatter") else ranks
        return [
            (
                chunk,
                [Sender(rank, place * self.size + self.rank if "scatter" in self.kind else place) for rank in senders],
            )
            for place, chunk in enumerate(_flat(self._outputs))
        ]

    def _for_each_rank(self, value: Any, splits: str) -> list[Any]:
        """One chunk for each rank, from a list of them or from one tensor that holds them all."""
        if isinstance(value, torch.Tensor) and self._arguments.get(splits):
            return _flat(value.split(list(self._arguments[splits])))
        if not isinstance(value, torch.Tensor) and (self.kind == "alltoall" or isinstance(value[0], (list, tuple))):
            return _flat(value)
        return [chunk for whole in _flat(value) for chunk in whole.tensor_split(self.size)]


def _flat(value: Any) -> list[Any]:
    tensors = [tensor.detach() for tensor in tensors_in(value)]
    return [(torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1) for tensor in tensors]


def compare(got: Any, terms: list[Any], reduction: str) -> tuple[Any, Any]:
    """What one stretch of values should be, and which of them are wrong. `terms` are the senders' values for it."""
    if not reduction:
        as_bytes = [tensor.contiguous().view(torch.uint8).view(len(tensor), -1) for tensor in (got, terms[0])]
        return terms[0], (as_bytes[0] != as_bytes[1]).any(1)
    if not got.is_floating_point():
        if reduction == "AVG":
            raise Uncheckable("the average of integers has no one right answer", "no one answer")
        expected = functools.reduce(_COMBINE[reduction], terms)
        return expected, got != expected
    wide, number = [term.double() for term in terms], torch.finfo(got.dtype)
    expected = functools.reduce(_COMBINE[reduction], wide)
    size = sum(term.abs() for term in wide) if reduction in ("SUM", "AVG") else expected.abs()
    # Each rank on the way may round the running result to its type, in any order.
    has_no_answer = size >= number.max if reduction in ("SUM", "AVG", "PRODUCT") else expected.isnan()
    bound = len(terms) * (number.eps * size + max(number.tiny * number.eps, 2.0**-120))
    if reduction == "AVG":
        expected, bound = expected / len(terms), bound / len(terms) + len(terms) * number.tiny * number.eps
    return expected, (error_ratios(got, expected, bound.nan_to_num(0.0, 0.0), number.max) > 1) & ~has_no_answer
