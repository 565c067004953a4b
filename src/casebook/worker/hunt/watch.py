"""Sits beneath a script, sees each of its operators, and has a sample of them judged."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import Counter
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._python_dispatch import TorchDispatchMode

from casebook.worker.emulators import own_emulator
from casebook.worker.hunt.axes import has_rule
from casebook.worker.hunt.call import Call, Uncheckable, family_of, resolve, tensors_in, unobserved
from casebook.worker.hunt.judging import FAULTS, before_running
from casebook.worker.hunt.ledger import Ledger
from casebook.worker.hunt.places import Places
from casebook.worker.hunt.recipe import current_settings, describe
from casebook.worker.hunt.referee import share_through, verdict_on
from casebook.worker.hunt.reference import RANDOM, does_arithmetic, require_checkable, require_plain
from casebook.worker.hunt.replacements import holder_of, replaced_functions
from casebook.worker.hunt.replay import replay, save_inputs

# Every repeat of a call is checked until that has taken this long. Then repeats get a share of the script's time.
_FREE_SECONDS = {False: 5.0, True: 1.5}  # by whether the call is on a GPU, whose time is dearer
_SHARE = 0.1
_CALLS_WITH_FORWARD_LINES = 20_000
_MOST_FAULTS = 5
_PER_TENSOR = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_TWIN = "its dropout is random, so the same call without dropout was checked in its place"
_Tensor = torch.Tensor


class _Kind:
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
    """`running[0]` holds the number of the kind of call that is running, negated once it has returned."""

    supports_higher_order_operators = True

    def __init__(self, script: str, folder: str, running: Any, tell: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._folder, self._running, self._tell = folder, running, tell
        share_through(folder)
        self._places = Places(script)
        self._settings = current_settings()
        self._kinds: dict[Any, _Kind] = {}
        self._operators: dict[int, Any] = {}  # by id: None, or the one kind of an operator that computes nothing
        self._composite: set[int] = set()
        self._numbered = self._calls = self._random_calls = 0
        self._started, self._checking, self._checking_repeats = time.monotonic(), 0.0, 0.0
        self._rough: dict[str, dict[str, Any]] = {}
        self._faulty: set[str] = set()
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
        kind = self._operators.get(identity, False)
        if kind is False:
            kind = self._meet(operator)
        if identity in self._composite and not types and not _other_modes():
            # Inference mode hands over whole layers; their parts are what runs. A mode runs with views untracked,
            # but matmul picks mm or bmm by whether a weight's view needs gradients.
            with self, _views_tracked():
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kind is None:
            return self._observe(identity, operator, args, kwargs)
        return self._run(kind, operator, args, kwargs)

    def _meet(self, operator: Any) -> _Kind | None:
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
        kind = self._operators[id(operator)] = self._new_kind(name) if passive else None
        if kind:
            self._tell({"kind": kind.number, "name": name, "place": self._places.here()})
        return kind

    def _new_kind(self, name: str) -> _Kind:
        self._numbered += 1
        return _Kind(self._numbered, name)

    def _run(self, kind: _Kind, operator: Any, args: Any, kwargs: Any) -> Any:
        last = -kind.number if kind.calls else self._running[0]  # a view is no suspect for a later death
        self._running[0] = kind.number
        try:
            return operator(*args, **kwargs)
        except Exception as error:
            self.raised = error, kind.number
            raise
        finally:
            self._running[0] = last

    def _observe(self, identity: Any, operator: Any, args: Any, kwargs: Any) -> Any:
        self._calls += 1
        if self._calls < _CALLS_WITH_FORWARD_LINES:
            self._places.note_forward()
        try:
            key: Any = (identity, _outline(args), _outline(kwargs.values()) if kwargs else None)
            kind = self._kinds.get(key)
        except (RuntimeError, TypeError):  # a tensor without strides, or an argument without a hash
            key = (identity, None, None)
            kind = self._kinds.get(key)
        if kind is None:
            kind = self._kinds[key] = self._new_kind(identity if isinstance(identity, str) else str(operator))
        kind.calls += 1
        if kind.calls > kind.due and self._is_due(kind):
            return self._run_and_check(kind, operator, args, kwargs)
        self._random_calls += kind.reason == RANDOM
        return self._run(kind, operator, args, kwargs)

    def _is_due(self, kind: _Kind) -> bool:
        if kind.calls == 1:
            return True
        if kind.name in self._faulty or len(self._faulty) >= _MOST_FAULTS:
            kind.due = float("inf")
            return False
        if self._checking_repeats < _FREE_SECONDS[torch.cuda.is_initialized()]:
            return True
        # Each kind gets an equal part of the share, so the cheap ones are checked often and the dear ones seldom.
        part = _SHARE * (time.monotonic() - self._started - self._checking) / len(self._kinds)
        if kind.seconds <= part:
            return True
        kind.due = kind.calls * 1.1
        return False

    def _run_and_check(self, kind: _Kind, operator: Any, args: Any, kwargs: Any) -> Any:
        started = time.monotonic()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            kind.reason = "a CUDA graph was recording it"
            return self._run(kind, operator, args, kwargs)
        prepared = self._attempt(kind, self._prepare, kind, args, kwargs)
        known = len(self._faulty), self._random_calls
        settings = current_settings() if self.ledger.emulated else None
        before_run = time.monotonic()
        try:
            result = self._run(kind, _waited_for(operator), args, kwargs)
        finally:
            if off_kernels := self.ledger.enter():
                kind.reason, kind.due = off_kernels, float("inf")
        started += time.monotonic() - before_run
        if settings:  # what the emulator sets as it loads a library is not the script's, and would misdirect a card
            self._settings.update(current_settings().items() - settings.items())
        # Inside a function, an operator may have been random, or have been blamed already.
        if prepared and not off_kernels and known == (len(self._faulty), self._random_calls):
            self._attempt(kind, self._check, kind, prepared, result)
        self._random_calls += kind.reason == RANDOM
        seconds = time.monotonic() - started
        kind.seconds += seconds
        self._checking += seconds
        self._checking_repeats += seconds if kind.calls > 1 else 0
        return result

    def _attempt(self, kind: _Kind, step: Callable[..., Any], *arguments: Any) -> Any:
        """Nothing that goes wrong in a check may reach the script."""
        self.paused, self._running[1] = True, kind.number
        self.ledger.enter()
        try:
            return step(*arguments)
        except Exception as error:
            failed = f"checking it failed ({type(error).__name__}: {str(error).strip()[:80]})".splitlines()[0]
            kind.reason, kind.due = str(error) if isinstance(error, Uncheckable) else failed, float("inf")
            if "memory" in kind.reason and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return None
        finally:
            self.ledger.skip()
            self.paused, self._running[1] = False, 0

    def _prepare(self, kind: _Kind, args: Any, kwargs: Any) -> list[tuple[int | None, Call, Call]]:
        """Each part of the call to be judged: its place in the lists, itself, and its inputs as they are now."""
        note = {"kind": kind.number, "name": kind.name, "place": self._places.here()} if kind.calls == 1 else {}
        try:
            if not kind.name.startswith(("aten.", "torch.")):
                raise Uncheckable("it is not one of torch's own operators")
            with unobserved():
                parts = _parts(Call(kind.name, args, kwargs))
                call = parts[-1][1]
                require_plain(tensor for _, tensor in call.tensors())
                if note:
                    note["recipe"] = describe(call, self._settings)  # now, in case the call never returns
                if call.get("dropout_p"):  # attention is too important to leave out
                    kind.reason, call = _TWIN, call.replace({"dropout_p": 0.0})
                    parts = [(None, call)]
                require_checkable(call)
                if kind.name in self._faulty or len(self._faulty) >= _MOST_FAULTS:
                    return []
                return [(index, part, before_running(part)) for index, part in parts]
        finally:
            if note:
                self._tell(note)

    def _check(self, kind: _Kind, prepared: list[tuple[int | None, Call, Call]], result: Any) -> None:
        for index, call, before in prepared:
            if kind.reason == _TWIN:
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
            if verdict["worst_ratio"] > self._rough.get(kind.name, {"ratio": 1})["ratio"]:
                facts = {"op": kind.name, "ratio": verdict["worst_ratio"], "summary": verdict["summary"]}
                self._rough[kind.name] = {**facts, **(self._places.here()["line"] or {})}
        kind.checked += 1

    def _found(self, call: Call, verdict: dict[str, Any]) -> None:
        self._faulty.add(call.name)
        self._rough.pop(call.name, None)
        with unobserved():
            recipe = describe(call, self._settings)
        self._tell({"fault": verdict, "recipe": recipe, "place": self._places.here()})
        values = next((values for values in ("random", "constant") if _shows(recipe, values)), "saved")
        path = os.path.join(self._folder, f"inputs{len(self._faulty)}.pt") if values == "saved" else None
        if path:
            with unobserved():
                save_inputs(call, path)
        self._tell({"values": values, "saved": path})
        self.first_fault_at = self.first_fault_at or time.monotonic()

    def watch_replaced_functions(self) -> None:
        """Such a function may spoil what right operators gave it, so it is judged whole as well."""
        for name in replaced_functions():
            namespace, _, attribute = name.rpartition(".")
            setattr(holder_of(namespace), attribute, self._watched(name, resolve(name)))
        if getattr(torch._C, "_len_torch_function_stack", int)():
            _AboveFunctionModes(self._watched).__enter__()

    def _watched(self, name: str, function: Any) -> Any:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.paused or not tensors_in([*args, *kwargs.values()]):
                return function(*args, **kwargs)
            return self._observe(name, function, args, kwargs)

        return watched

    def tally(self) -> dict[str, Any]:
        kinds = list(self._kinds.values())
        unchecked: Counter[tuple[str, str]] = Counter()
        for kind in kinds:
            if kind.reason == _TWIN or (kind.reason and not kind.checked):
                unchecked[kind.name, kind.reason] += kind.calls
        return {
            "calls": self._calls,
            "checked": sum(kind.checked for kind in kinds),
            "distinct": len(kinds),
            "distinct_checked": sum(bool(kind.checked) for kind in kinds),
            "checking_seconds": round(self._checking, 2),
            "used_gpu": torch.cuda.is_initialized(),
            "unchecked": [{"op": op, "reason": why, "calls": calls} for (op, why), calls in unchecked.most_common()],
            "rough": list(self._rough.values()),
            **self.ledger.totals(),
        }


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


def _shows(recipe: dict[str, Any], values: str) -> bool:
    """Whether made-up values show the fault too, so that the script's own need not be kept."""
    with contextlib.suppress(Exception), _own_random_numbers():
        return bool(replay(recipe, {"values": values}, tries=200, seconds=3.0).get("failures"))
    return False
