"""A case's helpers: the Python modules beside its notebook, read without being run."""

import __future__

import ast
import dis
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType

from casebook.problems import CasebookError
from casebook.project import ROOT

# A notebook's code may hold magics, which Python's own parser refuses.
_IMPORT = re.compile(r"^\s*(?:from (\w+) import|import ([\w, ]+))", re.M)
_folder = ROOT / "notebooks"


@dataclass(frozen=True)
class Statement:
    """A statement at a helper's top level. An import of several names is one for each."""

    node: ast.stmt
    text: str
    code: CodeType

    @property
    def defines(self) -> set[str]:
        return {step.argval for step in dis.get_instructions(self.code) if step.opname == "STORE_NAME"}

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def only_defines(self) -> bool:
        """Whether code that uses none of its names can do without it."""
        plain = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign
        return isinstance(self.node, plain) and bool(self.defines)


def use_helpers_in(folder: Path) -> None:
    """Let this process import the modules in a notebook's folder, and send them with its probes."""
    global _folder
    _folder = folder
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def helper_statements(module: str) -> list[Statement]:
    """A helper's top-level statements. Empty if the module is no helper."""
    if not (path := _file_in(_folder, module)):
        return []
    # A downloaded notebook may have a copy of its own beside it.
    return _statements(source_in(Path(getattr(sys.modules.get(module), "__file__", None) or path)), path.name)


def helper_with(name: str, value: object) -> str | None:
    """The helper that made this value under this name."""
    for module in sorted(sys.modules.keys() & {path.stem for path in _folder.glob("*.py")}):
        made = any(name in statement.defines and not statement.is_import for statement in helper_statements(module))
        if made and getattr(sys.modules[module], name, None) is value:
            return module
    return None


def in_import_order(helpers: Iterable[str]) -> list[str]:
    """Sort helpers so that each comes after those that it imports."""
    return sorted(helpers, key=lambda helper: len(helper_files(f"import {helper}", _folder)))


def helper_files(code: str, folder: Path) -> list[Path]:
    """The modules in `folder` that this code imports, directly or not."""
    found: set[Path] = set()
    waiting = [code]
    while waiting:
        names = re.findall(r"\w+", " ".join(map("".join, _IMPORT.findall(waiting.pop()))))
        new = {path for name in names if (path := _file_in(folder, name))} - found
        found |= new
        waiting += map(source_in, new)
    return sorted(found)


def source_in(path: Path) -> str:
    """The text of a Python file."""
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (SyntaxError, UnicodeError):
        raise CasebookError(f"Python cannot read {path} in the encoding that it has. Save it as UTF-8.") from None


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of some code, and then of the functions and classes inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_in(constant)


def _file_in(folder: Path, module: str) -> Path | None:
    path = folder / f"{module}.py"
    return path if module.isidentifier() and module not in sys.stdlib_module_names and path.is_file() else None


@cache
def _statements(source: str, filename: str) -> list[Statement]:
    lines, statements = source.split("\n"), []
    for node in ast.parse(source, filename).body:
        match node:
            case ast.Expr(ast.Constant()) | ast.ImportFrom("__future__") | ast.If(ast.Compare(ast.Name("__name__"))):
                texts = []
            case ast.Import(names):
                texts = [f"import {ast.unparse(name)}" for name in names]
            case ast.ImportFrom(module, names):
                texts = [f"from {module} import {ast.unparse(name)}" for name in names]
            case ast.FunctionDef(decorator_list=[first, *_]) | ast.ClassDef(decorator_list=[first, *_]):
                texts = ["\n".join(lines[first.lineno - 1 : node.end_lineno])]
            case _:
                texts = [ast.get_source_segment(source, node) or ""]
        for text in texts:
            code = compile(text, filename, "exec", __future__.annotations.compiler_flag)
            statements.append(Statement(ast.parse(text).body[0], text, code))
    return statements
