"""Finds the error index's entries in a text, and fits advice to it. book/_static/diagnose.js does the same."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from casebook.cases.error_index import IndexEntry, cases_of
from casebook.doctor.circumstances import Circumstances
from casebook.doctor.error_lines import failing_line, line_with_a_sign
from casebook.doctor.pasted_text import Paste, line_at, words_of

TARGET_UNKNOWN = "GFX stands for your GPU's target, such as gfx1100."
# What someone types from memory is one short line. It must be long enough, and rare enough, to mean something.
PHRASE_LENGTHS, MOST_FOR_A_PHRASE = (4, 80), 4


@dataclass(frozen=True)
class Advice:
    """A step for some programs, cards or systems. advice.toml explains the fields."""

    errors: list[str]
    when: list[str] = field(default_factory=list)
    text: str = ""
    instead: bool = False
    later: bool = False
    source: str | None = None
    case: str | None = None


@dataclass(frozen=True)
class Match:
    entry: IndexEntry  # with its fix fitted to the text
    message: str  # the entry's string that was found, or else the line
    line: str


UNKNOWN = IndexEntry(
    id="unknown-error",
    strings=["unknown-error"],
    meaning="The error index does not know this error.",
    fix="Keep the whole log, and run `casebook doctor` with no file in the same environment. If ROCm seems at fault, "
    "search for the line in AMD's tracker, and ask there with all of that.",
    source="https://github.com/ROCm/TheRock/issues",
)


@cache
def all_advice() -> list[Advice]:
    table = tomllib.loads(Path(__file__).with_name("advice.toml").read_text(encoding="utf-8"))
    return [Advice(**fields) for fields in table["advice"]]


def fitted(entry: IndexEntry, shown: Circumstances) -> IndexEntry:
    """The entry with the advice that suits these circumstances in its fix, a step to a line."""
    advice = [step for step in all_advice() if entry.id in step.errors and shown.hold(step.when)]
    own = "" if any(step.instead for step in advice) else entry.fix
    steps = [*(step.text for step in advice if not step.later), own, *(step.text for step in advice if step.later)]
    fix = "\n".join(filter(None, steps))
    if re.search(r"\bGFX\b", fix):
        fix = re.sub(r"\bGFX\b", shown.target, fix) if shown.target else f"{fix}\n{TARGET_UNKNOWN}"
    more = [step.source for step in advice if step.source and step.source != entry.source]
    cases = [*entry.cases, *(step.case for step in advice if step.case)]
    return entry.model_copy(update={"fix": fix, "more": list(dict.fromkeys(more)), "cases": cases})


def messages_in(text: Paste, index: list[IndexEntry]) -> list[tuple[IndexEntry, str]]:
    """The entries that match, each with the string that was found."""
    return [(match.entry, match.message) for match in _matches(text, index, Circumstances(text))]


def explain(text: Paste, index: list[IndexEntry], shown: Circumstances) -> list[Match]:
    """What stopped the program, most basic first; then what it survived; then harmless noise."""
    matches = _matches(text, index, shown) or _typed(text, index, shown)
    if not any(_stops(match.entry) for match in matches):
        # Whatever did match is no reason to stop, so its own lines are not the failure.
        known = messages_behind(matches, index)
        accept_echo = all(match.entry.harmless for match in matches)

        def is_excused(line: str) -> bool:
            return Circumstances(Paste(line)).hold(["routine-line"]) or belongs_to(line, known)

        line = failing_line(text, is_excused, accept_echo)
        if line := line or (line_with_a_sign(text, is_excused) if accept_echo else None):
            matches.append(Match(fitted(UNKNOWN, shown), line, line))
    return sorted(matches, key=lambda match: (match.entry.harmless, match.entry.survived))


def messages_behind(matches: list[Match], index: list[IndexEntry]) -> list[str]:
    """The messages of the entries that matched, and of the entries that those explain."""
    ids = {match.entry.id for match in matches}
    return [string for entry in index if ids & {entry.id, *entry.explained_by} for string in entry.strings]


def belongs_to(line: str, messages: list[str]) -> bool:
    """Whether a line holds one of the messages, or is a piece of one that a terminal wrapped."""
    return any(Paste(line).says(message) or words_of(line) in words_of(message) for message in messages)


def _stops(entry: IndexEntry) -> bool:
    return not entry.harmless and not entry.survived


def _matches(text: Paste, index: list[IndexEntry], shown: Circumstances) -> list[Match]:
    found: dict[str, Match] = {}
    for entry in index:
        if (sighting := _sighting(text, entry, shown)) and not any(shown.hold([name]) for name in entry.unless):
            # One fault is one problem: a case's own message sharpens the general one that it came with.
            general = None if entry.harmless else next(filter(found.__contains__, entry.refines), None)
            entry = fitted(entry, shown)
            own = {"id": general or entry.id, "cases": cases_of(entry, index)}
            found[general or entry.id] = Match(entry.model_copy(update=own), *sighting)
    causes = [match for match in found.values() if found.keys().isdisjoint(match.entry.explained_by)]
    explained = any(_stops(match.entry) and not match.entry.last_resort for match in causes)
    return [match for match in causes if not (explained and match.entry.last_resort)]


def _sighting(text: Paste, entry: IndexEntry, shown: Circumstances) -> tuple[str, str] | None:
    """The message and its line."""
    if (string := next(filter(text.says, entry.strings), None)) and all(map(text.says, entry.also)):
        return string, text.line_with(string)
    for names in entry.shown_by:
        if shown.hold(names) and (seen := shown.sighting(names[0])):
            line = line_at(text.plain, seen.end() - 1)
            return line, line
    return None


def _typed(text: Paste, index: list[IndexEntry], shown: Circumstances) -> list[Match]:
    """The entries with a message that holds the whole text, word for word but for a library's version."""
    phrase = text.plain.strip()
    if "\n" in phrase or not PHRASE_LENGTHS[0] <= len(phrase) <= PHRASE_LENGTHS[1]:
        return []
    words = words_of(re.sub(r"(?<=\.so)[.\d]+", "", phrase))
    holders = [[string for string in entry.strings if words in words_of(string)] for entry in index]
    found = [(entry, min(strings, key=len)) for entry, strings in zip(index, holders, strict=True) if strings]
    if len(found) > MOST_FOR_A_PHRASE:
        return []
    found = [(entry, string) for entry, string in found if not entry.harmless and not entry.last_resort] or found
    return [Match(fitted(entry, shown), string, string) for entry, string in sorted(found, key=lambda it: len(it[1]))]
