"""Reads `doctor`'s flags --program, --gpu, --system and --worked-before."""

import re
from difflib import get_close_matches

from casebook.doctor.circumstances import Circumstances, Context, definitions, names_of
from casebook.doctor.pasted_text import Paste
from casebook.problems import CasebookError, did_you_mean
from casebook.products import likely_arch, product_table

# Names that owners use and the table of products lacks, as patterns for their letters and digits.
# Processors are from AMD's list (see gpus.toml) and Linux's Documentation/gpu/amdgpu/apu-asic-info-table.csv.
_NICKNAMES = {
    "gfx942": "mi308",
    "gfx900": "vega(56|64)",
    "gfx803": r"(rx|radeon)[45]60(?![\dm])",
    "gfx1151": r"max(plus)?(pro)?[34][89]\d",
    "gfx1150": r"strixpoint|(ai9|hx)(pro)?[34](65|70|75)",
    "gfx1152": r"ai[57](pro)?(340|345|350|440|450)",
    "gfx1153": r"ai[57](pro)?(430|435|445)",
    "gfx1103": r"(7[4-9]40|8[4-9]4[05])(u|h(?!x))|ryzen[3579](pro)?2([1-7]0|15)(?![\dgux])",
    "gfx1035": r"(6[689][058]0|7[357]3[56])(u|h)",
}


def read_flags(program: str | None, gpu: str | None, system: str | None, worked_before: bool = False) -> Context:
    names = _programs(program) if program is not None else []
    word = _own_word(program, names[0]) if program else ""
    names += [_system(system)] if system is not None else []
    return Context((*names, *["worked-before"] * worked_before), None if gpu is None else _target(gpu), word)


def _own_word(text: str, name: str) -> str:
    """The name as it was given, on one line, unless it only spells the label in another way."""
    if _letters(text) in (_letters(name), _letters(definitions()[name].label)):
        return ""
    return "".join(filter(str.isprintable, " ".join(text.split())))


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
    model = re.sub(r"^(amd )?(radeon )?", "", text.lower())
    spellings = (Circumstances(Paste(f"{series} {model}")).target for series in ("", "rx", "pro", "radeon"))
    nicknamed = (target for target, name in _NICKNAMES.items() if re.search(name, _letters(text)))
    if target := likely_arch(text) or next(filter(None, [*spellings, *nicknamed]), None):
        return target
    targets = ", ".join(product_table().targets)
    raise CasebookError(
        f'--gpu does not know which target "{text}" has. Give the name of the GPU itself, such as "RX 7900 XTX" or '
        f'"Radeon 780M", or the target that `rocminfo` or `hipInfo` prints: {targets}.'
    )


def _named(text: str, names: list[str]) -> str | None:
    """The circumstance that has this name, or that a log would show by it."""
    by_word = {_letters(word): name for name in names for word in (name, definitions()[name].label)}
    shown = Circumstances(Paste(text))
    return by_word.get(_letters(text)) or next((name for name in names if shown.hold([name])), None)


def _letters(text: str) -> str:
    return re.sub("[^a-z0-9]", "", text.lower())
