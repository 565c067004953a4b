"""Writes a probe out as a script that needs nothing of the book, and recognises such a script again."""

import ast
import re
import sys
import textwrap
from typing import Any, NamedTuple

from casebook.runs.exhibits import Reproducer
from casebook.stack import Probe
from casebook.stack.link import worker_sources
from casebook.stack.probe_source import source_of

_PLAIN_WORD = re.compile(r"[\w.:+-]{0,60}")
_IMPORT_OR_SKIP = """\
try:
    {}
except ImportError as error:
    print("skipped:", error)
    raise SystemExit(2) from None"""
_GUARDED_IMPORT = re.compile(re.escape(_IMPORT_OR_SKIP).replace(r"\{\}", "(.*)"))
_NEED_TORCH = textwrap.indent(_IMPORT_OR_SKIP.format("import torch"), "    ") + "\n"
_LOOK_WITH_TORCH = f"{_NEED_TORCH}\n    has_gpu = torch.cuda.is_available()\n"
_LOOK_FOR_DRIVER = """\
    import os

    has_gpu = os.name == "nt" or any(map(os.path.exists, ["/dev/kfd", "/dev/dxg", "/dev/nvidiactl"]))
"""
_PICK_DEVICE = """\
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda:0" if has_gpu else "cpu"
    print("device:", device)
"""
_CALL_OR_SKIP = """try:
            {call}
        except ModuleNotFoundError as error:
            result = {{"skip": str(error)}}
        if result.get("skip"):
            print("skipped:", result["skip"])
            sys.exit(status or 2)"""
_STOP_IF_UNDECIDED = """
        if result.get("undecided"):
            print(arguments, "undecided:", result["summary"])
            sys.exit(status or 2)"""
_HEADER = """\
# A reproducer from The ROCm Casebook. Exit status: 0 right, 1 wrong, 2 a need is missing.
# Where it uses a device, an argument can name it: cpu, cuda or cuda:N.
"""


class Brief(NamedTuple):
    """Asks for a script that is short enough for a bug report: it has one device, and a probe that never skips."""

    title: str
    device: str


def write_script(functions: str, probe: str, calls: list[dict[str, Any]], brief: Brief | None = None) -> str:
    """A script that calls `probe`, one of these functions, with each set of arguments and exits with the verdict."""
    header = f"# {brief.title}. Exit status: 0 right, 1 wrong, 2 no torch.\n" if brief else _HEADER
    return header + _with_guarded_imports(functions) + _main(functions, probe, calls, brief)


def _with_guarded_imports(functions: str) -> str:
    """A package that is missing would end the script with status 1, which means a fault."""
    present = set(sys.stdlib_module_names)

    def guarded(line: re.Match[str]) -> str:
        is_first = line[1] not in present
        present.add(line[1])
        return _IMPORT_OR_SKIP.format(line[0]) if is_first else line[0]

    return re.sub(r"^(?:import|from) (\w+)[\w., ]*$", guarded, functions, flags=re.M)


def make_reproducer(filename: str, probe: Probe, calls: list[dict[str, Any]]) -> Reproducer:
    source = write_script(source_of(probe, inline_library=True), probe.__name__, calls)
    return Reproducer(filename=filename, source=source, probe=probe.__name__, calls=repr(calls))


def is_own_code(script: Reproducer, notebook_code: str) -> bool:
    """Whether a stored script is made only of the book's current code, and so is safe to offer, whoever ran it."""
    body, separator, _ = script.source.removeprefix(_HEADER).partition('\n\nif __name__ == "__main__":')
    body = _GUARDED_IMPORT.sub(r"\1", body)
    try:
        if not separator or script.source != write_script(body, script.probe, ast.literal_eval(script.calls)):
            return False
        trees = [ast.parse(code) for code in (notebook_code, *worker_sources().values())]
        functions = {ast.dump(node) for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)}
        imports = {name for tree in trees for node in ast.walk(tree) for name in _imported(node)}
        # Arguments and constants are the run's own, and a probe may hand text to CMake or a compiler.
        texts = {text for tree in trees for text in _texts(tree)}
        if not all(text in texts or _PLAIN_WORD.fullmatch(text) for text in _texts(ast.parse(body + script.calls))):
            return False
        return all(_is_own(statement, functions, imports) for statement in ast.parse(body).body)
    except (SyntaxError, ValueError, TypeError, StopIteration, RecursionError, MemoryError):
        return False


def _texts(tree: ast.AST) -> set[str]:
    constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return {str(value) for value in constants if isinstance(value, str | bytes)}


def _imported(node: ast.AST) -> set[tuple[str, str, str | None]]:
    names = node.names if isinstance(node, ast.Import | ast.ImportFrom) else []
    return {(getattr(node, "module", None) or "", name.name, name.asname) for name in names}


def _is_own(statement: ast.stmt, functions: set[str], imports: set[tuple[str, str, str | None]]) -> bool:
    match statement:
        case ast.FunctionDef():
            return ast.dump(statement) in functions
        case ast.Import() | ast.ImportFrom():
            return _imported(statement) <= imports
        case ast.Assign([ast.Name()], value):
            if isinstance(value, ast.Name):
                return any(function.startswith(f"FunctionDef(name={value.id!r}") for function in functions)
            ast.literal_eval(value)
            return True
    return False


def _imports_torch(body: str, probe: ast.FunctionDef) -> bool:
    """Whether the probe does, or any function as it starts. The oracle does so later, and only if given a tensor."""
    functions = [node for node in ast.parse(body).body if isinstance(node, ast.FunctionDef)]
    openings = [it for function in functions for it in function.body[: 1 + bool(ast.get_docstring(function))]]
    return any(
        (module or name).partition(".")[0] == "torch"
        for node in (*ast.walk(probe), *openings)
        for module, name, _ in _imported(node)
    )


def _main(body: str, probe: str, calls: list[dict[str, Any]], brief: Brief | None) -> str:
    definition = next(node for node in ast.parse(body).body if isinstance(node, ast.FunctionDef) and node.name == probe)
    takes_device = "device" in [argument.arg for argument in definition.args.args + definition.args.kwonlyargs]
    call = f"result = {probe}({'device=device, ' if takes_device else ''}**arguments)"
    if brief:
        pick_device = "" if "\nimport torch\n" in f"\n{body}" else _NEED_TORCH
        pick_device += f'    device = sys.argv[1] if len(sys.argv) > 1 else "{brief.device}"\n'
    else:
        look = _LOOK_WITH_TORCH if _imports_torch(body, definition) else _LOOK_FOR_DRIVER
        pick_device, call = look + _PICK_DEVICE, _CALL_OR_SKIP.format(call=call)
    is_timed = "def judge_rounds(" in body
    call += _STOP_IF_UNDECIDED if is_timed else ""
    good, bad = ("fine", "FAULT") if is_timed else ("right", "WRONG")
    label = "" if brief else "arguments, "
    return f"""

if __name__ == "__main__":
    import sys

{pick_device if takes_device else ""}\
    status = 0
    for arguments in {calls!r}:
        {call}
        print({label}"{good}:" if result.get("ok", True) else "{bad}:", result.get("summary", ""), flush=True)
        status = status or int(not result.get("ok", True))
    sys.exit(status)
"""
