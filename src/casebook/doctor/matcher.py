"""Finds the error index's entries in a text, and which of them is the cause. book/_static/diagnose.js does the same."""

import re
from dataclasses import dataclass, replace

from casebook.cases.error_index import BY_KIND, IndexEntry, cases_of
from casebook.doctor.advice import fitted
from casebook.doctor.circumstances import Circumstances, definitions
from casebook.doctor.error_lines import failing_line, line_of_trouble, line_with_a_sign
from casebook.doctor.pasted_text import LONGEST_QUOTE, Paste, line_at, words_of

# What someone types from memory is one short line. It must be long enough, and rare enough, to mean something.
PHRASE_LENGTHS, MOST_FOR_A_PHRASE = (4, 80), 4
# A lone word is the name of a package or the like, and no message, unless it names an error.
LONE_NAME = r"^(?!.*(?:error|status))[a-z]+$"
# A program may fail to load an optional part for one of these reasons, and start all the same.
OPTIONAL_TOPICS = ("Package managers", "Installation", "Libraries")


@dataclass(frozen=True)
class Match:
    entry: IndexEntry
    message: str  # the entry's string that was found, or else the line
    line: str
    place: int = 0  # in the text
    symptoms: tuple["Match", ...] = ()


UNKNOWN = IndexEntry(
    id="unknown-error",
    strings=["unknown-error"],
    meaning="The error index does not know this error.",
    fix="Keep the whole log, and run `casebook doctor` with no file in the same environment. If ROCm seems at fault, "
    "search for the line in AMD's tracker, and ask there with all of that.",
    source="https://github.com/ROCm/TheRock/issues",
)


def messages_in(text: Paste, index: list[IndexEntry], shown: Circumstances) -> list[tuple[IndexEntry, str]]:
    """The causes that the text shows, each with the string that was found."""
    return [(fitted(match.entry, shown), match.message) for match in _causes(_sightings(text, index, shown))]


def explain(text: Paste, index: list[IndexEntry], shown: Circumstances) -> list[Match]:
    """What stopped the program, with its symptoms; then what it survived; then harmless noise."""
    found, rest = _past_start_up(_sightings(text, index, shown), text, shown)
    matches = _causes(found) or _typed(text, index)
    if not any(_stops(match.entry) for match in matches):
        # Whatever did match is no reason to stop, so its own lines are not the failure.
        known = messages_behind(matches, index)
        accept_echo = all(match.entry.harmless for match in matches)

        def is_excused(line: str) -> bool:
            shows = Circumstances(Paste(line)).hold
            hides_a_crash = accept_echo and shows(["process-crashed"])  # where a form has joined the lines
            return shows(["routine-line"]) or (belongs_to(line, known) and not hides_a_crash)

        line = failing_line(rest, is_excused, accept_echo)
        signs = definitions()["failure-sign"].patterns if accept_echo else []
        line = line or line_with_a_sign(rest, signs, is_excused)
        if not line and not matches and shown.hold(["unfinished-work"]):
            line = line_of_trouble(rest, definitions()["trouble-word"].patterns, is_excused)
        if line:
            of_line = Circumstances(Paste(line))
            families = (entry for entry in index if entry.line_shows and of_line.hold([entry.line_shows]))
            matches.append(Match(next((it for it in families if not _is_silenced(it, shown)), UNKNOWN), line, line))
        elif not matches and len(text.plain) <= LONGEST_QUOTE and shown.hold(["worked-before"]):
            line = " ".join(text.plain.split())
            matches += [Match(entry, line, line) for entry in index if entry.id == "worked-before"]
    matches.sort(key=lambda match: (match.entry.harmless, match.entry.survived))
    return [_as_shown(match, shown) if match.entry.survived else match for match in matches]


def _as_shown(match: Match, shown: Circumstances) -> Match:
    """A program can go on after this error. That it did takes a later line of readiness or of finished work."""
    went_on = any(seen and seen.start() > match.place for seen in map(shown.sighting, ("started", "work-finished")))
    return replace(match, entry=match.entry.model_copy(update={"survived": went_on}))


def messages_behind(matches: list[Match], index: list[IndexEntry]) -> list[str]:
    """The messages of the entries that matched, and of the entries that those explain."""
    ids = {match.entry.id for match in matches}
    return [string for entry in index if ids & {entry.id, *entry.explained_by} for string in entry.strings]


def belongs_to(line: str, messages: list[str]) -> bool:
    """Whether a line holds one of the messages, or is a piece of one that a terminal wrapped."""
    return any(Paste(line).says(message) or words_of(line) in words_of(message) for message in messages)


def _stops(entry: IndexEntry) -> bool:
    return not entry.harmless and not entry.survived


def _is_silenced(entry: IndexEntry, shown: Circumstances) -> bool:
    return any(shown.hold([name]) for name in entry.unless)


def _sightings(text: Paste, index: list[IndexEntry], shown: Circumstances) -> list[Match]:
    found: dict[str, Match] = {}
    for entry in index:
        if (match := _sighting(text, entry, shown)) and not _is_silenced(entry, shown):
            # One fault is one problem: a case's own message sharpens the general one that it came with.
            general = None if entry.harmless else next(filter(found.__contains__, entry.refines), None)
            own = {"id": general or entry.id, "cases": cases_of(entry, index), "sharpened_by": general and entry.id}
            found[general or entry.id] = replace(match, entry=entry.model_copy(update=own))
    return list(found.values())


def _sighting(text: Paste, entry: IndexEntry, shown: Circumstances) -> Match | None:
    if entry.line_shows:
        return None
    if (string := next(filter(text.says, entry.strings), None)) and all(map(text.says, entry.also)):
        place = text.start_of(string)
        return Match(entry, string, line_at(text.plain, place), place)
    for names in entry.shown_by:
        if shown.hold(names) and (seen := shown.sighting(names[0])):
            line = line_at(text.plain, seen.end() - 1)
            return Match(entry, line, line, seen.start())
    return None


def _past_start_up(found: list[Match], text: Paste, shown: Circumstances) -> tuple[list[Match], Paste]:
    """Marks the errors that a program printed only before it was ready, and gives the text after them."""
    ready = shown.sighting("started")
    early = [it for it in found if ready and it.place < ready.start() and it.entry.topic in OPTIONAL_TOPICS]
    if not ready or not early:
        return found, text
    rest = Paste(text.plain[ready.start() :])
    passed = [it for it in early if not it.entry.lasting and not rest.says(it.message)]
    survived = {"survived": True}
    return [replace(it, entry=it.entry.model_copy(update=survived)) if it in passed else it for it in found], rest


def _causes(found: list[Match]) -> list[Match]:
    """The matches that nothing else explains, each with those that it does. The first cause leads."""
    by_id = {match.entry.id: match for match in found}
    causes = {name: next(filter(by_id.__contains__, it.entry.explained_by), None) for name, it in by_id.items()}
    # An entry that names a root cause comes before one that may follow from anything. Of those, the earliest leads.
    stopping = sorted(
        (match for match in found if _stops(match.entry) and not causes[match.entry.id]),
        key=lambda it: (it.entry.last_resort, it.entry.follows, it.place if it.entry.follows else 0),
    )
    for match in stopping[1:]:
        entry, first = match.entry, stopping[0].entry
        if entry.follows or entry.last_resort or entry.topic == first.topic and not entry.cases:
            causes[entry.id] = first.id

    def root(name: str) -> str:
        for _ in found:  # not until there is none, as a case's own entries may explain each other
            name = causes[name] or name
        return name

    effects = [match for match in found if causes[match.entry.id] and not match.entry.harmless]
    return [
        replace(match, symptoms=tuple(it for it in effects if root(it.entry.id) == match.entry.id))
        for match in [*stopping, *(it for it in found if it not in stopping)]
        if not causes[match.entry.id]
    ]


def _typed(text: Paste, index: list[IndexEntry]) -> list[Match]:
    """The entries with a message that holds the whole text, word for word but for a library's version."""
    phrase = text.plain.strip()
    if (
        "\n" in phrase
        or not PHRASE_LENGTHS[0] <= len(phrase) <= PHRASE_LENGTHS[1]
        or re.match(LONE_NAME, phrase.lower())
    ):
        return []
    words = words_of(re.sub(r"(?<=\.so)[.\d]+", "", phrase))
    index = [entry for entry in index if entry.topic != BY_KIND]
    holders = [[string for string in entry.strings if words in words_of(string)] for entry in index]
    found = [(entry, min(strings, key=len)) for entry, strings in zip(index, holders, strict=True) if strings]
    if len(found) > MOST_FOR_A_PHRASE:
        return []
    found = [(entry, string) for entry, string in found if not entry.harmless and not entry.last_resort] or found
    return [Match(entry, string, string) for entry, string in sorted(found, key=lambda it: len(it[1]))]
