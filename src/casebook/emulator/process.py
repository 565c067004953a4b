"""A process of the emulated program, as the server sees it while it waits for an answer."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import psutil


class Asker:
    def __init__(self, pid: int, peek: Callable[[int, int], bytes]) -> None:
        self.pid = pid
        self.peek = peek  # its memory, by address and size

    @cached_property
    def _mapped(self) -> list[tuple[range, Path]]:
        rows = (line.split(maxsplit=5) for line in Path(f"/proc/{self.pid}/maps").read_bytes().splitlines())
        named = [(row[0].split(b"-"), row[5]) for row in rows if row[-1].startswith(b"/") and b"memfd:" not in row[5]]
        paths = {name: Path(os.fsdecode(name.removesuffix(b" (deleted)"))) for name in {name for _, name in named}}
        return [(range(int(start, 16), int(end, 16)), paths[name]) for (start, end), name in named]

    @cached_property
    def files(self) -> list[Path]:
        """The programs and libraries that it has loaded."""
        return list(dict.fromkeys(path for _, path in self._mapped))

    def file_at(self, address: int) -> Path | None:
        return next((path for addresses, path in self._mapped if address in addresses), None)

    @cached_property
    def ancestry(self) -> list[int]:
        """The process's number, and then its parents'."""
        try:
            return [self.pid, *(parent.pid for parent in psutil.Process(self.pid).parents())]
        except psutil.NoSuchProcess:
            return [self.pid]

    @cached_property
    def environment(self) -> dict[str, str]:
        """The process's environment, as it was when it started."""
        return psutil.Process(self.pid).environ()

    def is_alive(self) -> bool:
        try:
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def path(self, name: str) -> Path:
        """The file that this name means to it. The program itself has an empty name."""
        return Path(f"/proc/{self.pid}/cwd", name or f"/proc/{self.pid}/exe").resolve()
