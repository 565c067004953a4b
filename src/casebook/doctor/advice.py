"""Fits an entry's fix to the circumstances, and asks what would change it. book/_static/diagnose.js does the same."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from casebook.cases.error_index import IndexEntry
from casebook.doctor.circumstances import Circumstances, names_of
from casebook.products import product_table

TARGET_UNKNOWN = "GFX stands for your GPU's target, such as gfx1100."
SLOT = r"\{([a-z-]+)\}"
SENTENCE_END = r"(?<=\.) "
MOST_STEPS = 5
QUESTIONS = {
    "program": "Which program printed this?",
    "gpu": "Which GPU is it?",
    "system": "Is this Linux, Windows or WSL?",
}


@dataclass(frozen=True)
class Advice:
    """A step for some programs, cards or systems. advice.toml explains the fields."""

    errors: list[str]
    when: list[str] = field(default_factory=list)
    likely: str = ""
    cause: str = ""
    text: str = ""
    instead: bool = False
    later: bool = False
    source: str | None = None
    case: str | None = None


@dataclass(frozen=True)
class Question:
    about: str  # the flag that answers it
    text: str
    choices: list[str]  # the answers that would change the fix


@cache
def all_advice() -> list[Advice]:
    table = tomllib.loads(Path(__file__).with_name("advice.toml").read_text(encoding="utf-8"))
    return [
        Advice(**fields | {"errors": [it for name in fields["errors"] for it in table["groups"].get(name, [name])]})
        for fields in table["advice"]
    ]


def fitted(entry: IndexEntry, shown: Circumstances) -> IndexEntry:
    """The entry with the advice that suits these circumstances: causes in its meaning, and steps in its fix."""

    def filled(text: str) -> str:
        return re.sub(SLOT, lambda slot: shown.word(slot[1]), text)

    advice = _advice_for(entry, shown)
    own = [] if any(step.instead for step in advice) else [entry.fix]
    first, later = ([step for step in advice if step.text and step.later == it] for it in (False, True))
    first = first[: MOST_STEPS - len(own) - bool(later)]  # the later ones hold the commonest fix
    later = later[: MOST_STEPS - len(own) - len(first)]
    fix = "\n".join([*(filled(step.text) for step in first), *own, *(filled(step.text) for step in later)])
    if re.search(r"\bGFX\b", fix):
        fix = re.sub(r"\bGFX\b", shown.target, fix) if shown.target else f"{fix}\n{TARGET_UNKNOWN}"
    more = [step.source for step in first + later if step.source and step.source != entry.source]
    cases = [*entry.cases, *(step.case for step in advice if step.case)]
    likely = next((filled(step.likely) for step in advice if step.likely), None)
    meaning = f"{re.split(SENTENCE_END, entry.meaning)[0]} {likely}" if likely else entry.meaning
    meaning = " ".join([meaning, *(filled(step.cause) for step in advice if step.cause)])
    meaning = re.sub(r"\bGFX\b", shown.target or "this GPU", meaning)
    return entry.model_copy(update={"meaning": meaning, "fix": fix, "more": list(dict.fromkeys(more)), "cases": cases})


def question_for(entry: IndexEntry, shown: Circumstances) -> Question | None:
    """Of the things that are not known, the one whose answers lead to the most fixes for this entry."""
    unknown = {kind: names_of(kind) for kind in ("program", "system") if not shown.knows(kind)}
    unknown |= {} if shown.target else {"gpu": list(product_table().targets)}
    usual, best, most = _advice_for(entry, shown), None, 0
    for about in filter(unknown.__contains__, QUESTIONS):
        advice = {answer: _advice_for(entry, shown.supposing(answer)) for answer in unknown[about]}
        changed = {answer: repr(steps) for answer, steps in advice.items() if steps != usual}
        if about == "gpu" and TARGET_UNKNOWN in fitted(entry, shown).fix:
            changed = dict.fromkeys(advice, "") | changed
        if len(set(changed.values())) > most:
            best, most = Question(about, QUESTIONS[about], list(changed)), len(set(changed.values()))
    return best


def _advice_for(entry: IndexEntry, shown: Circumstances) -> list[Advice]:
    name = entry.sharpened_by or entry.id
    suited = [step for step in all_advice() if name in step.errors and shown.hold(step.when)]
    return [step for step in suited if all(map(shown.word, re.findall(SLOT, step.likely + step.cause + step.text)))]
