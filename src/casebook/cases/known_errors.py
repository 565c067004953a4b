"""The error index: the shared entries, and those that the cases add."""

import tomllib
from pathlib import Path

from casebook.cases.facts import Case, KnownError
from casebook.cases.pasted_text import Text

Entry = KnownError  # its name in release 0.1


def entries(cases: list[Case]) -> list[KnownError]:
    """By topic, most basic first, and harmless noise last."""
    shared = tomllib.loads(Path(__file__).with_name("errors.toml").read_text(encoding="utf-8"))["messages"]
    by_id = {fields["id"]: KnownError(**fields) for fields in shared}
    for case in cases:
        for own in case.messages:
            entry = by_id.get(own.id) or own.model_copy(update={"refines": case.message_ids})
            by_id[own.id] = entry.model_copy(update={"strings": list(dict.fromkeys(entry.strings + own.strings))})
    index = []
    for entry in by_id.values():
        names = [case.name for case in cases if entry.id in [*case.message_ids, *(own.id for own in case.messages)]]
        topic = "Harmless noise" if entry.harmless else entry.topic
        index.append(entry.model_copy(update={"cases": names, "topic": topic}))
    topics = [entry.topic for entry in index]
    return sorted(index, key=lambda entry: (entry.harmless, topics.index(entry.topic)))


def messages_in(text: Text, index: list[KnownError]) -> list[tuple[KnownError, str]]:
    """The entries that match, each with the string that was found."""
    found: dict[str, tuple[KnownError, str]] = {}
    for entry in index:
        if (string := next(filter(text.says, entry.strings), None)) and all(map(text.says, entry.also)):
            # One fault is one problem: a case's own message sharpens the general one that it came with.
            general = None if entry.harmless else next(filter(found.__contains__, entry.refines), None)
            found[general or entry.id] = (entry.model_copy(update={"id": general or entry.id}), string)
    return [(entry, string) for entry, string in found.values() if found.keys().isdisjoint(entry.explained_by)]
