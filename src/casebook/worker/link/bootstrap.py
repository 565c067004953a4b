"""Makes `casebook.worker` importable from memory, so that nothing is installed in the stack."""

from __future__ import annotations

import importlib.machinery
import linecache
import sys
from typing import Any

# Reads one line of Python and runs it. The odd quotes make it mean the same whether or not a shell, such as
# the one that ssh starts, takes one layer of quoting off on the way.
ARGUMENTS = ["-u", "-c", "'''1'1''';exec(input())#'"]


def first_line(sources: dict[str, str], call: str) -> bytes:
    """What to send to a Python started with ARGUMENTS. `call` is a call in this room, such as `server.serve()`."""
    module = call.split(".")[0]
    return line_running(sources, f"from casebook.worker.link import {module}; {call}")


def line_running(sources: dict[str, str], statements: str) -> bytes:
    """One line of Python that makes this package importable, and then runs `statements`."""
    program = (
        f"sources = {sources!a}; scope = {{'__name__': 'bootstrap'}}; "
        f"exec(sources['casebook.worker.link.bootstrap'], scope); scope['install'](sources); {statements}\n"
    )
    return program.encode("ascii")


def run_source(source: str, name: str, scope: dict[str, Any]) -> None:
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec", dont_inherit=True), scope)


class _MemoryImporter:
    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.sources:
            return None
        is_package = any(other.startswith(name + ".") for other in self.sources)
        return importlib.machinery.ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        run_source(self.sources[module.__name__], module.__name__, module.__dict__)


def install(sources: dict[str, str]) -> None:
    sys.meta_path.insert(0, _MemoryImporter(sources))
    # `-c` puts the current folder on the path, where a stray numpy.py would shadow the stack's own.
    sys.path[:] = [entry for entry in sys.path if entry]
