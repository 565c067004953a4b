"""The error index: the shared entries of errors.toml, and those that the cases declare."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from casebook.cases.facts import Case, KnownError

BY_KIND = "Known by their kind"  # the topic whose entries have a description in place of a message


class IndexEntry(KnownError):
    """An entry with what only the shared index can say of it."""

    shown_by: list[list[str]] = []  # it also matches with no message, where all of one list's circumstances hold
    unless: list[str] = []  # circumstances that silence it
    line_shows: str = ""  # it names a failing line that no entry knows, if this circumstance holds for that line
    follows: bool = False  # it is often the effect of an earlier error, and is then listed as that one's symptom
    last_resort: bool = False  # it is the cause only when no other entry explains the failure
    survived: bool = False  # a program can go on after it; in a match, the log shows that it did
    lasting: bool = False  # it still matters if the program starts after it
    sharpened_by: str | None = None  # in a match, the case's own entry that stands in for this one


def entries(cases: list[Case]) -> list[IndexEntry]:
    """The shared entries and those of these cases: by topic, most basic first, and harmless noise last."""
    shared = _shared()
    by_id = {fields["id"]: IndexEntry(**fields) for fields in shared["messages"]}
    for case in cases:
        for own in case.messages:
            entry = by_id.get(own.id) or IndexEntry(**own.model_dump()).model_copy(update={"refines": case.message_ids})
            by_id[own.id] = entry.model_copy(update={"strings": list(dict.fromkeys(entry.strings + own.strings))})
    index = []
    for entry in by_id.values():
        names = [case.name for case in cases if entry.id in [*case.message_ids, *(own.id for own in case.messages)]]
        topic = "Harmless noise" if entry.harmless else entry.topic
        marks = {mark: entry.id in shared[mark] for mark in ("survived", "follows", "lasting")}
        index.append(entry.model_copy(update={"cases": names, "topic": topic, **marks}))
    topics = [entry.topic for entry in index]
    return sorted(index, key=lambda entry: (entry.harmless, topics.index(entry.topic)))


def cases_of(entry: IndexEntry, index: list[IndexEntry]) -> list[str]:
    """The cases that this entry alone points to, which leaves out those that have a sharper message of their own."""
    sharper = [name for other in index if entry.id in other.refines for name in other.cases]
    return [name for name in entry.cases if name not in sharper]


def case_with_message(error: str, cases: list[Case]) -> Case | None:
    """The case whose declared message is in an error's text."""
    index, text = entries(cases), _letters(error)

    def says(message: str) -> bool:
        return re.search(".{0,12}".join(map(_letters, message.split("…"))), text) is not None

    found = [entry for entry in index if any(map(says, entry.strings)) and all(map(says, entry.also))]
    causes = [entry for entry in found if not any(other.id in entry.explained_by for other in found)]
    named = {name for entry in causes for name in cases_of(entry, index)}
    return next((case for case in cases if case.name in named), None)


def _letters(text: str) -> str:
    return re.sub("[^a-z0-9]", "", text.lower())


@cache
def _shared() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("errors.toml").read_text(encoding="utf-8"))
