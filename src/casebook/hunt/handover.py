"""Writes a fault's folder: the reproducer, the bug report and a new chapter."""

import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

from casebook.faults.drafts import Draft, write_chapter
from casebook.faults.fault import Fault
from casebook.hunt.recipes import FLOATS, spell_sizes
from casebook.hunt.trace import Reproduction, Trace
from casebook.privacy import scrub
from casebook.runs.records import StackFacts
from casebook.worker.replay.recipe import Recipe, Variation, input_lines, return_line, setting_lines

_PROBE = """\
def suspect({parameters}, device, layout="", cast="", setting=""):
{imports}

    from casebook.worker.operators import check_operator

{preparation}

    def make_inputs():
{inputs}

    return check_operator("{name}", make_inputs, seed, tries={tries}, layout=layout, cast=cast{inference})"""


def fault_of(trace: Trace, script: Reproduction, stack: StackFacts) -> Fault:
    alarm, recipe = trace.alarm, trace.alarm.recipe
    assert recipe
    title = alarm.headline
    if trace.edges and alarm.kind != "lost precision":
        edge = trace.edges[0]
        title += (
            f", from {edge.product.first_bad:,} elements"
            if edge.product
            else f", from {edge.axis} = {edge.first_bad:,}"
        )
    call = [f"`{alarm.name}` was called on `{recipe['device']}` with the shapes `{recipe['shapes']}`: {alarm.summary}."]
    call += [f"The call came from the layer `{alarm.place['layer']}`."] * bool(alarm.place["layer"])
    call += ["The reference is the same operation in float64, on the same inputs."] * alarm.returns
    held = [f" (with {spell_sizes(edge.others)})" if edge.others else "" for edge in trace.edges] + [""] * len(
        trace.islands
    )
    account = [
        "\n".join(call),
        "\n".join(trace.remarks),
        f"The smallest call found to fail has {spell_sizes(trace.sizes)}." * bool(trace.shrunk and trace.sizes),
        "\n".join(f"- {line}{others}" for line, others in zip(trace.edge_lines, held, strict=True)),
        "Random values do not show it, so the reproducer reads its inputs from a `.pt` file." * bool(script.tensors),
    ]
    tried = [(test.change, test.result) for test in trace.experiments]
    on_cpu = recipe["device"] == "cpu"
    return Fault(
        title, alarm.failure, stack, on_cpu, script.functions, list(filter(None, account)), script.proof, tried
    )


def hand_over(trace: Trace, script: Reproduction, stack: StackFacts, out: Path, taken: set[str]) -> dict[str, str]:
    """Writes the files in place of the trace's earlier ones, and gives their paths. No chapter gets a `taken` name."""
    recipe = trace.alarm.recipe
    assert recipe
    folder = Path(trace.files["report"]).parent if trace.files else out / _free_name(recipe, out, taken)
    fault, name = fault_of(trace, script, stack), folder.name
    files = {
        "reproducer": ("reproduce.py", fault.script.encode()),
        "report": ("report.md", scrub(fault.report).encode()),
    }
    files |= {"tensors": (f"{name}.pt", script.tensors)} if script.tensors else {}
    if not trace.alarm.graph:  # a chapter searches the sizes of one operator
        notebook, facts = write_chapter(_draft(name, trace, recipe, bool(script.tensors)), fault)
        files |= {
            "notebook": (f"{name}.py", scrub(notebook).encode()),
            "facts": (f"{name}.toml", scrub(facts).encode()),
        }
    folder.mkdir(parents=True, exist_ok=True)
    for filename, content in files.values():
        (folder / filename).write_bytes(content)
    return {role: str(folder / filename) for role, (filename, _) in files.items()}


def withdraw(trace: Trace) -> None:
    """Removes what was written for an alarm that has turned out to be no fault of its own."""
    if trace.files:
        shutil.rmtree(Path(trace.files["report"]).parent)


def _free_name(recipe: Recipe, out: Path, taken: set[str]) -> str:
    taken = taken | {path.name for path in out.glob("*")}
    words = f"{recipe['family'].removeprefix('torch.')[:45]} {recipe['dtype']}".lower()
    stem = re.sub(r"[^a-z0-9]+", "-", words).strip("-")
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def _draft(name: str, trace: Trace, recipe: Recipe, uses_saved: bool) -> Draft:
    alarm, edge = trace.alarm, next(iter(trace.edges), None)
    # The picture needs room on both sides of the edge, and the edge holds only for the sizes it was found at.
    sizes = trace.sizes if uses_saved else recipe["sizes"]
    searched = trace.sizes | (edge.others if edge and not uses_saved else {})
    axis = edge.axis if edge else max(sizes, key=lambda axis: sizes[axis], default=None)
    sharp = edge if alarm.kind != "lost precision" else None
    signature: dict[str, Any] = {"operators": [recipe["family"]], "dtypes": [recipe["dtype"]]}
    tried = [test for test in trace.experiments if test.result != "cannot run" and test.advice]
    activity = trace.failure and trace.failure.activity
    inputs = "Random values did not show the fault, so the probe reads the script's own from a file beside this one."
    return Draft(
        name=name,
        probe=_probe(trace, recipe, uses_saved),
        method=[
            inputs if uses_saved else "The probe makes inputs with the shapes, strides and range of the script's.",
            "It calls the operator alone, and `check_operator` compares the result with float64.",
        ],
        sizes=sizes,
        settings={"dtype": recipe["dtype"], "seed": trace.judgement.get("seed", 0)},
        choices={"dtype": FLOATS if recipe["dtype"] in FLOATS else (recipe["dtype"],)},
        tensors=uses_saved,
        axis=axis,
        smallest=edge.smallest_valid if edge else trace.sizes.get(axis or "", 1),
        last_good=edge.last_good if edge else None,
        held={other: size for other, size in searched.items() if other != axis},
        control=searched | {edge.axis: edge.last_good} if edge else {other: min(it, 8) for other, it in sizes.items()},
        changes={test.advice: change for test in tried if (change := _as_arguments(test.variation))},
        symptom=f"{alarm.headline}: {alarm.summary}.",
        workaround=f"Each of these gave a right result: {'; '.join(trace.workarounds)}."
        if trace.workarounds
        else Draft.workaround,
        signature=signature | ({"last_good": (sharp.product or sharp).last_good} if sharp else {}),
        libraries=[library for used in activity.on_amd.values() for library in used] if activity else [],
    )


def _probe(trace: Trace, recipe: Recipe, uses_saved: bool) -> str:
    values = trace.alarm.values_for(uses_saved)
    preparation = [*setting_lines(recipe), "exec(setting)  # a workaround may be a line of Python"]
    preparation += ["dtype = getattr(torch, dtype)", *["saved = torch.load(io.BytesIO(tensors))"] * uses_saved]
    return _PROBE.format(
        parameters=", ".join([*recipe["sizes"], "dtype", "seed", *["tensors"] * uses_saved]),
        imports="    import io\n\n" * uses_saved + "    import torch",
        preparation=textwrap.indent("\n".join(preparation), " " * 4),
        inputs=textwrap.indent("\n".join([*input_lines(recipe, values), return_line(recipe)]), " " * 8),
        name=trace.alarm.name,
        tries=trace.replay.tries if trace.replay else 1,
        inference=", inference=True" * recipe["inference"],
    )


def _as_arguments(variation: Variation) -> dict[str, int | str]:
    """A variation as arguments of the chapter's probe, which has none for another device."""
    words = {
        "cast": variation.get("dtype"),
        "layout": variation.get("layout"),
        "setting": "; ".join(variation.get("settings", [])),
    }
    return {**variation.get("sizes", {}), **{name: word for name, word in words.items() if word}}
