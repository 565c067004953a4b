"""What a log shows beside its error: the program, the system and the card. book/_static/diagnose.js does the same."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from casebook.doctor.pasted_text import Paste
from casebook.worker.machine import INTEGRATED

# Only a target that stands alone is captured. One in a list or in a file's name belongs to a build, not to the machine.
LONE_TARGET = (
    r"""gfx(?:(?:[0-9a-f]{3,4}[a-z:+-]{0,20}['"]?[,; ]{1,3}['"]?gfx)+"""
    r"|(?<![\w/-]gfx)([1-9]\d{1,2}[0-9a-f])(?![0-9a-z]))"
)


@dataclass(frozen=True)
class Circumstance:
    patterns: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    when: list[str] = field(default_factory=list)
    program: str = ""


@cache
def definitions() -> dict[str, Circumstance]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: Circumstance(**fields) for name, fields in table.items()}


class Circumstances:
    """What one paste shows. Each circumstance is looked for when it is first asked about."""

    def __init__(self, text: Paste) -> None:
        self._text = text
        self._answers: dict[str, bool] = {}

    def hold(self, conditions: Iterable[str]) -> bool:
        """Whether all the conditions hold, where `a|b` is either and `!a` is the absence of `a`."""
        return all(
            any(self._holds(name.lstrip("!")) != name.startswith("!") for name in condition.split("|"))
            for condition in conditions
        )

    def sighting(self, name: str) -> re.Match[str] | None:
        return next(filter(None, map(self._text.first, definitions()[name].patterns)), None)

    @property
    def programs(self) -> list[str]:
        return [found.program for name, found in definitions().items() if found.program and self._holds(name)]

    @property
    def system(self) -> str | None:
        """The operating system as a run's record spells it, where WSL is Linux."""
        return "Windows" if self.hold(["windows"]) else "Linux" if self.hold(["linux|wsl"]) else None

    @property
    def target(self) -> str | None:
        """The target of the GPU that the user means to work on, if there is only one candidate."""
        candidates = self._targets - INTEGRATED or self._targets
        return next(iter(candidates)) if len(candidates) == 1 else None

    @cached_property
    def _targets(self) -> set[str]:
        return {f"gfx{match[1]}" for match in self._text.find(LONE_TARGET) if match[1]}

    def _holds(self, name: str) -> bool:
        if name not in self._answers:
            wanted = definitions()[name]
            seen = any(target in self._targets for target in wanted.targets) or self.sighting(name) is not None
            self._answers[name] = (seen or not (wanted.patterns or wanted.targets)) and self.hold(wanted.when)
        return self._answers[name]
