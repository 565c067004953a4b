"""A file of named stacks, oldest release first."""

import hashlib
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from casebook.cases import NAME_PATTERN, first_complaint, read_text
from casebook.problems import CasebookError, did_you_mean
from casebook.project import ROOT


class NamedStack(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str | None = Field(pattern=NAME_PATTERN)  # None for the stack of a plain `casebook run`
    python: str | None = None
    device: str = "auto"
    emulate: str | None = None  # a target
    rocm: str | None = None  # what the emulator runs: a release or a path
    cases: list[str] = []  # empty: all that were asked for
    slurm: dict[str, str | int | bool] = {}

    def checked(self) -> Self:
        """Raises CasebookError if its keys, or the flags that they came from, contradict each other."""
        where, flag = (f"Stack {self.name}: ", "") if self.name else ("", "--")
        if self.emulate is None:
            if self.rocm is not None:
                raise CasebookError(f"{where}{flag}rocm picks what the emulator runs, so it needs {flag}emulate GFX.")
        elif self.python is not None:
            raise CasebookError(f"{where}{flag}emulate and {flag}python both name the stack. Give one of them.")
        elif self.device == "cpu":
            raise CasebookError(f"{where}{flag}emulate runs AMD's kernels, and {flag}device cpu a control. Give one.")
        return self

    @property
    def flags(self) -> list[str]:
        """How a command line names its Python."""
        given = {"--python": self.python, "--emulate": self.emulate, "--rocm": self.rocm}
        return [word for flag, value in given.items() if value for word in (flag, value)]

    @property
    def fingerprint(self) -> str:
        """A digest, since a command may name a host."""
        return hashlib.sha256(repr((self.python or sys.executable, self.emulate, self.rocm)).encode()).hexdigest()[:16]

    def prepared_python(self, libraries: Iterable[str]) -> str | None:
        """The command that starts its Python. An emulated stack first fetches these libraries."""
        if self.emulate is None:
            return self.python
        from casebook.emulator.launcher import prepare, python_command

        command = python_command(self.emulate, self.rocm)
        prepare(self.emulate, self.rocm, sorted(set(libraries)))
        return command


def read_stacks(path: Path, only: list[str] | None = None) -> list[NamedStack]:
    if path == Path("stacks.toml") and not path.exists():
        path = ROOT / path
    if not path.is_file():
        raise CasebookError(f'There is no stacks file "{path}".')
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CasebookError(f"{path} is not valid TOML: {error}") from None
    if unknown := sorted(set(document) - {"stacks", "slurm"}):
        raise CasebookError(f'{path} has an unknown table "{unknown[0]}". Write each stack as [stacks.NAME].')
    tables, shared = document.get("stacks"), document.get("slurm", {})
    if not tables or not isinstance(tables, dict) or not isinstance(shared, dict):
        raise CasebookError(f'{path} lists no stacks. Write each as [stacks.NAME], with a line python = "COMMAND".')
    stacks = []
    for name, fields in tables.items():
        try:
            stack = NamedStack.model_validate({**fields, "name": name} if isinstance(fields, dict) else fields)
        except ValidationError as error:
            hint = "A name has only a-z, 0-9 and hyphens; the keys are python, device, emulate, rocm, cases and slurm."
            raise CasebookError(f"{path}, stack {name}: {first_complaint(error)}. {hint}") from None
        stacks.append(stack.model_copy(update={"slurm": shared | stack.slurm}).checked())
    for name in only or []:
        if name not in tables:
            raise CasebookError(f'{path} has no stack "{name}". {did_you_mean(name, list(tables))}')
    return [stack for stack in stacks if not only or stack.name in only]
