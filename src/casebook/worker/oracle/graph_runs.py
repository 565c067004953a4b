"""Runs a captured graph on copies of its inputs: compiled, with plain operators, or with those in float64."""

from __future__ import annotations

import contextlib
import re
import warnings
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from casebook.worker.emulators import has_bridge
from casebook.worker.oracle.call import Outputs, own_random_numbers, strided_copies, tensors_in
from casebook.worker.oracle.judgement import GradModes, Uncheckable
from casebook.worker.oracle.rounding import random_nudge
from casebook.worker.torch_internals import (
    DispatchMode,
    entered,
    schema_of,
    tree_leaves,
    tree_map,
    without_current_modes,
)

_WIDER = {**dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64), torch.cfloat: torch.cdouble}
# The rounding of a sum is as large near zero as elsewhere.
_SUMS = re.compile(r"\w*(mm|mv|dot|convolution|attention|norm|rnn|fft|pool|upsample)\w*|sum|mean")
_DRAWS_ONLY_FOR_DROPOUT = re.compile("attention|rnn|lstm|gru")


class GraphCall(NamedTuple):
    inputs: Sequence[Any]  # as they were before it ran
    needs_gradient: Sequence[bool]
    modes: GradModes
    cotangents: dict[int, Any] | None = None  # for the backward pass, the gradient of each output that has one


def current_modes() -> GradModes:
    devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    types = {device: str(torch.get_autocast_dtype(device)).split(".")[1] for device in devices}
    return {"grad": torch.is_grad_enabled(), "autocast": types}


@contextlib.contextmanager
def apart_from_script(modes: GradModes) -> Iterator[None]:
    """Hide from the script's modes, checkpoints and warning filters, and put back what a graph switches."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_current_modes(kept=has_bridge()))  # the bridge's mode stands for hardware
        stack.enter_context(own_random_numbers())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.set_grad_enabled(modes["grad"]))
        with contextlib.suppress(RuntimeError):  # torch.func forbids these hooks
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        for device in ("cpu", "cuda"):
            dtype = getattr(torch, modes["autocast"].get(device, "bfloat16"))
            stack.enter_context(torch.autocast(device, dtype, device in modes["autocast"], cache_enabled=False))
        yield


def run_graph(function: Callable[..., Any], call: GraphCall, mode: PlainRun) -> Outputs:
    """Run a graph. Returns its results and the inputs that it wrote, or else the gradients of its inputs."""
    with apart_from_script(call.modes):
        inputs = strided_copies(call.inputs, mode.copy)
        leaves = {index: inputs[index].requires_grad_() for index, needs in enumerate(call.needs_gradient) if needs}
        # A graph may write to a tensor that needs gradients, which autograd refuses for a leaf.
        given = [_Passed.apply(value) if index in leaves else value for index, value in enumerate(inputs)]
        with entered(mode):
            results = function(*given)
        if call.cotangents is None:
            return outputs_of(results, given)
        results = tree_leaves(results)
        pairs = [(results[index], grad.to(results[index].dtype, copy=True)) for index, grad in call.cotangents.items()]
        with apart_from_script({"grad": True, "autocast": {}}), entered(mode):
            ends, grads = zip(*(pair for pair in pairs if pair[0].requires_grad))
            gradients = torch.autograd.grad(ends, list(leaves.values()), grads, allow_unused=True)
        return {
            f"the gradient of input {index}": torch.zeros_like(leaf) if gradient is None else gradient
            for (index, leaf), gradient in zip(leaves.items(), gradients)
        }


def outputs_of(results: Any, inputs: Sequence[Any]) -> Outputs:
    named = [(f"result {index}", value) for index, value in enumerate(tree_leaves(results))]
    named += [(f"input {index}", value) for index, value in enumerate(inputs)]
    return {name: value.detach() for name, value in named if isinstance(value, torch.Tensor)}


class _Passed(torch.autograd.Function):
    """The same memory, as a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(context: Any, tensor: Any) -> Any:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


class PlainRun(DispatchMode):
    """Leaves the types as they are. Each random operator draws the same numbers, in whatever order they come."""

    unwritten = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.draws: set[float] = set()  # a digest of each
        self.types: set[Any] = set()
        self.types_for: dict[Any, list[Any]] = {}  # of the arguments of each operator that has no float64 form
        self.bytes = 0  # of all that it made

    def copy(self, memory: Any) -> Any:
        return memory.clone()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = str(operator), kwargs or {}
        if _draws(operator) or not name.startswith(("aten.", "prim")):
            result = self._run_in_own_type(operator, args, kwargs)
        else:
            result = self._run(name.split(".")[1], operator, args, kwargs)
        for tensor in tensors_in(result):
            self.types.add(tensor.dtype)
            self.bytes += 0 if getattr(operator, "is_view", False) else tensor.numel() * tensor.element_size()
            if re.match(r"aten\.(new_)?empty", name) and tensor.is_floating_point():
                tensor.fill_(self.unwritten)
        return result

    def _run(self, family: str, operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    def _run_in_own_type(self, operator: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        key = operator, *(tensor.shape for tensor in tensors)
        types, draws = self.types_for.setdefault(key, [tensor.dtype for tensor in tensors]), _draws(operator)
        own = {id(tensor): tensor.to(dtype) for tensor, dtype in zip(tensors, types)}
        if draws:  # which place gets which number depends on the layout
            own = {identity: tensor.contiguous() for identity, tensor in own.items()}
            torch.manual_seed(0)
        own_args, own_kwargs = tree_map(lambda value: own.get(id(value), value), (args, kwargs))
        result = operator(*own_args, **own_kwargs)
        if draws:
            self.draws.update(
                float(tensor.reshape(-1)[:4096].real.double().cumsum(0).sum()) for tensor in tensors_in(result)
            )
        if getattr(schema_of(operator), "is_mutable", False):
            for tensor in tensors:
                if own[id(tensor)] is not tensor and not torch.equal(own[id(tensor)], tensor.to(own[id(tensor)].dtype)):
                    tensor.copy_(own[id(tensor)])
        originals = {id(own[id(tensor)]): tensor for tensor in tensors}
        return tree_map(lambda value: originals[id(value)] if id(value) in originals else self._kept(value), result)

    def _kept(self, value: Any) -> Any:
        return value


class CompiledRun(PlainRun):
    """Fixes a compiled run's random draws. Compiled code fills its own buffers and chooses its own types."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.types_for.clear()
        return (
            self._run_in_own_type(operator, args, kwargs or {}) if _draws(operator) else operator(*args, **kwargs or {})
        )


class WideRun(PlainRun):
    """Keeps every value in float64. With `nudge`, each that had to be rounded moves by up to that share of itself."""

    unwritten = float("nan")  # unlike the plain run's, so that such a value is known to have no right answer

    def __init__(self, plain: PlainRun, nudge: float = 0.0, seed: int = 0) -> None:
        super().__init__()
        self.types_for, self._nudge, self._is_nudged = dict(plain.types_for), random_nudge(seed, nudge), bool(nudge)
        self._narrowest = narrowest_type(plain.types)

    def copy(self, memory: Any) -> Any:
        return memory.to(_WIDER.get(memory.dtype, memory.dtype), copy=True)

    def _kept(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        return value.to(_WIDER[value.dtype]) if isinstance(value, torch.Tensor) and value.dtype in _WIDER else value

    def _run(self, family: str, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is torch.ops.aten.view.dtype and (args[0].is_floating_point() or args[1].is_floating_point):
            raise Uncheckable("it reads the bits of real numbers, which has no float64 form")
        args, kwargs = tree_map(self._kept, (args, kwargs))
        result = tree_map(self._kept, operator(*args, **kwargs))
        if self._is_nudged and not operator.is_view and not family.startswith(("_unsafe_view", "unsafe_")):
            for tensor in tensors_in(result):
                if tensor.is_floating_point() and tensor.numel() and 0 not in tensor.stride():
                    self._move(tensor, bool(_SUMS.fullmatch(family)) and "max" not in family)
        return result

    def _move(self, tensor: Any, is_sum: bool) -> None:
        size = tensor.abs().nan_to_num_(0.0, 0.0, 0.0)
        if is_sum and bool((tensor < 0).any()):
            size += size.mean()
        tensor.copy_(self._nudge(tensor, size.mul_(tensor.to(self._narrowest) != tensor)))


def narrowest_type(types: set[Any]) -> Any:
    present = {torch.float32 if dtype == torch.cfloat else dtype for dtype in types}
    return next((dtype for dtype in (torch.bfloat16, torch.float16, torch.float32) if dtype in present), torch.float64)


def _draws(operator: Any) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return is_seeded and not _DRAWS_ONLY_FOR_DROPOUT.search(str(operator))
