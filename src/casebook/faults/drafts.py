"""Writes a new chapter: for a fault that a tool found, or with placeholders for one that an author will describe."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tomli_w

from casebook.faults.fault import TEMPLATES, Fault
from casebook.runs.causes import Failure

_LIBRARIES = {"hipblaslt", "rocblas", "miopen", "rocsolver"}
_SIGNATURES: dict[Failure, str] = {
    "wrong result": 'outcome.status == "wrong"',
    "crash": 'outcome.status == "crashed"',
    "error": 'outcome.error_kind in ("device", "library")',
}


@dataclass(frozen=True, kw_only=True)
class Draft:
    """What a chapter needs beside its fault."""

    name: str
    probe: str  # Python that defines `suspect`, which takes each parameter and `device`
    method: Sequence[str]  # lines of Markdown on what the probe does
    sizes: Mapping[str, int]
    settings: Mapping[str, Any]  # the other parameters, such as the type and the seed
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for some of those
    imports: Sequence[str] = ()
    tensors: bool = False  # whether the probe takes the bytes of NAME.pt
    axis: str | None = None  # along which the chapter searches
    smallest: int = 1
    last_good: int | None = None
    held: Mapping[str, int] = field(default_factory=dict)  # the other sizes, where the search changes them
    control: Mapping[str, Any] = field(default_factory=dict)  # changes to the call that make it right
    changes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # changes to try as workarounds
    symptom: str = "Not written yet."
    workaround: str = "None is known."
    signature: Mapping[str, Any] = field(default_factory=dict)  # the table [hunt]
    libraries: Sequence[str] = ()  # those that the emulator gave the call to


def write_chapter(draft: Draft, fault: Fault | None) -> tuple[str, str]:
    """The notebook, and its facts."""
    title = fault.title if fault else "Say the symptom here, in a user's words"
    signature = _SIGNATURES[fault.failure] if fault else 'outcome.status in ("wrong", "crashed")'
    parts = {"seen": _where_seen(fault), "functions": _standing_alone(fault.functions)} if fault else {}
    notebook = TEMPLATES.get_template("chapter.py.txt").render(
        parts, draft=draft, fault=fault, title=title, signature=signature, literal=_literal
    )
    limits: dict[str, Any] = {name: {"min": draft.smallest if name == draft.axis else 1} for name in draft.sizes}
    limits |= {name: {"choices": list(choices)} for name, choices in draft.choices.items()}
    facts: dict[str, Any] = {"title": title, "symptom": draft.symptom, "fixed_in": "Unknown."}
    facts |= {"workaround": draft.workaround, "affected": _where_seen(fault) if fault else "Unknown."}
    if not fault:
        return notebook, tomli_w.dumps(facts | {"parameters": limits}) + _FACTS_TO_FILL_IN
    stack, libraries = fault.stack, sorted(_LIBRARIES & {name.split()[0].lower() for name in draft.libraries})
    facts |= {"silent": fault.failure == "wrong result", "hunt": dict(draft.signature), "parameters": limits}
    facts |= {"may_reset_gpu": True} if fault.may_reset_gpu else {}
    facts |= {"emulator": {"libraries": libraries}} if libraries else {}
    if stack.arch and not (stack.is_control or stack.override or fault.on_cpu):
        facts["scope"] = {"archs": [stack.arch]}
    return notebook, tomli_w.dumps(facts)


def blank_draft(name: str) -> Draft:
    return Draft(
        name=name,
        probe=_BLANK_PROBE,
        method=["The probe makes that call at one size, and compares the result with float64."],
        sizes={"rows": 100_000},
        settings={"seed": 0},
        imports=[
            "from casebook.worker.oracle import diff_pictures, judge, product_reference",
            "from casebook.worker.plant import MATRIX_PRODUCTS, plant",
        ],
        axis="rows",
    )


def _where_seen(fault: Fault) -> str:
    stack = fault.stack
    if stack.emulator:
        seen = f"Found by emulation, not yet confirmed on a card: {stack.label}."
    else:
        seen = f"Seen on {stack.label}, with torch {stack.packages.get('torch')}."
    return " ".join(seen.split()) + " That is no ROCm result." * (stack.is_control or fault.on_cpu)


def _standing_alone(functions: str) -> str:
    """Move the imports into each function, since a notebook's own Python may lack torch."""
    if functions.startswith("def "):
        return functions
    head, _, body = functions.partition("\n\n\n")

    def with_imports(function: re.Match[str]) -> str:
        signature, rest = function[0].split("\n", 1)
        needed = [line for line in head.splitlines() if re.search(rf"\b{line.split()[-1]}\.", rest)]
        return "\n".join([signature, *(f"    {line}" for line in needed), *[""][: len(needed)], rest])

    return re.sub(r"(?ms)^def .*?(?=^\S|\Z)", with_imports, body).rstrip()


def _literal(value: Any) -> str:
    """Python for plain data, in the style of the book's own notebooks."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    return f"{value:_}" if type(value) is int else json.dumps(value) if isinstance(value, str) else repr(value)


_BLANK_PROBE = """\
def suspect(rows, seed, device):
    import torch

    torch.manual_seed(seed)
    a, b = torch.randn(rows, 32), torch.randn(32, 32)
    output = multiply(a.to(device), b.to(device)).cpu()
    reference, bound = product_reference(a, b, None, output)
    return {**judge(output, reference, bound), **diff_pictures(output, reference)}"""
_FACTS_TO_FILL_IN = """
# Fill in what the thread says, and leave out what it does not.
#
# [scope]
# archs = ["gfx1100"]
# rocm = ">=6.0,<6.2"
#
# [[reports]]
# url = "https://..."
# verdict = "reproduced"
# arch = "gfx1100"
# rocm = "6.0.0"
"""
