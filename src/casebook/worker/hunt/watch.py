"""Sits beneath a script, sees each of its operators, and has a sample of them judged."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import Counter
from typing import Any, Callable, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._python_dispatch import TorchDispatchMode

from casebook.worker.emulators import own_emulator
from casebook.worker.hunt.axes import has_rule
from casebook.worker.hunt.call import Call, Uncheckable, family_of, tensors_in, unobserved
from casebook.worker.hunt.judging import before_running
from casebook.worker.hunt.ledger import Ledger
from casebook.worker.hunt.messages import FAULTS, Note, Recipe, RoughOperator, Tally, Verdict
from casebook.worker.hunt.places import Places
from casebook.worker.hunt.recipe import current_settings, describe
from casebook.worker.hunt.referee import share_through, verdict_on
from casebook.worker.hunt.reference import RANDOM, does_arithmetic, require_checkable, require_plain
from casebook.worker.hunt.replacements import is_replaced_by_script, unwrapped_replacements, wrap_replacements
from casebook.worker.hunt.replay import is_worth_saving, replay, save_inputs

# Every repeat of a call is checked until that has taken this long. Then repeats get a share of the script's time.
_FREE_SECONDS = {False: 5.0, True: 1.5}  # by whether the call is on a GPU, whose time costs more
_SHARE = 0.1
_CALLS_WITH_FORWARD_LINES = 20_000
_MOST_FAULTS = 5
_PER_TENSOR = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_CHECKED_WITHOUT_DROPOUT = "its dropout is random, so the same call without dropout was checked in its place"
_UNNOTICED = "the script replaced it, and only the operators that the replacement calls were checked"
_Tensor = torch.Tensor


class _Part(NamedTuple):
    """A call to be judged, or one tensor's share of a call on lists of tensors."""

    index_in_lists: int | None
    call: Call
    before: Call  # with its inputs as they were before it ran


class _Group:
    """All the calls of one operator with the same shapes, strides, types and options."""

    __slots__ = ("calls", "checked", "due", "name", "number", "reason", "seconds")

    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name
        self.calls = self.checked = 0
        self.due: float = 0  # the count of calls at which to look at it again
        self.seconds = 0.0
        self.reason = ""  # why it cannot be checked


def _outline(values: Any) -> tuple[Any, ...]:
    """What picks a kernel. Real numbers are left out, as a learning rate differs at each step."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, _Tensor):
            parts += (value.shape, value.stride(), value.dtype, value.is_cuda)
        elif type(value) in (list, tuple):
            parts.append((len(value), *_outline(value if len(value) <= 8 else (value[0], value[-1]))))
        elif type(value) is not float:
            parts.append(value)
    return tuple(parts)


class Watch(TorchDispatchMode):
    """`running[0]` holds the number of the group of call that is running, negated once it has returned."""

    supports_higher_order_operators = True

    def __init__(self, script: str, folder: str, running: Any, tell: Callable[[Note], None]) -> None:
        super().__init__()
        self._folder, self._running, self._tell = folder, running, tell
        share_through(folder)
        self._places = Places(script)
        self._settings = current_settings()
        self._groups: dict[Any, _Group] = {}
        self._operators: dict[int, Any] = {}  # by id: None, or the one group of an operator that computes nothing
        self._composite: set[int] = set()
        self._numbered = self._calls = self._random_calls = 0
        self._started, self._checking, self._checking_repeats = time.monotonic(), 0.0, 0.0
        self._rough: dict[str, RoughOperator] = {}
        self._faulty: set[str] = set()
        self._same_kernel: dict[str, None] = {}
        self.ledger = Ledger()
        self.paused = False
        self.first_fault_at: float | None = None
        self.raised: tuple[BaseException, int] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return operator(*args, **kwargs)
        identity = id(operator)
        group = self._operators.get(identity, False)
        if group is False:
            group = self._meet(operator)
        if identity in self._composite and not types and not _other_modes():
            # Inference mode hands over whole layers; their parts are what runs. A mode runs with views untracked,
            # but matmul picks mm or bmm by whether a weight's view needs gradients.
            with self, _views_tracked():
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if group is None:
            return self._observe(identity, operator, args, kwargs)
        return self._run(group, operator, args, kwargs)

    def _meet(self, operator: Any) -> _Group | None:
        name, schema = str(operator), getattr(operator, "_schema", None)
        results = schema.returns if schema else []
        is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
        passive = is_view or name.startswith(("prim.", "profiler.")) or "Tensor" not in str(schema or "Tensor")
        if name.startswith("aten."):
            passive = passive or not does_arithmetic(family_of(name))
            has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, _name_of(schema))
            keys = [key for key in ("CompositeImplicitAutograd", "CPU", "CUDA") if has_kernel(key)]
            if keys == ["CompositeImplicitAutograd"] and hasattr(operator, "_op_dk"):
                self._composite.add(id(operator))
        group = self._operators[id(operator)] = self._new_group(name) if passive else None
        if group:
            self._tell({"group": group.number, "name": name, "place": self._places.here()})
        return group

    def _new_group(self, name: str) -> _Group:
        self._numbered += 1
        return _Group(self._numbered, name)

    def _run(self, group: _Group, operator: Any, args: Any, kwargs: Any) -> Any:
        last = -group.number if group.calls else self._running[0]  # a view is no suspect for a later death
        self._running[0] = group.number
        try:
            return operator(*args, **kwargs)
        except Exception as error:
            self.raised = error, group.number
            raise
        finally:
            self._running[0] = last

    def _observe(self, identity: Any, operator: Any, args: Any, kwargs: Any) -> Any:
        self._calls += 1
        if self._calls < _CALLS_WITH_FORWARD_LINES:
            self._places.note_forward()
        try:
            key: Any = (identity, _outline(args), _outline(kwargs.values()) if kwargs else None)
            group = self._groups.get(key)
        except (RuntimeError, TypeError):  # a tensor without strides, or an argument without a hash
            key = (identity, None, None)
            group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = self._new_group(identity if isinstance(identity, str) else str(operator))
        group.calls += 1
        if group.calls > group.due and self._is_due(group):
            return self._run_and_check(group, operator, args, kwargs)
        self._random_calls += group.reason == RANDOM
        return self._run(group, operator, args, kwargs)

    def _is_due(self, group: _Group) -> bool:
        if group.calls == 1:
            return True
        if group.name in self._faulty or len(self._faulty) >= _MOST_FAULTS:
            group.due = float("inf")
            return False
        if self._checking_repeats < _FREE_SECONDS[torch.cuda.is_initialized()]:
            return True
        # Each group gets an equal part of the share, so the cheap ones are checked often and the slow ones seldom.
        part = _SHARE * (time.monotonic() - self._started - self._checking) / len(self._groups)
        if group.seconds <= part:
            return True
        group.due = group.calls * 1.1
        return False

    def _run_and_check(self, group: _Group, operator: Any, args: Any, kwargs: Any) -> Any:
        started = time.monotonic()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            group.reason = "a CUDA graph was recording it"
            return self._run(group, operator, args, kwargs)
        prepared = self._attempt(group, self._prepare, group, args, kwargs)
        known = len(self._faulty), self._random_calls
        settings = current_settings() if self.ledger.emulated else None
        before_run = time.monotonic()
        try:
            result = self._run(group, _waited_for(operator), args, kwargs)
        finally:
            if off_kernels := self.ledger.enter():
                group.reason, group.due = off_kernels, float("inf")
        started += time.monotonic() - before_run
        if settings:  # what the emulator sets as it loads a library is not the script's, and would misdirect a card
            self._settings.update(current_settings().items() - settings.items())
        # Inside a function, an operator may have been random, or have been blamed already.
        if prepared and not off_kernels and known == (len(self._faulty), self._random_calls):
            self._attempt(group, self._check, group, prepared, result)
        self._random_calls += group.reason == RANDOM
        seconds = time.monotonic() - started
        group.seconds += seconds
        self._checking += seconds
        self._checking_repeats += seconds if group.calls > 1 else 0
        return result

    def _attempt(self, group: _Group, step: Callable[..., Any], *arguments: Any) -> Any:
        """Nothing that goes wrong in a check may reach the script."""
        self.paused, self._running[1] = True, group.number
        self.ledger.enter()
        try:
            return step(*arguments)
        except Exception as error:
            failed = f"checking it failed ({type(error).__name__}: {str(error).strip()[:80]})".splitlines()[0]
            group.reason, group.due = str(error) if isinstance(error, Uncheckable) else failed, float("inf")
            if "memory" in group.reason and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return None
        finally:
            self.ledger.skip()
            self.paused, self._running[1] = False, 0

    def _prepare(self, group: _Group, args: Any, kwargs: Any) -> list[_Part]:
        note: Note = (
            {"group": group.number, "name": group.name, "place": self._places.here()} if group.calls == 1 else {}
        )
        try:
            if not group.name.startswith(("aten.", "torch.")):
                raise Uncheckable("it is not one of torch's own operators")
            with unobserved():
                parts = _parts(Call(group.name, args, kwargs))
                call = parts[-1][1]
                require_plain(tensor for _, tensor in call.tensors())
                if note:
                    note["recipe"] = describe(call, self._settings)  # now, in case the call never returns
                if call.get("dropout_p"):  # attention is too important to leave out
                    group.reason, call = _CHECKED_WITHOUT_DROPOUT, call.replace({"dropout_p": 0.0})
                    parts = [(None, call)]
                require_checkable(call)
                if group.name in self._faulty or len(self._faulty) >= _MOST_FAULTS:
                    return []
                return [_Part(index, part, before_running(part)) for index, part in parts]
        finally:
            if note:
                self._tell(note)

    def _check(self, group: _Group, prepared: list[_Part], result: Any) -> None:
        for index, call, before in prepared:
            if group.reason == _CHECKED_WITHOUT_DROPOUT:
                with _own_random_numbers():
                    outputs = call.run()
            else:
                outputs = call.outputs(result if index is None or not result else [result[index]])
            if not any(output.numel() for output in outputs.values()):
                continue
            verdict = verdict_on(before, outputs)
            if verdict["kind"] in FAULTS:
                self._found(before, verdict)
                break
            if verdict.get("same_kernel"):
                self._same_kernel[group.name] = None
            if verdict["worst_ratio"] > self._rough.get(group.name, {"ratio": 1})["ratio"]:
                rough = RoughOperator(op=group.name, ratio=verdict["worst_ratio"], summary=verdict["summary"])
                if line := self._places.here()["line"]:
                    rough["location"], rough["code"] = line["location"], line["code"]
                self._rough[group.name] = rough
        group.checked += 1

    def _found(self, call: Call, verdict: Verdict) -> None:
        self._faulty.add(call.name)
        self._rough.pop(call.name, None)
        with unobserved():
            recipe = describe(call, self._settings)
        replaced = is_replaced_by_script(call.name)
        self._tell({"fault": verdict, "recipe": recipe, "place": self._places.here(), "replaced": replaced})
        values = next((values for values in ("random", "constant") if _shows(recipe, values)), "saved")
        keeps = values == "saved" or is_worth_saving(call)
        path = os.path.join(self._folder, f"inputs{len(self._faulty)}.pt") if keeps else None
        if path:
            with unobserved():
                save_inputs(call, path)
        self._tell({"values": values, "saved": path})
        self.first_fault_at = self.first_fault_at or time.monotonic()

    def watch_replaced_functions(self) -> None:
        """Such a function may spoil what right operators gave it, so it is judged whole as well."""
        wrap_replacements(self._watched)
        if getattr(torch._C, "_len_torch_function_stack", int)():
            _AboveFunctionModes(self._watched).__enter__()

    def _watched(self, name: str, function: Any) -> Any:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.paused or not tensors_in([*args, *kwargs.values()]):
                return function(*args, **kwargs)
            return self._observe(name, function, args, kwargs)

        return watched

    def tally(self, final: bool = False) -> Tally:
        groups = list(self._groups.values())
        unchecked: Counter[tuple[str, str]] = Counter()
        for group in groups:
            if group.reason == _CHECKED_WITHOUT_DROPOUT or (group.reason and not group.checked):
                unchecked[group.name, group.reason] += group.calls
        unchecked.update({(name, _UNNOTICED): 0 for name in (unwrapped_replacements() if final else ())})
        tally: Tally = {
            "calls": self._calls,
            "checked": sum(group.checked for group in groups),
            "distinct": len(groups),
            "distinct_checked": sum(bool(group.checked) for group in groups),
            "checking_seconds": round(self._checking, 2),
            "used_gpu": torch.cuda.is_initialized(),
            "unchecked": [{"op": op, "reason": why, "calls": calls} for (op, why), calls in unchecked.most_common()],
            "rough": list(self._rough.values()),
            "same_kernel": list(self._same_kernel),
        }
        if self.ledger.emulated:
            tally["operators"], tally["lacks"] = self.ledger.operators(), list(self.ledger.lacks)
        return tally


class _AboveFunctionModes(TorchFunctionMode):
    """A function mode that start-up code has entered replaces every function at once."""

    def __init__(self, watched: Callable[[str, Any], Any]) -> None:
        super().__init__()
        self._watched = watched

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = resolve_name(function) or ""
        if name.startswith("torch.") and has_rule(family_of(name)):
            function = self._watched(name, function)
        return function(*args, **(kwargs or {}))


def _views_tracked() -> Any:
    guard = getattr(torch._C, "_SetExcludeDispatchKeyGuard", None)  # not in the oldest releases
    if guard and torch.is_inference_mode_enabled():
        return guard(torch._C.DispatchKey.ADInplaceOrView, False)
    return contextlib.nullcontext()


def _name_of(schema: Any) -> str:
    return ".".join(filter(None, [schema.name, schema.overload_name]))


def _other_modes() -> int:
    """The emulator's mode stands for hardware, and does not count."""
    return int(torch._C._len_torch_dispatch_stack()) - bool(own_emulator())


def _waited_for(operator: Any) -> Any:
    """So that a fault on the GPU surfaces inside the call that caused it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return result

    return run


def _parts(call: Call) -> list[tuple[int | None, Call]]:
    """An optimiser's operator takes lists of tensors. One tensor of each shape stands for the rest."""
    if not call.family.startswith(_PER_TENSOR):
        return [(None, call)]
    first = tensors_in(next(iter(call.arguments.values())))
    lists = {name: value for name, value in call.arguments.items() if isinstance(value, (list, tuple)) and value}
    chosen = {tensor.shape: index for index, tensor in enumerate(first)}.values()
    return [(index, call.replace({name: [value[index]] for name, value in lists.items()})) for index in chosen]


def _own_random_numbers() -> Any:
    return torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])


def _shows(recipe: Recipe, values: str) -> bool:
    """Whether made-up values show the fault too, so that the script's own need not be kept."""
    with contextlib.suppress(Exception), _own_random_numbers():
        return bool(replay(recipe, {"values": values}, tries=200, seconds=3.0).get("failures"))
    return False
