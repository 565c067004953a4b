"""Writes a fault's files: the reproducer, the bug report and a new chapter."""

import json
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from casebook.hunt.reproducing import Reproducer
from casebook.privacy import scrub
from casebook.runs.records import StackFacts
from casebook.watching.faults import FLOATS, Fault, spell_sizes
from casebook.worker.replay.recipe import Recipe, Variation, input_lines, return_line, setting_lines


def case_name(fault: Fault, taken: set[str]) -> str:
    assert fault.recipe
    stem = re.sub(
        r"[^a-z0-9]+", "-", f"{fault.recipe['family'].removeprefix('torch.')[:45]} {fault.recipe['dtype']}".lower()
    ).strip("-")
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def hand_over(fault: Fault, reproducer: Reproducer, tensors: bytes | None, stack: StackFacts, folder: Path) -> None:
    """`folder` has the new chapter's name."""
    recipe = fault.recipe
    assert recipe
    templates = Environment(
        loader=PackageLoader("casebook.hunt"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "sizes": spell_sizes,
        "toml": lambda value: json.dumps(value, ensure_ascii=False),
        "repr": repr,
    }
    context: dict[str, object] = {
        "fault": fault,
        "recipe": recipe,
        "stack": stack,
        "reproducer": reproducer,
        "name": folder.name,
    }
    context["tensors_file"] = f"{folder.name}.pt" if tensors else None

    def render(template: str) -> bytes:
        return scrub(templates.get_template(template).render(context)).encode()

    files = {
        "reproducer": ("reproduce.py", reproducer.script.encode()),
        "report": ("report.md", render("report.md")),
        **({"tensors": (f"{folder.name}.pt", tensors)} if tensors else {}),
    }
    if not fault.graph:  # a chapter searches the sizes of one operator
        context |= _chapter_parts(fault, recipe)
        files["notebook"] = f"{folder.name}.py", render("chapter.py.txt")
        files["facts"] = f"{folder.name}.toml", render("chapter.toml")
    folder.mkdir(parents=True)
    for role, (name, content) in files.items():
        (folder / name).write_bytes(content)
        fault.files[role] = str(folder / name)


def _chapter_parts(fault: Fault, recipe: Recipe) -> dict[str, object]:
    edge = fault.main_edge
    # The picture needs room on both sides of the edge, and the edge holds only for the sizes it was found at.
    sizes = {**fault.sizes} if fault.values == "saved" else {**recipe["sizes"]}
    searched = {**fault.sizes, **(edge.others if edge and fault.values != "saved" else {})}
    axis = edge.axis if edge else max(sizes, key=lambda axis: sizes[axis], default=None)
    tried = [test for test in fault.experiments if test.result != "cannot run" and test.advice]
    return {
        "sizes": sizes,
        "axis": axis,
        "control": edge and {**searched, edge.axis: edge.last_good},
        "libraries": fault.libraries,
        "held": {other: size for other, size in searched.items() if other != axis},
        "smallest": edge.smallest_valid if edge else fault.sizes.get(axis or "", 1),
        "settings": setting_lines(recipe),
        "inputs": input_lines(recipe, fault.values),
        "returns": return_line(recipe),
        "changes": {test.advice: change for test in tried if (change := _as_arguments(test.variation))},
        "dtypes": FLOATS if recipe["dtype"] in FLOATS else (recipe["dtype"],),
    }


def _as_arguments(variation: Variation) -> dict[str, int | str]:
    """A variation as arguments of the chapter's probe, which has none for another device."""
    words = {
        "cast": variation.get("dtype"),
        "layout": variation.get("layout"),
        "setting": "; ".join(variation.get("settings", [])),
    }
    return {**variation.get("sizes", {}), **{name: word for name, word in words.items() if word}}
