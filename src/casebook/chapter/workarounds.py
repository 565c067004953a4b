"""Lets a workaround be a function of the notebook, so that the code on the page is the code that is tested."""

import inspect
from collections.abc import Mapping
from functools import partial
from types import FunctionType
from typing import Any

from casebook.stack import Outcome, Probe, Stack
from casebook.worker.link.bootstrap import run_source


def try_one(probe: Probe, on: Stack, changes: Mapping[str, Any]) -> Outcome:
    """Each change is an argument of the probe, or a function to take the place of the notebook's own of that name."""
    functions = {name: partial(value) for name, value in changes.items() if isinstance(value, FunctionType | partial)}
    arguments = {name: value for name, value in changes.items() if name not in functions}
    return on.probe(_with_functions(probe, functions) if functions else probe, **arguments)


def _with_functions(probe: Probe, functions: Mapping[str, partial[Any]]) -> Probe:
    """Only source and plain data cross to a stack, so this writes a new probe. Its globals last for one call."""
    lines = ["def _with_workaround(device, **arguments):"]
    for name, function in functions.items():
        own_name = function.func.__name__
        if own_name == "<lambda>" or function.args:
            raise ValueError("A workaround must be a named function, or a partial of one with keywords only.")
        if name == "before":
            lines += [f"if reason := {own_name}(device, **{function.keywords!r}):", "    return {'skip': reason}"]
        elif isinstance(probe.__globals__.get(name), FunctionType):
            lines += [f"global {name}", f"{name} = lambda *a, **k: {own_name}(*a, **k, **{function.keywords!r})"]
        else:
            raise ValueError(f'The notebook has no function "{name}" for {own_name} to replace.')
    device = "device=device, " if "device" in inspect.signature(probe).parameters else ""
    source = "\n    ".join([*lines, f"return {probe.__name__}({device}**arguments)\n"])
    scope: dict[str, Any] = {it.func.__name__: it.func for it in functions.values()}
    scope |= {"__name__": probe.__module__, probe.__name__: probe}
    run_source(source, f"<workaround {hash(source)}>", scope)
    return scope["_with_workaround"]
