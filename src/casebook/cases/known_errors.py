"""The error index: the shared entries, and those that the cases add."""

import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path

from casebook.cases.facts import Case
from casebook.cases.pasted_text import Text


@dataclass
class Entry:
    id: str
    strings: list[str]
    meaning: str
    fix: str
    source: str
    also: list[str] = field(default_factory=list)
    harmless: bool = False
    topic: str = "Faults with a chapter"
    more: list[str] = field(default_factory=list)  # further sources
    explained_by: list[str] = field(default_factory=list)
    cases: list[str] = field(default_factory=list)
    refines: list[str] = field(default_factory=list)  # for a case's own message, the shared entries of that case


def entries(cases: list[Case]) -> list[Entry]:
    """Most basic first, and harmless noise last."""
    shared = tomllib.loads(Path(__file__).with_name("errors.toml").read_text(encoding="utf-8"))["messages"]
    by_id = {facts["id"]: Entry(**facts) for facts in shared}
    for case in cases:
        for message in case.messages:
            entry = by_id.setdefault(message.id, Entry(**message.model_dump(), refines=case.message_ids))
            entry.strings += [string for string in message.strings if string not in entry.strings]
    for entry in by_id.values():
        entry.cases = [case.name for case in cases if entry.id in [*case.message_ids, *(m.id for m in case.messages)]]
        if entry.harmless:
            entry.topic = "Harmless noise"
    return sorted(by_id.values(), key=lambda entry: entry.harmless)


def messages_in(text: Text, index: list[Entry]) -> list[tuple[Entry, str]]:
    """The entries that match, each with the string that was found."""
    found: dict[str, tuple[Entry, str]] = {}
    for entry in index:
        if (string := next(filter(text.says, entry.strings), None)) and all(map(text.says, entry.also)):
            # One fault is one problem: a case's own message sharpens the general one that it came with.
            general = None if entry.harmless else next(filter(found.__contains__, entry.refines), None)
            found[general or entry.id] = (replace(entry, id=general or entry.id), string)
    return [(entry, string) for entry, string in found.values() if found.keys().isdisjoint(entry.explained_by)]
