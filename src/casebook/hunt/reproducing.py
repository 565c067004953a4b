"""Writes a fault's reproducer, and proves it in the stack.

The plainest form is tried first. Where the CPU's float64 shares the fault, the next form states the right values.
"""

import ast
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from casebook.hunt.faults import Fault, largest_tensor, place_in_output
from casebook.hunt.shrinking import Shrinker
from casebook.stack import Stack
from casebook.stack.link import worker_sources
from casebook.worker.hunt.probes import run_reproducer
from casebook.worker.hunt.source import input_lines, setting_lines, specs_of, word_for

_WINDOW_FROM = 2**22  # elements; past this, only the slices around the worst value are compared
_WINDOW = 64
_SURVIVED = [
    'if device != "cpu":',
    "    torch.cuda.synchronize()",
    'return {"ok": True, "summary": "the call returned"}',
]
_ANNOTATION = re.compile(r"-> Any|: Any|: (bool|int|float)\b")


@dataclass(frozen=True)
class Reproducer:
    """`functions` defines `reproduce(device)`, which returns what a probe does."""

    functions: str
    script: str


def write_reproducer(stack: Stack, shrinker: Shrinker, fault: Fault, tensors: bytes | None) -> Reproducer:
    """Sets the fault's `proof` if one of the forms fails as it should."""
    forms = []
    for form in _forms(shrinker, fault):
        forms.append(form)
        files = {"reproduce.py": form.script.encode(), **({"inputs.pt": tensors} if tensors else {})}
        assert fault.recipe
        outcome = stack.probe(run_reproducer, fresh=True, files=files, device=fault.recipe["device"])
        if outcome.get("status") == 1 if fault.has_value else shrinker.fails(outcome):
            fault.proof = outcome.get("printed", "").strip() or outcome.reason
            return form
    return forms[0]


def plain_reproducer(fault: Fault) -> Reproducer:
    check = _against_float64(fault, fault.verdict) if fault.has_value else [*_call(fault), *_SURVIVED]
    return _assemble(fault, fault.verdict, check)


def _forms(shrinker: Shrinker, fault: Fault) -> Iterator[Reproducer]:
    yield plain_reproducer(fault)
    if not (fault.has_value and fault.replayed):
        return
    verdict = shrinker.replay({"sizes": fault.sizes, "portable": True}).value or {}
    if verdict.get("failures") and verdict.get("spots"):
        yield _assemble(fault, verdict, _against_known_values(fault, verdict), portable=True)


def _callee(name: str) -> str:
    return f"torch.ops.{name}" if name.startswith("aten.") else name


def _arguments(recipe: dict[str, Any], words: dict[str, str], by_name: bool = False) -> str:
    return ", ".join(
        f"{entry['name']}={words[entry['name']]}" if entry["keyword"] or by_name else words[entry["name"]]
        for entry in recipe["arguments"]
    )


def _call(fault: Fault) -> list[str]:
    recipe = fault.recipe
    assert recipe
    words = {entry["name"]: word_for(recipe, entry) for entry in recipe["arguments"]}
    line = f"result = {_callee(fault.name)}({_arguments(recipe, words)})"
    return ["with torch.inference_mode():", f"    {line}"] if recipe["inference"] else [line]


def _output(recipe: dict[str, Any], key: str) -> tuple[str | None, str, str]:
    """The argument that holds an output, if it is not returned; its variable; and the index that follows."""
    name, bracket, index = key.partition("[")
    entry = next((entry for entry in recipe["arguments"] if entry["name"] == name and name != "result"), None)
    return entry and name, word_for(recipe, entry) if entry else "result", bracket + index


def _margin(verdict: dict[str, Any]) -> float:
    """Between what rounding allows and what was seen, with room on both sides."""
    return min(math.sqrt(verdict["worst_ratio"]), 8)


def _window(fault: Fault, verdict: dict[str, Any]) -> tuple[str, int, int] | None:
    """The axis, its place in the output and the first slice, where a whole reference would be slow."""
    recipe, name = fault.recipe, verdict["output"].partition("[")[0]
    assert recipe
    if largest_tensor(recipe, fault.sizes) <= _WINDOW_FROM or not verdict.get("spots") or name != "result":
        return None
    numbers = " ".join(entry.get("code", "") for entry in recipe["arguments"])
    for axis in sorted(recipe["cuts"], key=lambda axis: -fault.sizes[axis]):
        place = place_in_output(fault, axis)
        if place >= 0 and fault.sizes[axis] > _WINDOW and not re.search(rf"\b{axis}\b", numbers) and not fault.rate:
            return axis, place, min(verdict["spots"][0][0][place], fault.sizes[axis] - _WINDOW)
    return None


def _against_float64(fault: Fault, verdict: dict[str, Any]) -> list[str]:
    recipe, window = fault.recipe, _window(fault, verdict)
    assert recipe
    holder, variable, index = _output(recipe, verdict["output"])

    def cut(place: int) -> str:
        return f"[{':, ' * place}window]"

    words = {}
    for entry in recipe["arguments"]:
        word, specs = word_for(recipe, entry), specs_of(entry)
        if "code" in entry:
            words[entry["name"]] = entry.get("wide", word)
            continue
        dims = next(spec for spec in specs if spec)["dims"]
        part = cut(dims.index(window[0])) if window and window[0] in dims else ""
        some = "" if all(specs) else "None if item is None else "
        words[entry["name"]] = (
            f"exact({word}{part})" if "tensor" in entry else f"[{some}exact(item{part}) for item in {word}]"
        )

    lines = [
        "",
        "def exact(tensor):",
        "    wide = torch.float64 if tensor.is_floating_point() else tensor.dtype",
        '    return tensor.to("cpu").to(wide, copy=True).contiguous()',
        "",
        *([f"window = slice({window[2]:_}, {window[2] + _WINDOW:_})  # of {window[0]}"] if window else []),
    ]
    if holder:
        lines.append(f"expected = {words[holder]}")
        words[holder] = "expected"
    reference = f"{recipe['formula'] or _callee(fault.name)}({_arguments(recipe, words, bool(recipe['formula']))})"
    if recipe["formula"] == "dropout":  # it needs the mask that the call drew
        lines += [*_call(fault), f"expected = {reference[:-1]}, mask=exact(result[1])){index}"]
    elif holder:
        lines += [reference, *([f"expected = expected{index}"] if index else []), *_call(fault)]
    else:
        lines += [f"expected = {reference}{index}", *_call(fault)]
    rtol, atol = (float(f"{verdict[name] * _margin(verdict):.2g}") for name in ("rtol", "atol"))
    tolerances = f"rtol={rtol}, atol={atol if rtol else 0}"
    return [
        *lines,
        f"result = exact({variable}{index}{cut(window[1]) if window else ''})",
        f"wrong = ~torch.isclose(result, expected.to(result), {tolerances}) & ~expected.isnan()",
        'summary = f"{int(wrong.sum())} of {wrong.numel()} values differ from float64 on the CPU"',
        "if wrong.any():",
        '    summary += f", such as {result[wrong][0].item():.7g} for {expected[wrong][0].item():.7g}"',
        'return {"ok": not wrong.any().item(), "summary": summary}',
    ]


def _against_known_values(fault: Fault, verdict: dict[str, Any]) -> list[str]:
    assert fault.recipe
    _, variable, index = _output(fault.recipe, verdict["output"])
    spots = [
        f"    ({tuple(place)}, {value:.15g}, {allowed * _margin(verdict):.2g}),"
        for place, value, allowed in verdict["spots"]
        if math.isfinite(value)
    ]
    return [
        *_call(fault),
        "",
        "# This stack's float64 shares the fault, so these were worked out apart: (place, right value, allowed error).",
        "for place, expected, allowed in [",
        *spots,
        "]:",
        f"    value = {variable}{index}[place].item()",
        "    if not abs(value - expected) <= allowed:",
        '        return {"ok": False, "summary": f"the value at {place} is {value:.7g}, and should be {expected:.7g}"}',
        'return {"ok": True, "summary": "the values are right"}',
    ]


def _formula(name: str) -> str:
    module = worker_sources()["casebook.worker.hunt.formulas"]
    node = next(node for node in ast.parse(module).body if getattr(node, "name", "") == name)
    source = _ANNOTATION.sub("", ast.get_source_segment(module, node) or "")
    return source.replace(" :", ":", 1).replace(" = False", "=False").replace("scale = None", "scale=None")


def _assemble(fault: Fault, verdict: dict[str, Any], check: list[str], portable: bool = False) -> Reproducer:
    recipe = fault.recipe
    assert recipe
    edges = {edge.axis: edge for edge in fault.edges}
    sizes = [
        f"{axis} = {size:_}" + (f"  # right at {edges[axis].last_good:_}" if axis in edges else "")
        for axis, size in fault.sizes.items()
    ]
    formula = recipe["formula"] and any(f"{recipe['formula']}(" in line for line in check)
    body = [
        "import torch",
        "",
        *([*_formula(recipe["formula"]).splitlines(), ""] if formula else []),
        *setting_lines(recipe),
        *sizes,
        f"dtype = torch.{recipe['dtype']}",
        f"torch.manual_seed({verdict.get('seed', 0)})",
        *input_lines(recipe, fault.values, portable=portable),
        *check,
    ]
    uses_saved = fault.values == "saved"
    parameters = "device, saved" if uses_saved else "device"
    functions = f"def reproduce({parameters}):\n" + textwrap.indent("\n".join(body), "    ")
    default = "cpu" if recipe["device"] == "cpu" else "cuda"
    run = f"verdict = reproduce({parameters})"
    main = [
        "import sys",
        *(["from pathlib import Path", "", "import torch"] if uses_saved else []),
        "",
        f'device = sys.argv[1] if len(sys.argv) > 1 else "{default}"',
        *(['saved = torch.load(next(Path(__file__).parent.glob("*.pt")))'] if uses_saved else []),
        *(
            [
                f"for _ in range({fault.tries}):  # it comes and goes",
                f"    {run}",
                '    if not verdict["ok"]:',
                "        break",
            ]
            if fault.rate
            else [run]
        ),
        'print("right:" if verdict["ok"] else "WRONG:", verdict["summary"])',
        'sys.exit(0 if verdict["ok"] else 1)',
    ]
    header = f"# {fault.headline}. Exit status: 0 right, 1 wrong.\n"
    tail = 'if __name__ == "__main__":\n' + textwrap.indent("\n".join(main), "    ")
    return Reproducer(functions, f"{header}{functions}\n\n\n{tail}\n")
