"""A stack as a command line or a stacks file names it."""

import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from casebook.problems import CasebookError
from casebook.project import NAME_PATTERN


class NamedStack(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str | None = Field(pattern=NAME_PATTERN)  # None for the stack of a plain `casebook run`
    python: str | None = None
    device: str = "auto"
    emulate: str | None = None  # a target
    rocm: str | None = None  # what the emulator runs: a release or a path
    cases: list[str] = []  # empty: all that were asked for
    slurm: dict[str, str | int | bool] = {}

    def checked(self, flag: str = "--") -> Self:
        """This stack with its target spelled out. Raises CasebookError if its keys contradict each other."""
        where, flag = (f"Stack {self.name}: ", "") if self.name else ("", flag)
        if self.emulate is None:
            if self.rocm is not None:
                raise CasebookError(f"{where}{flag}rocm picks what the emulator runs, so it needs {flag}emulate GFX.")
        elif self.device == "cpu":
            raise CasebookError(f"{where}{flag}emulate runs AMD's kernels, and {flag}device cpu a control. Give one.")
        if self.emulate is None:
            return self
        from casebook.emulator.cards import find_card

        return self.model_copy(update={"emulate": find_card(self.emulate).target})  # it may be a card's name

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
        from casebook.emulator.launcher import python_command
        from casebook.stack.activated import activated_python
        from casebook.stack.link import split_command

        python = self.python
        if python is None and not importlib.util.find_spec("torch") and not (python := activated_python()):
            raise CasebookError("The book's own Python has no torch to emulate. Name one that has, with --python CMD.")
        return python_command(self.emulate, self.rocm, split_command(python) if python else (), sorted(set(libraries)))
