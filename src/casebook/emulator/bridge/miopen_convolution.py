"""One pass of a convolution through MIOpen, called as in torch's ATen/native/miopen/Conv_miopen.cpp.

One thing differs. Torch has MIOpen time its solvers and take the fastest, unless `torch.backends.miopen.immediate` is
set. The emulator has no true times and would pay for every solver, so it times them only under
`torch.backends.cudnn.benchmark` or while launches are only listed. Otherwise it takes MIOpen's first choice, as that
setting does. So a card may take any solver that applies. `listing_solvers` names them all, and MIOpen's own variable
chooses one.
"""

import contextlib
import ctypes
import enum
import os
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from casebook.emulator.bridge.library import INT_MAX
from casebook.emulator.bridge.miopen import MiOpen, workspace
from casebook.worker.emulators import SOLVER_VARIABLE
from casebook.worker.oracle import UNWRITTEN

# From miopen.h.
_CONVOLUTION, _DEPTHWISE = 0, 3
_DETERMINISTIC = 1
_NORMAL_FIND = 1


class _Solution(ctypes.Structure):
    _fields_ = [("time", c_float), ("workspace", c_size_t), ("id", c_uint64), ("algorithm", c_int)]


class _Timing(ctypes.Structure):
    _fields_ = [("algorithm", c_int), ("time", c_float), ("workspace", c_size_t)]


class Pass(enum.Enum):
    """A convolution's pass, by MIOpen's name for it. The operands are, in order: x and w; dy and w; dy and x."""

    OUTPUT = "Forward"
    INPUT_GRADIENT = "BackwardData"
    WEIGHT_GRADIENT = "BackwardWeights"


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    is_depthwise: bool
    channels_last: bool


class _Operand(NamedTuple):
    descriptor: c_void_p
    tensor: Tensor


@dataclass(frozen=True)
class _Call:
    which: Pass
    convolution: c_void_p
    first: _Operand
    second: _Operand
    result: _Operand

    @property
    def operands_for_queries(self) -> tuple[_Operand, _Operand]:
        """MIOpen's forward queries and its immediate mode put the weights first."""
        return (self.second, self.first) if self.which == Pass.OUTPUT else (self.first, self.second)

    @property
    def problem(self) -> tuple[c_void_p, ...]:
        first, second = self.operands_for_queries
        return first.descriptor, second.descriptor, self.convolution, self.result.descriptor


@contextlib.contextmanager
def _variable_hidden() -> Iterator[set[str]]:
    """Yield the solvers that it names. MIOpen reads it once, and would keep to it for the rest of the process."""
    wanted = os.environ.pop(SOLVER_VARIABLE, "")
    try:
        yield set(filter(None, wanted.split(";")))
    finally:
        os.environ.update({SOLVER_VARIABLE: wanted} if wanted else {})


class MiOpenConvolution:
    def __init__(self, miopen: MiOpen) -> None:
        self._miopen = miopen
        self._fastest: dict[Any, _Timing] = {}
        self._applicable: dict[Any, list[_Solution]] = {}
        self._listed: list[list[str]] | None = None

    @contextlib.contextmanager
    def listing_solvers(self) -> Iterator[list[list[str]]]:
        """List the solvers that apply to each pass inside, the first choice first, and run none."""
        self._listed = []
        try:
            yield self._listed
        finally:
            self._listed = None

    def run(self, which: Pass, geometry: Geometry, first: Tensor, second: Tensor, result: Tensor) -> None:
        """Run one pass. The three tensors are dense, in the geometry's memory format."""
        miopen, settings = self._miopen, torch.backends.cudnn
        tensors = first, second, result
        if max(tensor.numel() for tensor in tensors) > INT_MAX:
            raise miopen.gpu.activity.lacks("torch's splitting of a convolution with more than 2^31 elements")
        deterministic = settings.deterministic or torch.are_deterministic_algorithms_enabled()
        with miopen.descriptors:
            convolution = miopen.descriptor("miopenCreateConvolutionDescriptor")
            rank, mode = len(geometry.stride), _DEPTHWISE if geometry.is_depthwise else _CONVOLUTION
            steps = ((c_int * rank)(*values) for values in (geometry.padding, geometry.stride, geometry.dilation))
            miopen.call("miopenInitConvolutionNdDescriptor", convolution, rank, *steps, mode)
            miopen.call("miopenSetConvolutionGroupCount", convolution, geometry.groups)
            miopen.call("miopenSetConvolutionAttribute", convolution, _DETERMINISTIC, deterministic)
            operands = (
                _Operand(miopen.describe(tensor.dtype, tensor.shape, geometry.channels_last), tensor)
                for tensor in tensors
            )
            call = _Call(which, convolution, *operands)
            finds = settings.benchmark or miopen.gpu.activity.listed is not None
            key = which, geometry, deterministic, first.dtype, *(tensor.shape for tensor in tensors)
            if self._listed is not None:
                self._listed.append(list(self._allowed(call, key, wants_all=True)))
            elif (
                finds and not os.environ.get(SOLVER_VARIABLE) and not getattr(torch._C, "_get_miopen_immediate", bool)()
            ):
                if settings.benchmark:
                    miopen.call("miopenSetConvolutionFindMode", convolution, _NORMAL_FIND)
                self._run_fastest(call, key)
            else:
                self._run_solver(call, next(iter(self._allowed(call, key).values())))

    def _allowed(self, call: _Call, key: Any, wants_all: bool = False) -> dict[str, _Solution]:
        """Solvers that apply, by name and with MIOpen's first choice first. The variable may narrow them."""
        with _variable_hidden() as wanted:

            def among(solutions: list[_Solution]) -> dict[str, _Solution]:
                named = {self._miopen.solver_name(solution.id): solution for solution in solutions}
                return {name: it for name, it in named.items() if not wanted or {name, str(it.id)} & wanted}

            solutions = self._applicable.get(key) or self._ranked(call)
            if key not in self._applicable and (wants_all or not among(solutions)):
                solutions = self._applicable[key] = [solutions[0], *self._search(call)]
        if not (allowed := among(solutions)):
            raise RuntimeError(f"{SOLVER_VARIABLE} names none of the solvers that apply to this convolution")
        return allowed

    def _search(self, call: _Call) -> list[_Solution]:
        """MIOpen ranks only some solvers unasked. Its search tries them all, and here only lists their launches."""
        self._miopen.call("miopenSetConvolutionFindMode", call.convolution, _NORMAL_FIND)
        with self._miopen.gpu.listing_launches():
            self._find(call, exhaustive=False)
        return sorted(self._ranked(call), key=lambda solution: solution.id)  # their times are made up

    def _ranked(self, call: _Call) -> list[_Solution]:
        miopen, name = self._miopen, f"miopenConvolution{call.which.value}"
        most = miopen.size(f"{name}GetSolutionCount", miopen.handle, *call.problem)
        solutions, found = (_Solution * max(most, 1))(), c_size_t()
        miopen.call(f"{name}GetSolution", miopen.handle, *call.problem, c_size_t(most), byref(found), solutions)
        if not found.value:
            raise miopen.gpu.activity.lacks("a way to choose this convolution's solver without timing it")
        return list(solutions[: found.value])

    def _run_solver(self, call: _Call, solution: _Solution) -> None:
        miopen, (first, second) = self._miopen, call.operands_for_queries
        scratch = workspace(solution.workspace, first.tensor.dtype)
        miopen.call(
            f"miopenConvolution{call.which.value}Immediate",
            *(miopen.handle, *first, *second, call.convolution, *call.result),
            *(scratch, c_size_t(len(scratch)), c_uint64(solution.id)),
        )

    def _find(self, call: _Call, exhaustive: bool) -> _Timing:
        miopen, name, dtype = self._miopen, f"Convolution{call.which.value}", call.result.tensor.dtype
        scratch = workspace(miopen.size(f"miopen{name}GetWorkSpaceSize", miopen.handle, *call.problem), dtype)
        fastest = _Timing()
        miopen.call(
            f"miopenFind{name}Algorithm",
            *(miopen.handle, *call.first, *call.second, call.convolution, *call.result),
            *(1, byref(c_int()), byref(fastest), scratch, c_size_t(len(scratch)), exhaustive),
        )
        return fastest

    def _run_fastest(self, call: _Call, key: Any) -> None:
        miopen, name, dtype = self._miopen, f"Convolution{call.which.value}", call.result.tensor.dtype
        inputs = *call.first, *call.second, call.convolution
        if key not in self._fastest:
            self._fastest[key] = self._find(call, torch.backends.cudnn.benchmark)
            call.result.tensor.fill_(UNWRITTEN)  # or another solver's answer would hide what this one leaves out
        scratch = workspace(self._fastest[key].workspace, dtype)
        miopen.call(
            f"miopen{name}",
            *(miopen.handle, byref(c_float(1)), *inputs, self._fastest[key].algorithm, byref(c_float(0))),
            *(*call.result, scratch, c_size_t(len(scratch))),
        )
