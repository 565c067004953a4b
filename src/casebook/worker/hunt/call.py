"""One call of an operator, with its arguments by name."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from typing import Any, Callable, Dict, Iterator

import torch

from casebook.worker.errors import classify_exception, spell_error
from casebook.worker.hunt.messages import Cause

Outputs = Dict[str, Any]  # tensors, each under the expression that names it, such as "result[0]"
# Batch norm updates these, though its schema does not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Uncheckable(Exception):
    """Says why a call cannot be judged."""

    def __init__(self, reason: str, cause: Cause = "no reference") -> None:
        super().__init__(reason)
        self.cause = cause

    @classmethod
    def from_error(cls, error: Exception, in_reference: bool = True) -> Uncheckable:
        """For whatever was raised while a call was being judged."""
        if isinstance(error, Uncheckable):
            return error
        kind, said = classify_exception(error), spell_error(error).splitlines()[0][:100]
        if kind == "memory":
            return cls("there is no memory for its reference", "no memory")
        if kind == "refusal" and in_reference:
            return cls(f"it has no float64 reference ({said})")
        return cls(f"checking it failed ({said})", "check failed")


class Call:
    """`name` is an operator, as in "aten.addmm.default", or a function, as in "torch.nn.functional.linear"."""

    def __init__(self, name: str, args: Any, kwargs: Any) -> None:
        self.name = name
        self.family = family_of(name)
        self._parameters = _parameters(name)
        names = [parameter.name for parameter in self._parameters if not parameter.kwarg_only]
        self.positional = [*names, *(f"argument{index}" for index in range(len(names), len(args)))][: len(args)]
        self.arguments: dict[str, Any] = {**dict(zip(self.positional, args)), **kwargs}

    def get(self, name: str, default: Any = None) -> Any:
        if name in self.arguments:
            return self.arguments[name]
        declared = (p.default_value for p in self._parameters if p.name == name and p.has_default_value())
        return next(declared, default)

    def tensors(self) -> list[tuple[str, Any]]:
        return [(name, tensor) for name, value in self.arguments.items() for tensor in tensors_in(value)]

    @property
    def written(self) -> list[str]:
        names = [p.name for p in self._parameters if p.alias_info and p.alias_info.is_write]
        if "_norm" in self.family and "backward" not in self.family:
            names += _RUNNING_STATISTICS
        if not self.name.startswith("aten.") and (self.name.endswith("_") != self.name.endswith("__")):
            names += self.positional[:1]
        if self.get("inplace"):
            names += self.positional[:1]
        return [name for name in dict.fromkeys(names) if tensors_in(self.arguments.get(name))]

    def replace(self, changes: dict[str, Any]) -> Call:
        changed = copy.copy(self)
        changed.arguments = {**self.arguments, **changes}
        return changed

    def map(self, change: Callable[[str, Any], Any]) -> Call:
        """This call with `change(name, tensor)` in place of each tensor."""

        def visit(name: str, value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [visit(name, item) for item in value]
            return change(name, value) if isinstance(value, torch.Tensor) else value

        return self.replace({name: visit(name, value) for name, value in self.arguments.items()})

    def split_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        keywords = {name: value for name, value in self.arguments.items() if name not in self.positional}
        return [self.arguments[name] for name in self.positional], keywords

    def run(self) -> Outputs:
        args, kwargs = self.split_arguments()
        return self.outputs(resolve(self.name)(*args, **kwargs))

    def outputs(self, result: Any) -> Outputs:
        """Each tensor that the call returned or wrote."""
        found = dict(_named("result", result))
        for name in self.written:
            for key, tensor in _named(name, self.arguments[name]):
                if not any(tensor is other for other in found.values()):
                    found[key] = tensor
        return found


def _named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _named(f"{name}[{index}]", item)


def tensors_in(value: Any) -> list[Any]:
    return [tensor for _, tensor in _named("", value)]


def resolve(name: str) -> Any:
    home, _, path = name.partition(".")
    return operator.attrgetter(path)(torch.ops.aten if home == "aten" else torch)


def family_of(name: str) -> str:
    """What an operator shares with its overloads, its in-place form and the function of the same name."""
    word = name.split(".")[1 if name.startswith("aten.") else -1]
    return word.strip("_") if word.endswith("__") else word.rstrip("_")


@functools.lru_cache(maxsize=None)
def _parameters(name: str) -> list[Any]:
    if name.startswith("aten."):
        return list(resolve(name)._schema.arguments)
    if family_of(name) in ("batch_norm", "group_norm", "embedding", "instance_norm") and ".functional." in name:
        return []  # these functions order their arguments unlike their operators
    packet = getattr(torch.ops.aten, family_of(name), None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    schemas = [op._schema for op in overloads if not op._schema.is_mutable and "Tensor" in str(op._schema)]
    schemas = [schema for schema in schemas if "Dimname" not in str(schema) and "str " not in str(schema)] or schemas
    return list(max(schemas, key=lambda schema: len(schema.arguments)).arguments) if schemas else []


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Our own arithmetic, hidden from autograd, autocast and every mode."""
    guards = [torch._C._DisableTorchDispatch(), getattr(torch._C, "_DisableAutocast", object)()]
    try:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            yield
    finally:
        while guards:  # older releases have no __exit__ on these, and undo them when they are freed
            guards.pop()
