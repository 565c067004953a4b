"""The dispatch mode beneath all others, which decides where each operator runs."""

import functools
import math
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from casebook.emulator.activity import ActivityLog
from casebook.emulator.bridge import mixed_devices, placement
from casebook.emulator.bridge.memory import DeviceMemory
from casebook.emulator.bridge.randomness import DeviceRandomness, refuse_the_hosts
from casebook.worker.torch_internals import in_backward_pass

# Takes an operator's arguments. It returns NotImplemented to leave the call to the CPU's kernel, which then also
# raises torch's own error for a bad shape or type.
Route = Callable[..., Any]

_COMPUTES_NOTHING = re.compile(
    r"new_\w+|\w+_like|_?to(_copy)?|copy|clone|fill|zero|set|resize(_as)?|lift\w*|_unsafe_view|unsafe_(split|chunk)\w*"
    r"|_pin_memory|_efficientzerotensor|_new_zeros_with_same_feature_meta|(un)?squeeze|t|transpose|detach|as_strided"
)
_FILLS_A_SIZE = re.compile(r"(new_)?(zeros|ones|full)|rand|randn|randint|normal")
_HOST_REFUSED = re.compile(r"DefaultCPUAllocator: can't allocate memory: you tried to allocate (\d+) bytes")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TRACKS_VIEWS = torch._C.DispatchKey.ADInplaceOrView


@dataclass(frozen=True, slots=True)
class _Operator:
    family: str
    route: Route | None = None
    computes: bool = True
    is_composite: bool = False
    is_random: bool = False
    returns_new_tensors: bool = True
    checks_devices: bool = False
    size_at: int | None = None  # the place of its result's shape, if it fills a new tensor of any size
    written: tuple[tuple[int, str], ...] = ()  # the place and name of each argument that it changes


def _study(operator: Any, routes: Mapping[str, Route]) -> _Operator:
    schema = getattr(operator, "_schema", None)
    if schema is None:  # a higher-order operator
        return _Operator(operator.name())
    namespace, _, name = schema.name.partition("::")
    family = name.strip("_") if name.endswith("__") else name.removesuffix("_")
    written = tuple(
        (index, argument.name)
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    returns_new_tensors = any("Tensor" in str(result.type) and not result.alias_info for result in schema.returns)
    reads_tensors = any("Tensor" in str(argument.type) and not argument.is_out for argument in schema.arguments)
    names = [argument.name for argument in schema.arguments]
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return _Operator(
        family=family if namespace == "aten" else f"{namespace}::{family}",
        route=routes.get(f"{name}.{schema.overload_name}".rstrip(".")) if namespace == "aten" else None,
        computes=reads_tensors and bool(returns_new_tensors or written) and not _COMPUTES_NOTHING.fullmatch(family),
        is_composite=namespace != "prim" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        returns_new_tensors=returns_new_tensors,
        checks_devices=namespace == "aten" and mixed_devices.checks_devices(family),
        size_at=names.index("size") if "size" in names and _FILLS_A_SIZE.fullmatch(family) else None,
        written=written,
    )


def _comes_from_cpp(options: dict[str, Any]) -> bool:
    """C++ passes on all of a tensor's options, where Python leaves out the layout or says whether to pin."""
    return "layout" in options and options.get("pin_memory") is None


def _least_item_size(known: _Operator, args: Any, options: dict[str, Any]) -> int:
    if known.family.startswith("new_"):
        return int((options.get("dtype") or args[0].dtype).itemsize)
    return int((options.get("dtype") or (torch.bool if known.family == "full" else torch.get_default_dtype())).itemsize)


class Bridge(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, activity: ActivityLog, routes: Mapping[str, Route], randomness: DeviceRandomness, memory: DeviceMemory
    ) -> None:
        super().__init__()
        self._activity, self._routes, self._randomness, self._memory = activity, routes, randomness, memory
        self._operators: dict[Any, _Operator] = {}
        self._card = threading.RLock()  # the libraries' handles and workspaces serve one call at a time

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would do nothing beneath this mode

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if placement.is_tracing():
            return operator(*args, **kwargs)
        tensors = placement.tensors_in((*args, *kwargs.values()))
        on_device = sum(map(placement.is_on_device, tensors))
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        device = kwargs.get("device")
        if device is None and not on_device:
            result = operator(*args, **kwargs)
            # What C++ derives from a tensor that may stand for the device's may do so too.
            if not any(tensor.dim() for tensor in tensors if not placement.is_undecided(tensor)) and (
                any(map(placement.is_undecided, tensors))
            ):
                placement.leave_undecided(result)
            return result

        known = self._operators.get(operator)
        if known is None:
            known = self._operators[operator] = _study(operator, self._routes)
        subclassed = types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types)
        if known.is_composite and not subclassed:  # inference mode hands over whole layers
            return self._run_parts(operator, args, kwargs)
        if placement.names_the_device(device):
            kwargs["device"] = placement.HOST
        elif device is not None and not (on_device and device == placement.HOST and _comes_from_cpp(kwargs)):
            result = operator(*args, **kwargs)
            if _comes_from_cpp(kwargs) or not (tensors or "pin_memory" in kwargs):
                placement.leave_undecided(result)
            return result
        if subclassed:  # a subclass unwraps its tensors, and their operators come back here
            return NotImplemented

        # A gradient's formula may move a tensor to what C++ takes for the device, which leaves no mark.
        if known.checks_devices and 0 < on_device < len(tensors) and not in_backward_pass():
            mixed_devices.refuse_mixed(known.family, operator, args, kwargs)
        if known.size_at is not None:  # before the host fills what the card would refuse
            self._memory.require(math.prod(args[known.size_at]) * _least_item_size(known, args, kwargs))
        try:
            result = self._run(known, operator, args, kwargs)
        except RuntimeError as error:
            if refused := _HOST_REFUSED.search(str(error)):
                self._memory.require(int(refused[1]))
            raise
        if known.returns_new_tensors:
            # A packed sequence keeps its batch sizes on the CPU.
            placement.place(result[0] if known.family == "_pack_padded_sequence" else result)
        for index, name in known.written:
            placement.written_from_device(args[index] if index < len(args) else kwargs.get(name))
        return result

    def _run(self, known: _Operator, operator: Any, args: Any, kwargs: Any) -> Any:
        if known.route:
            with self._card:
                result = known.route(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if known.is_random:
            refuse_the_hosts(kwargs.get("generator"))
            with self._card, self._randomness.drawing():
                result = operator(*args, **kwargs)
        else:
            result = operator(*args, **kwargs)
        if known.computes:
            self._activity.ran_on_cpu(known.family)
        return result

    def _run_parts(self, operator: Any, args: Any, kwargs: Any) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            # A mode runs with views untracked. But matmul picks mm or bmm by whether a weight's view needs gradients.
            with torch._C._SetExcludeDispatchKeyGuard(_TRACKS_VIEWS, not torch.is_inference_mode_enabled()):
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def install(
    activity: ActivityLog, routes: Mapping[str, Route], randomness: DeviceRandomness, memory: DeviceMemory
) -> Bridge:
    bridge = Bridge(activity, routes, randomness, memory)
    _enter_in_every_thread(bridge)
    return bridge


def _enter_in_every_thread(bridge: Bridge) -> None:
    """Have each new thread enter the bridge. Autograd's threads inherit their modes, but Python's start with none."""
    run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_thread_on_bridge(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(bridge)
        try:
            run_thread(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = run_thread_on_bridge  # type: ignore[attr-defined]
    bridge.__enter__()
