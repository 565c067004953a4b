"""A user's script as files to send, for a stack that does not share this machine's file system."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from casebook.cases.text_files import decode
from casebook.problems import CasebookError

_LEADS_TO = {"miopen": r"[Cc]onv\w*[123]d|LSTM|GRU|RNN", "rocsolver": r"linalg\.|cholesky|inverse"}


def read_script(script: Path) -> bytes:
    if not script.is_file():
        problem = "is a folder" if script.is_dir() else "does not exist"
        raise CasebookError(f"{script} {problem}. Name the Python script that misbehaves.")
    if script.suffix == ".ipynb":
        raise CasebookError(f"{script} is a notebook. Make a script of it: jupytext --to py {script}")
    return script.read_bytes()


def files_to_send(script: Path, root: Path | None = None) -> dict[str, bytes]:
    """The script first, then each module in its folder that it imports, directly or not.

    For a module, `root` is the folder that it is found from, and its whole package goes too.
    """
    files: dict[str, bytes] = {}
    root = root or script.parent
    waiting = [*_files_of(root, script.relative_to(root).parts[0]), script]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(root).as_posix()
        if name not in files:
            files[name] = path.read_bytes()
            waiting += [found for module in _imported(files[name]) for found in _files_of(root, module)]
    return files


def _files_of(root: Path, module: str) -> list[Path]:
    alone, package = root / f"{module}.py", root / module
    return [alone] * alone.is_file() + (sorted(package.rglob("*.py")) if package.is_dir() else [])


def libraries_for(script: Path, root: Path | None = None) -> list[str]:
    """What the emulator should fetch before the script's time starts. It fetches any other on first use."""
    files = files_to_send(script, root) if script.is_file() else {}
    source = "".join(map(decode, files.values()))
    return ["hipblaslt", "rocblas", *(library for library, words in _LEADS_TO.items() if re.search(words, source))]


def _imported(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # running it will say so
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.split(".")[0]
