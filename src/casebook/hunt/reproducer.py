"""Writes the functions of an operator's reproducer.

The plainest form is tried first. Where the CPU's float64 shares the fault, the next form states the right values.
"""

import ast
import math
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from casebook.hunt.recipes import dim_in_output, largest_tensor
from casebook.hunt.trace import Trace
from casebook.stack.link import worker_sources
from casebook.worker.oracle import HEADROOM
from casebook.worker.oracle.judgement import Judgement
from casebook.worker.replay.recipe import Recipe, input_lines, setting_lines, specs_of, word_for

_WINDOW_FROM = 2**22  # elements; past this, only the slices around the worst value are compared
_WINDOW = 64
_SURVIVED = [
    'if device != "cpu":',
    "    torch.cuda.synchronize()",
    'return {"ok": True, "summary": "the call returned"}',
]
_UNTIL_IT_FAILS = """


def reproduce(device):
    for _ in range({tries}):  # it comes and goes
        judgement = attempt(device)
        if not judgement["ok"]:
            break
    return judgement"""
_ANNOTATION = re.compile(r" -> Any|: Any|: (bool|int|float)\b")


class _Window(NamedTuple):
    axis: str
    dim: int  # in the output
    start: int


def plain_form(trace: Trace, uses_saved: bool = False) -> str:
    """The simplest reproducer. With `uses_saved`, it reads the script's own tensors from a file beside it."""
    check = _against_float64(trace) if trace.alarm.returns else [*_call(trace), *_SURVIVED]
    return _assemble(trace, trace.judgement, check, uses_saved)


def forms(trace: Trace, uses_saved: bool) -> Iterator[str]:
    yield plain_form(trace, uses_saved)
    if trace.alarm.returns and trace.replay and trace.failure:
        judgement = trace.replay.run({"sizes": trace.sizes, "portable": True}).value or Judgement()
        if judgement.get("failures") and judgement.get("spots"):
            yield _assemble(trace, judgement, _against_known_values(trace, judgement), uses_saved, portable=True)


def _callee(name: str) -> str:
    return f"torch.ops.{name}" if name.startswith("aten.") else name


def _arguments(recipe: Recipe, words: dict[str, str], by_name: bool = False) -> str:
    return ", ".join(
        f"{entry['name']}={words[entry['name']]}" if entry["keyword"] or by_name else words[entry["name"]]
        for entry in recipe["arguments"]
    )


def _call(trace: Trace) -> list[str]:
    recipe = trace.alarm.recipe
    assert recipe
    words = {entry["name"]: word_for(recipe, entry) for entry in recipe["arguments"]}
    line = f"result = {_callee(trace.alarm.name)}({_arguments(recipe, words)})"
    return ["with torch.inference_mode():", f"    {line}"] if recipe["inference"] else [line]


def _output(recipe: Recipe, key: str) -> tuple[str | None, str, str]:
    """The argument that holds an output, if it is not returned; its variable; and the index that follows."""
    name, bracket, index = key.partition("[")
    entry = next((entry for entry in recipe["arguments"] if entry["name"] == name and name != "result"), None)
    return name if entry else None, word_for(recipe, entry) if entry else "result", bracket + index


def _margin(judgement: Judgement) -> float:
    """How many bounds a reproducer allows: between a quarter, which healthy kernels seldom pass, and what was seen."""
    return min(math.sqrt(judgement["worst_ratio"] / HEADROOM), 2)


def _window(trace: Trace, judgement: Judgement) -> _Window | None:
    """The slices to compare, where a whole reference would be slow."""
    recipe, name = trace.alarm.recipe, judgement["output"].partition("[")[0]
    assert recipe
    if largest_tensor(recipe, trace.sizes) <= _WINDOW_FROM or not judgement.get("spots") or name != "result":
        return None
    comes_and_goes = trace.replay and trace.replay.rate
    numbers = " ".join(entry.get("code", "") for entry in recipe["arguments"])
    for axis in sorted(recipe["cuts"], key=lambda axis: -trace.sizes[axis]):
        place = dim_in_output(recipe, judgement, axis)
        if place >= 0 and trace.sizes[axis] > _WINDOW and not re.search(rf"\b{axis}\b", numbers) and not comes_and_goes:
            return _Window(axis, place, min(judgement["spots"][0][0][place], trace.sizes[axis] - _WINDOW))
    return None


def _against_float64(trace: Trace) -> list[str]:
    recipe, judgement, window = trace.alarm.recipe, trace.judgement, _window(trace, trace.judgement)
    assert recipe
    holder, variable, index = _output(recipe, judgement["output"])

    def cut(place: int) -> str:
        return f"[{':, ' * place}window]"

    words = {}
    for entry in recipe["arguments"]:
        word, specs = word_for(recipe, entry), specs_of(entry)
        if "code" in entry:
            words[entry["name"]] = entry.get("wide", word)
            continue
        dims = next(spec for spec in specs if spec)["dims"]
        part = cut(dims.index(window.axis)) if window and window.axis in dims else ""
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
        *([f"window = slice({window.start:_}, {window.start + _WINDOW:_})  # of {window.axis}"] if window else []),
    ]
    if holder:
        lines.append(f"expected = {words[holder]}")
        words[holder] = "expected"
    callee = _callee(trace.alarm.name)
    if judgement.get("second_opinion") == "decomposition":
        lines += ["# The kernel is wrong in float64 too, so the reference is torch's decomposition of it."]
        lines += ["from torch._decomp import decomposition_table", ""]
        callee = f"decomposition_table[{callee}]"
    reference = f"{recipe['formula'] or callee}({_arguments(recipe, words, bool(recipe['formula']))})"
    if recipe["formula"] == "dropout":  # it needs the mask that the call drew
        lines += [*_call(trace), f"expected = {reference[:-1]}, mask=exact(result[1])){index}"]
    elif holder:
        lines += [reference, *([f"expected = expected{index}"] if index else []), *_call(trace)]
    else:
        lines += [f"expected = {reference}{index}", *_call(trace)]
    rtol, atol = (float(f"{judgement[name] * _margin(judgement):.2g}") for name in ("rtol", "atol"))
    tolerances = f"rtol={rtol}, atol={atol if rtol else 0}"
    return [
        *lines,
        f"result = exact({variable}{index}{cut(window.dim) if window else ''})",
        f"wrong = ~torch.isclose(result, expected.to(result), {tolerances}) & ~expected.isnan()",
        'summary = f"{int(wrong.sum())} of {wrong.numel()} values differ from float64 on the CPU"',
        "if wrong.any():",
        '    summary += f", such as {result[wrong][0].item():.7g} for {expected[wrong][0].item():.7g}"',
        'return {"ok": not wrong.any().item(), "summary": summary}',
    ]


def _against_known_values(trace: Trace, judgement: Judgement) -> list[str]:
    assert trace.alarm.recipe
    _, variable, index = _output(trace.alarm.recipe, judgement["output"])
    spots = [spot for spot in judgement["spots"] if math.isfinite(spot[1])]
    if not spots:
        return [
            *_call(trace),
            "",
            "# Each of these depends on an input that is NaN.",
            f"for place in {[tuple(place) for place, _, _ in judgement['spots']]}:",
            f"    value = {variable}{index}[place]",
            "    if value.isfinite():",
            '        return {"ok": False, "summary": f"the value at {place} is {value.item():.7g}, and should be NaN"}',
            'return {"ok": True, "summary": "the NaN comes through"}',
        ]
    how = (
        "come from finite differences"
        if judgement.get("second_opinion") == "finite differences"
        else "were worked out apart"
    )
    return [
        *_call(trace),
        "",
        f"# A plain comparison with float64 does not show it. These {how}: (place, right value, allowed error).",
        "for place, expected, allowed in [",
        *(
            f"    ({tuple(place)}, {value:.15g}, {allowed * _margin(judgement):.2g}),"
            for place, value, allowed in spots
        ),
        "]:",
        f"    value = {variable}{index}[place].item()",
        "    if not abs(value - expected) <= allowed:",
        '        return {"ok": False, "summary": f"the value at {place} is {value:.7g}, and should be {expected:.7g}"}',
        'return {"ok": True, "summary": "the values are right"}',
    ]


def _formula(name: str) -> str:
    """A formula's source, after that of each formula that it calls."""
    sources = {
        node.name: ast.get_source_segment(module, node) or ""
        for module in (worker_sources()[f"casebook.worker.oracle.{home}"] for home in ("formulas", "recurrent"))
        for node in ast.parse(module).body
        if isinstance(node, ast.FunctionDef)
    }
    called = [other for other in sources if other != name and re.search(rf"(?<![\w.]){other}\(", sources[name])]
    plain = re.sub(r"(\w): (?:Any|bool|int|float) = ", r"\1=", sources[name])
    return "\n\n".join([*map(_formula, called), _ANNOTATION.sub("", plain)])


def _note_on_size(trace: Trace, axis: str) -> str:
    edge = next((edge for edge in trace.edges if edge.axis == axis), None)
    if edge and edge.product:
        return f"  # right while {' * '.join(edge.product.axes)} <= {edge.product.last_good:_}"
    return f"  # right at {edge.last_good:_}" if edge else ""


def _assemble(trace: Trace, judgement: Judgement, check: list[str], uses_saved: bool, portable: bool = False) -> str:
    recipe = trace.alarm.recipe
    assert recipe
    sizes = [f"{axis} = {size:_}{_note_on_size(trace, axis)}" for axis, size in trace.sizes.items()]
    formula, rate = recipe["formula"], trace.replay and trace.replay.rate
    values = trace.alarm.values_for(uses_saved)
    uses_formula = any(f"{formula}(" in line for line in check)
    body = [
        *(["from pathlib import Path", ""] if uses_saved else []),
        "import torch",
        "",
        *([*_formula(formula).splitlines(), ""] if formula and uses_formula else []),
        *(['saved = torch.load(next(Path(__file__).parent.glob("*.pt")))'] if uses_saved else []),
        *setting_lines(recipe),
        *sizes,
        f"dtype = torch.{recipe['dtype']}",
        f"torch.manual_seed({judgement.get('seed', 0)})",
        *input_lines(recipe, values, portable=portable),
        *check,
    ]
    functions = f"def {'attempt' if rate else 'reproduce'}(device):\n" + textwrap.indent("\n".join(body), "    ")
    functions += _UNTIL_IT_FAILS.format(tries=trace.replay.tries) if trace.replay and rate else ""
    return functions
