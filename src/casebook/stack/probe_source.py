"""Turns a probe into source that stands alone: the function, and the functions, imports and constants it names."""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from casebook.problems import CasebookError


def source_of(probe: Callable[..., Any], inline_library: bool = False) -> str:
    """With `inline_library`, functions of `casebook.worker` are copied in too, for use away from the book."""
    imports: set[str] = set()
    constants: dict[str, str] = {}
    functions: dict[str, str] = {}

    def add(name: str, value: Any, user: str) -> None:
        home = getattr(value, "__module__", None) or ""
        copied = home == probe.__module__ or (inline_library and home.startswith("casebook.worker"))
        if isinstance(value, ModuleType):
            _check_reach(value.__name__, name, user)
            imports.add(f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}")
        elif isinstance(value, FunctionType) and copied:
            add_function(value)
            if name != value.__name__:
                functions[name] = f"{name} = {value.__name__}"
        elif callable(value) and home and home != probe.__module__:
            _check_reach(home, name, user)
            imports.add(f"from {home} import {value.__name__}" + (f" as {name}" if name != value.__name__ else ""))
        elif _is_literal(value):
            constants[name] = f"{name} = {value!r}"
        else:
            raise CasebookError(f'The probe {user} uses "{name}", which is not plain data. Pass it as an argument.')

    def add_function(function: Any) -> None:
        if function.__name__ in functions:
            return
        if function.__closure__ or function.__name__ == "<lambda>":
            raise CasebookError(f"The probe {function.__name__} must be a named function that stands on its own.")
        source = functions[function.__name__] = textwrap.dedent(inspect.getsource(function)).rstrip()
        for name in dict.fromkeys([*_global_names(function.__code__), *_names_in_defaults(source)]):
            if name in function.__globals__ and name != "open":  # IPython has its own
                add(name, function.__globals__[name], function.__name__)

    if probe.__module__.startswith("casebook.worker") and not inline_library:
        return f"from {probe.__module__} import {probe.__name__}\n"
    add_function(probe)
    head = ["from __future__ import annotations", "\n".join(sorted(imports)), "\n".join(constants.values())]
    return "\n\n".join(filter(None, head)) + "\n\n\n" + "\n\n\n".join(functions.values()) + "\n"


def _check_reach(module: str, name: str, user: str) -> None:
    if module.split(".")[0] == "casebook" and not module.startswith("casebook.worker"):
        raise CasebookError(f'The probe {user} uses "{name}", but only casebook.worker exists in a stack.')


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _names_in_defaults(source: str) -> list[str]:
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    defaults = [*definition.args.defaults, *filter(None, definition.args.kw_defaults)]
    return [node.id for default in defaults for node in ast.walk(default) if isinstance(node, ast.Name)]


def _is_literal(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False
