"""What a log shows beside its error, or its owner says: the program, the system and the card.

book/_static/diagnose.js does the same.
"""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from casebook.doctor.error_lines import scene_of
from casebook.doctor.pasted_text import LARGE, Paste
from casebook.products import product_table
from casebook.worker.machine import INTEGRATED

# Only a target that stands alone is captured. One in a list or in a file's name belongs to a build, not to the machine.
LONE_TARGET = (
    r"""gfx(?:(?:[0-9a-f]{3,4}[a-z:+-]{0,20}['"]?[,; ]{1,3}['"]?gfx)+"""
    r"|(?<![\w/-]gfx)([1-9]\d{1,2}[0-9a-f])(?![0-9a-z]))"
)
# A product's series and number. A CPU's name may end in "w/ Radeon 780M Graphics", which shows no GPU.
MODEL = r"\b(rx|mi|pro|(?<!w/ )radeon)(?:\(tm\))? ?([rwv]?\d{2,4}[sm]?|vii)(?![\d.])"
# The ways in which programs say that a call of HIP failed. The first is llama.cpp's.
_FAILED_CALL = [
    r"in function [^\n]{0,300}\n?[^\n]{0,100}?CALL",
    r"""CALL\w{0,24}(?:\([^\n]{0,160}\))?['":, ]{0,4}(?:fail|error|returned (?:hip)?error)""",
    r"error[^\n]{0,100}?(?:calling|in|at|from)[: '\"]{1,3}(?:hip|cuda)CALL",
]


@dataclass(frozen=True)
class Circumstance:
    """circumstances.toml explains the fields."""

    patterns: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    when: list[str] = field(default_factory=list)
    kind: str = ""
    label: str = ""
    near: bool = False

    def patterns_with(self, calls: Iterable[str]) -> list[str]:
        return [*self.patterns, *(form.replace("CALL", call) for call in calls for form in _FAILED_CALL)]


@dataclass(frozen=True)
class Context:
    """What the log's owner says. It overrules what the log seems to show."""

    names: tuple[str, ...] = ()  # of circumstances
    target: str | None = None
    program: str = ""  # the owner's word for the first of the names, where that is not its label


@cache
def definitions() -> dict[str, Circumstance]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: Circumstance(**fields) for name, fields in table.items()}


def names_of(*kinds: str) -> list[str]:
    return [name for name, found in definitions().items() if found.kind in kinds]


@cache
def model_targets() -> dict[str, str]:
    """The target of each model, such as "rx7900". One that is sold with two targets is left out."""
    found: dict[str, set[str]] = {}
    for arch, target in product_table().targets.items():
        for model in re.findall(MODEL, " ".join(target.supported + target.others).lower()):
            found.setdefault("".join(model), set()).add(arch)
    return {model: archs.pop() for model, archs in found.items() if len(archs) == 1}


class Circumstances:
    """What holds for one paste. Each circumstance is looked for when it is first asked about."""

    def __init__(self, text: Paste, context: Context | None = None) -> None:
        self._text, self.context = text, context or Context()
        self._sightings: dict[str, re.Match[str] | None] = {}
        self._answers: dict[str, bool] = {}
        self._scene = cache(lambda: Paste(scene_of(text)))

    def supposing(self, answer: str) -> "Circumstances":
        """The same, if the owner also named this circumstance or target."""
        names, target = self.context.names, self.context.target
        other = Circumstances(
            self._text, Context((*names, answer), target) if answer in definitions() else Context(names, answer)
        )
        other._sightings, other._printed_targets, other._scene = self._sightings, self._printed_targets, self._scene
        return other

    def hold(self, conditions: Iterable[str]) -> bool:
        """Whether all the conditions hold, where `a|b` is either and `!a` is the absence of `a`."""
        return all(
            any(self._holds(name.lstrip("!")) != name.startswith("!") for name in condition.split("|"))
            for condition in conditions
        )

    def sighting(self, name: str) -> re.Match[str] | None:
        if name not in self._sightings:
            wanted = definitions()[name]
            patterns = wanted.patterns_with(call for call in wanted.calls if self._text.place_of(call) >= 0)
            within = self._scene() if wanted.near else self._text
            self._sightings[name] = next(filter(None, map(within.first, patterns)), None)
        return self._sightings[name]

    def word(self, slot: str) -> str:
        """What the log calls something, or nothing: the part that failed, or what a circumstance's pattern captures."""
        if slot == "part":
            return definitions()[self._part].label if self._part else ""
        seen = self.sighting(slot)
        return (self._scene() if definitions()[slot].near else self._text).as_written(seen) if seen else ""

    def knows(self, kind: str) -> bool:
        """Whether the owner or the log has said which program, or which system, this is."""
        is_told = kind == "program" and any(definitions()[name].kind == "layer" for name in self.context.names)
        return is_told or self.hold(["|".join([*names_of(kind), f"{kind}-implied"])])

    @property
    def programs(self) -> list[str]:
        labels = {name: definitions()[name].label for name in names_of("program", "layer") if self._holds(name)}
        given = {self.context.names[0]: self.context.program} if self.context.program else {}
        return list((given | labels | given).values())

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
    def _part(self) -> str | None:
        """The part that the scene names on its earliest line."""
        seen = {name: found for name in names_of("part") if (found := self.sighting(name))}
        return min(seen, key=lambda name: self._scene().lower.count("\n", 0, seen[name].start()), default=None)

    @cached_property
    def _printed_targets(self) -> set[str]:
        targets = {f"gfx{match[1]}" for match in self._text.find(LONE_TARGET) if match[1]}
        models = [] if targets else map("".join, re.findall(MODEL, self._text.lower[:LARGE]))
        return targets | {model_targets()[model] for model in models if model in model_targets()}

    @cached_property
    def _targets(self) -> set[str]:
        if not (given := self.context.target):
            return self._printed_targets
        return {given} if given in INTEGRATED else {given} | self._printed_targets & INTEGRATED

    def _holds(self, name: str) -> bool:
        if name not in self._answers:
            self._answers[name] = name in self.context.names or self._is_shown(name)
        return self._answers[name]

    def _is_shown(self, name: str) -> bool:
        wanted = definitions()[name]
        if wanted.kind == "part":
            return name == self._part
        # A program with no steps of its own often wraps one that has some, so it overrules nothing.
        if wanted.kind and any(definitions()[it].kind == wanted.kind for it in self.context.names if it != "other"):
            return False
        seen = not (wanted.patterns or wanted.targets or wanted.calls or wanted.kind)
        seen = seen or not self._targets.isdisjoint(wanted.targets)
        seen = seen or not (wanted.targets and self.context.target) and self.sighting(name) is not None
        return seen and self.hold(wanted.when)
