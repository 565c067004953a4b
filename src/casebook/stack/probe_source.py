"""Turns a probe into source that stands alone: the function, and whatever it names in its notebook and its helpers."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from casebook.problems import CasebookError
from casebook.stack.helper_modules import (
    Statement,
    helper_statements,
    helper_with,
    in_import_order,
    instructions_in,
    source_in,
)


def source_of(probe: Callable[..., Any], inline_library: bool = False) -> str:
    """A probe's source. With `inline_library`, functions of `casebook.worker` are copied in too."""
    if probe.__module__.startswith("casebook.worker") and not inline_library:
        return f"from {probe.__module__} import {probe.__name__}\n"
    source = _Source(probe, inline_library)
    if helper_statements(probe.__module__) and probe.__qualname__.isidentifier():
        source.add_from_helper(probe.__module__, probe.__name__)
    else:
        source.add_function(probe)
    return source.text()


def is_from_helper(statement: ast.stmt, helpers: list[Path]) -> bool:
    """Whether `source_of` could have written this statement for one of these helpers."""
    text = ast.unparse(statement)
    for path in helpers:
        module = re.escape(f"sys.modules[{path.stem!r}]")
        stands_for_it = rf"import sys|import types|\w+ = {module}|{module} = types\.SimpleNamespace\([\w=, ]*\)"
        if re.fullmatch(stands_for_it, text) or text in map(ast.unparse, ast.parse(source_in(path)).body):
            return True
    return False


class _Source:
    """The pieces gathered so far."""

    def __init__(self, probe: Callable[..., Any], inline_library: bool) -> None:
        self._probe, self._inline_library = probe, inline_library
        self._imports: dict[str, str] = {}  # by statement: the name that it binds
        self._constants: dict[str, str] = {}
        self._functions: dict[str, str] = {}
        self._from_library: set[str] = set()
        self._helpers: dict[str, set[Statement]] = {}
        self._whole: dict[str, set[str]] = {}  # for a helper that is used as a module: its attributes
        self._aliases: dict[str, list[str]] = {}  # by helper

    def add_function(self, function: Any) -> None:
        name = function.__name__
        if name in self._functions:
            return
        if function.__closure__ or name == "<lambda>":
            raise CasebookError(f"The probe {name} must be a named function that stands on its own.")
        source = self._functions[name] = textwrap.dedent(inspect.getsource(function)).rstrip()
        if function.__module__ != self._probe.__module__:
            self._from_library.add(name)
        self._add_helpers_imported_in(function.__code__)
        for used in dict.fromkeys([*_global_names(function.__code__), *_names_in_defaults(source)]):
            if used in function.__globals__ and used != "open":  # IPython has its own
                self._add_value(used, function.__globals__[used], function.__code__)

    def add_from_helper(self, helper: str, name: str, alias: str | None = None) -> None:
        """Copy the statements that define this name, those that they need, and those that do more than define."""
        chosen = self._helpers.setdefault(helper, set())
        if alias and alias != name:
            self._aliases.setdefault(helper, []).append(f"{alias} = {name}")
        for statement in helper_statements(helper):
            if statement not in chosen and (name in statement.defines or not statement.only_defines):
                chosen.add(statement)
                self._add_needs_of(statement, helper)

    def text(self) -> str:
        copied = [text for helper in in_import_order(self._helpers) for text in self._texts_of(helper)]
        self._check_names()
        # A helper may call the library as it loads, and a notebook's function may have a helper's as a default.
        first = [text for name, text in self._functions.items() if copied and name in self._from_library]
        blocks = [*first, *copied, *(text for text in self._functions.values() if text not in first)]
        imports = {*self._imports, *(["import sys", "import types"] if self._whole else [])}
        head = ["from __future__ import annotations", "\n".join(sorted(imports)), "\n".join(self._constants.values())]
        return "\n\n".join(filter(None, head)) + "\n\n\n" + "\n\n\n".join(blocks) + "\n"

    def _add_value(self, name: str, value: Any, user: CodeType) -> None:
        home = getattr(value, "__module__", None) or ""
        copied = home == self._probe.__module__ or (self._inline_library and home.startswith("casebook.worker"))
        if isinstance(value, ModuleType) and helper_statements(value.__name__):
            self._add_as_module(value.__name__, name, user)
        elif isinstance(value, ModuleType):
            self._check_reach(value.__name__, name)
            self._imports[f"import {value.__name__}" + f" as {name}" * (value.__name__ != name)] = name
        elif helper_statements(home) and getattr(value, "__qualname__", "").isidentifier():
            self.add_from_helper(home, value.__name__, name)
        elif isinstance(value, FunctionType) and copied:
            self.add_function(value)
            if name != value.__name__:
                self._functions[name] = f"{name} = {value.__name__}"
        elif helper := None if inspect.isroutine(value) or inspect.isclass(value) else helper_with(name, value):
            self.add_from_helper(helper, name)
        elif callable(value) and home and home != self._probe.__module__:
            self._check_reach(home, name)
            self._imports[f"from {home} import {value.__name__}" + f" as {name}" * (value.__name__ != name)] = name
        elif _is_literal(value):
            self._constants[name] = f"{name} = {value!r}"
        else:
            raise CasebookError(
                f'The probe {user.co_name} uses "{name}", which is not plain data. Pass it as an argument.'
            )

    def _add_needs_of(self, statement: Statement, helper: str) -> None:
        match statement.node:
            case ast.ImportFrom(str(module), [alias]) if helper_statements(module):
                self.add_from_helper(module, alias.name, alias.asname)
            case ast.ImportFrom(str(module), [alias]) if module.split(".")[0] == "casebook":
                self._check_reach(module, alias.name)
                scope: dict[str, Any] = {}
                exec(statement.code, scope)
                self._add_value(name := alias.asname or alias.name, scope[name], statement.code)
            case ast.Import([alias]) if helper_statements(alias.name):
                for other in helper_statements(helper):
                    if (alias.asname or alias.name) in _global_names(other.code):
                        self._add_as_module(alias.name, alias.asname or alias.name, other.code)
            case ast.Import() | ast.ImportFrom():
                self._imports[statement.text] = min(statement.defines, default="*")
            case _:
                self._add_helpers_imported_in(statement.code)
                for name in _global_names(statement.code):
                    self.add_from_helper(helper, name)

    def _add_helpers_imported_in(self, code: CodeType) -> None:
        for step in instructions_in(code):
            if step.opname == "IMPORT_NAME" and helper_statements(step.argval):
                self._add_as_module(step.argval, None, code)

    def _add_as_module(self, helper: str, alias: str | None, user: CodeType) -> None:
        """Copy each of the helper's names that this code could take from it."""
        steps = instructions_in(user)
        taken = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}
        names = taken & {name for statement in helper_statements(helper) for name in statement.defines}
        self._whole.setdefault(helper, set()).update(names)
        for name in ["", *sorted(names)]:
            self.add_from_helper(helper, name)
        if alias:
            self._aliases.setdefault(helper, []).append(f'{alias} = sys.modules["{helper}"]')

    def _copied_from(self, helper: str) -> list[Statement]:
        chosen = [statement for statement in helper_statements(helper) if statement in self._helpers[helper]]
        return [statement for statement in chosen if not statement.is_import]

    def _texts_of(self, helper: str) -> list[str]:
        texts = [statement.text for statement in self._copied_from(helper)]
        if helper in self._whole:
            members = ", ".join(f"{name}={name}" for name in sorted(self._whole[helper]))
            texts.append(f'sys.modules["{helper}"] = types.SimpleNamespace({members})')
        return [*texts, *dict.fromkeys(self._aliases.get(helper, []))]

    def _check_names(self) -> None:
        """The pieces share one namespace, where one of two things of the same name would silently win."""
        own = {*self._constants, *self._functions}
        taken, clashes = own | set(self._imports.values()), own & set(self._imports.values())
        for helper in self._helpers:
            defined = {name for statement in self._copied_from(helper) for name in statement.defines}
            if clashes := clashes | (defined & taken):
                raise CasebookError(
                    f'The probe {self._probe.__name__} needs two things named "{min(clashes)}", from its notebook '
                    f"and helpers such as {helper}.py. Rename one."
                )
            taken |= defined

    def _check_reach(self, module: str, name: str) -> None:
        if module.split(".")[0] == "casebook" and not module.startswith("casebook.worker"):
            raise CasebookError(
                f'The probe {self._probe.__name__} uses "{name}", but only casebook.worker exists in a stack.'
            )


def _global_names(code: CodeType) -> list[str]:
    return [step.argval for step in instructions_in(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]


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
