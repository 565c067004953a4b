"""Reads `doctor`'s flags --program, --gpu, --system and --worked-before."""

import re
from difflib import get_close_matches

from casebook.doctor.circumstances import Circumstances, Context, definitions, names_of
from casebook.doctor.pasted_text import Paste
from casebook.problems import CasebookError, did_you_mean
from casebook.products import likely_arch, product_table

# Names that owners use and AMD's list of products lacks.
_NICKNAMES = {"mi308": "gfx942", "strixpoint": "gfx1150", "hx370": "gfx1150", "vega56": "gfx900", "vega64": "gfx900"}


def read_flags(program: str | None, gpu: str | None, system: str | None, worked_before: bool = False) -> Context:
    names = _programs(program) if program is not None else []
    names += [_system(system)] if system is not None else []
    return Context((*names, *["worked-before"] * worked_before), None if gpu is None else _target(gpu))


def _programs(text: str) -> list[str]:
    """The program, and the layers and libraries that its name shows, as ComfyUI-Zluda's does."""
    beside = [name for name, it in definitions().items() if it.label and it.kind in ("", "layer")]
    return list(dict.fromkeys([_program(text), *(name for name in beside if _named(text, [name]))]))


def _program(text: str) -> str:
    """A program with no steps of its own is "other", which at least rules out the steps of the rest."""
    known = names_of("program", "layer")
    if name := _named("pytorch" if text.lower() == "torch" else text, known):
        return name
    if not text.strip() or get_close_matches(text.lower(), known, cutoff=0.8):
        raise CasebookError(f'--program does not know "{text}". {did_you_mean(text.lower(), known)}')
    return "other"


def _system(text: str) -> str:
    if name := _named(text, names_of("system")):
        return name
    raise CasebookError(f'--system does not know "{text}". {did_you_mean(text.lower(), names_of("system"))}')


def _target(text: str) -> str:
    spellings = (Circumstances(Paste(f"{series} {text}")).target for series in ("", "rx", "pro", "radeon"))
    nicknamed = (target for name, target in _NICKNAMES.items() if name in _letters(text))
    if target := likely_arch(text) or next(filter(None, [*spellings, *nicknamed]), None):
        return target
    targets = ", ".join(product_table().targets)
    raise CasebookError(f'--gpu does not know "{text}". Give a name such as "RX 7900 XTX", or a target: {targets}.')


def _named(text: str, names: list[str]) -> str | None:
    """The circumstance that has this name, or that a log would show by it."""
    by_word = {_letters(word): name for name in names for word in (name, definitions()[name].label)}
    shown = Circumstances(Paste(text))
    return by_word.get(_letters(text)) or next((name for name in names if shown.hold([name])), None)


def _letters(text: str) -> str:
    return re.sub("[^a-z0-9]", "", text.lower())
