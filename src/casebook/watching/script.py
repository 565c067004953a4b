"""A user's script as files to send, for a stack that does not share this machine's file system."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from casebook.problems import CasebookError
from casebook.worker.text import decode_python, decode_text

_LEADS_TO = {"miopen": r"[Cc]onv\w*[123]d|LSTM|GRU|RNN", "rocsolver": r"linalg\.|cholesky|inverse"}


def read_script(script: Path) -> bytes:
    if not script.is_file():
        problem = "is a folder" if script.is_dir() else "does not exist"
        raise CasebookError(f"{script} {problem}. Name the Python script that misbehaves.")
    if script.suffix == ".ipynb":
        raise CasebookError(f"{script} is a notebook. Make a script of it: jupytext --to py {script}")
    return script.read_bytes()


def files_to_send(script: Path) -> dict[str, bytes]:
    """The script first, then each module in its folder that it imports, directly or not."""
    files: dict[str, bytes] = {}
    waiting = [script]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(script.parent).as_posix()
        if name not in files:
            files[name] = path.read_bytes()
            for module in _imported(files[name]):
                package = script.parent / module
                waiting += [found for found in [script.parent / f"{module}.py"] if found.is_file()]
                waiting += sorted(package.rglob("*.py")) if package.is_dir() else []
    return files


def libraries_for(script: Path) -> list[str]:
    """What the emulator should fetch before the script's time starts. It fetches any other on first use."""
    source = "".join(decode_text(file, errors="ignore") for file in files_to_send(script).values())
    return ["hipblaslt", "rocblas", *(library for library, words in _LEADS_TO.items() if re.search(words, source))]


def _imported(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(decode_python(source))
    except (SyntaxError, ValueError):
        return  # running it will say so
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.split(".")[0]
