"""Writes a fault's reproducer, and proves it in the stack.

The plainest form is tried first. Where the CPU's float64 shares the fault, the next form states the right values.
"""

import ast
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from casebook.faults.reproducer import Brief, write_script
from casebook.hunt.replaying import Replayer
from casebook.stack.link import worker_sources
from casebook.watching.faults import Fault, dim_in_output, largest_tensor
from casebook.worker.oracle import HEADROOM
from casebook.worker.oracle.judgement import Judgement
from casebook.worker.replay.probes import run_reproducer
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
        verdict = attempt(device)
        if not verdict["ok"]:
            break
    return verdict"""
_ANNOTATION = re.compile(r" -> Any|: Any|: (bool|int|float)\b")


@dataclass(frozen=True)
class Reproducer:
    """`functions` defines `reproduce(device)`, which returns what a probe does."""

    functions: str
    script: str


class _Window(NamedTuple):
    axis: str
    dim: int  # in the output
    start: int


def write_reproducer(replayer: Replayer, tensors: bytes | None) -> Reproducer:
    """Sets the fault's `proof` if one of the forms fails as it should."""
    fault, forms = replayer.fault, []
    for form in _forms(replayer, fault):
        forms.append(form)
        files = {"reproduce.py": form.script.encode(), **({"inputs.pt": tensors} if tensors else {})}
        outcome = replayer.stack.probe(run_reproducer, fresh=True, files=files, device=replayer.recipe["device"])
        if outcome.get("status") == 1 if fault.returns else replayer.shows_fault(outcome):
            fault.proof = outcome.get("printed", "").strip() or outcome.reason
            return form
    return forms[0]


def plain_reproducer(fault: Fault) -> Reproducer:
    check = _against_float64(fault, fault.verdict) if fault.returns else [*_call(fault), *_SURVIVED]
    return _assemble(fault, fault.verdict, check)


def _forms(replayer: Replayer, fault: Fault) -> Iterator[Reproducer]:
    yield plain_reproducer(fault)
    if not (fault.returns and fault.replayed):
        return
    verdict = replayer.replay({"sizes": fault.sizes, "portable": True}).value or Judgement()
    if verdict.get("failures") and verdict.get("spots"):
        yield _assemble(fault, verdict, _against_known_values(fault, verdict), portable=True)


def _callee(name: str) -> str:
    return f"torch.ops.{name}" if name.startswith("aten.") else name


def _arguments(recipe: Recipe, words: dict[str, str], by_name: bool = False) -> str:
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


def _output(recipe: Recipe, key: str) -> tuple[str | None, str, str]:
    """The argument that holds an output, if it is not returned; its variable; and the index that follows."""
    name, bracket, index = key.partition("[")
    entry = next((entry for entry in recipe["arguments"] if entry["name"] == name and name != "result"), None)
    return name if entry else None, word_for(recipe, entry) if entry else "result", bracket + index


def _margin(verdict: Judgement) -> float:
    """In bounds: between a quarter, which healthy kernels seldom pass, and what was seen."""
    return min(math.sqrt(verdict["worst_ratio"] / HEADROOM), 2)


def _window(fault: Fault, verdict: Judgement) -> _Window | None:
    """The slices to compare, where a whole reference would be slow."""
    recipe, name = fault.recipe, verdict["output"].partition("[")[0]
    assert recipe
    if largest_tensor(recipe, fault.sizes) <= _WINDOW_FROM or not verdict.get("spots") or name != "result":
        return None
    numbers = " ".join(entry.get("code", "") for entry in recipe["arguments"])
    for axis in sorted(recipe["cuts"], key=lambda axis: -fault.sizes[axis]):
        place = dim_in_output(fault, axis)
        if place >= 0 and fault.sizes[axis] > _WINDOW and not re.search(rf"\b{axis}\b", numbers) and not fault.rate:
            return _Window(axis, place, min(verdict["spots"][0][0][place], fault.sizes[axis] - _WINDOW))
    return None


def _against_float64(fault: Fault, verdict: Judgement) -> list[str]:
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
    callee = _callee(fault.name)
    if verdict.get("witness") == "decomposition":
        lines += ["# The kernel is wrong in float64 too, so the reference is torch's decomposition of it."]
        lines += ["from torch._decomp import decomposition_table", ""]
        callee = f"decomposition_table[{callee}]"
    reference = f"{recipe['formula'] or callee}({_arguments(recipe, words, bool(recipe['formula']))})"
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
        f"result = exact({variable}{index}{cut(window.dim) if window else ''})",
        f"wrong = ~torch.isclose(result, expected.to(result), {tolerances}) & ~expected.isnan()",
        'summary = f"{int(wrong.sum())} of {wrong.numel()} values differ from float64 on the CPU"',
        "if wrong.any():",
        '    summary += f", such as {result[wrong][0].item():.7g} for {expected[wrong][0].item():.7g}"',
        'return {"ok": not wrong.any().item(), "summary": summary}',
    ]


def _against_known_values(fault: Fault, verdict: Judgement) -> list[str]:
    assert fault.recipe
    _, variable, index = _output(fault.recipe, verdict["output"])
    spots = [spot for spot in verdict["spots"] if math.isfinite(spot[1])]
    if not spots:
        return [
            *_call(fault),
            "",
            "# Each of these depends on an input that is NaN.",
            f"for place in {[tuple(place) for place, _, _ in verdict['spots']]}:",
            f"    value = {variable}{index}[place]",
            "    if value.isfinite():",
            '        return {"ok": False, "summary": f"the value at {place} is {value.item():.7g}, and should be NaN"}',
            'return {"ok": True, "summary": "the NaN comes through"}',
        ]
    how = "come from finite differences" if verdict.get("witness") == "finite differences" else "were worked out apart"
    return [
        *_call(fault),
        "",
        f"# A plain comparison with float64 does not show it. These {how}: (place, right value, allowed error).",
        "for place, expected, allowed in [",
        *(f"    ({tuple(place)}, {value:.15g}, {allowed * _margin(verdict):.2g})," for place, value, allowed in spots),
        "]:",
        f"    value = {variable}{index}[place].item()",
        "    if not abs(value - expected) <= allowed:",
        '        return {"ok": False, "summary": f"the value at {place} is {value:.7g}, and should be {expected:.7g}"}',
        'return {"ok": True, "summary": "the values are right"}',
    ]


def _formula(name: str) -> str:
    """Its source, after that of each formula that it calls."""
    sources = {
        node.name: ast.get_source_segment(module, node) or ""
        for module in (worker_sources()[f"casebook.worker.oracle.{home}"] for home in ("formulas", "recurrent"))
        for node in ast.parse(module).body
        if isinstance(node, ast.FunctionDef)
    }
    called = [other for other in sources if other != name and re.search(rf"(?<![\w.]){other}\(", sources[name])]
    plain = re.sub(r"(\w): (?:Any|bool|int|float) = ", r"\1=", sources[name])
    return "\n\n".join([*map(_formula, called), _ANNOTATION.sub("", plain)])


def _note_on_size(fault: Fault, axis: str) -> str:
    edge = next((edge for edge in fault.edges if edge.axis == axis), None)
    if edge and edge.product:
        return f"  # right while {' * '.join(edge.product.axes)} <= {edge.product.last_good:_}"
    return f"  # right at {edge.last_good:_}" if edge else ""


def _assemble(fault: Fault, verdict: Judgement, check: list[str], portable: bool = False) -> Reproducer:
    recipe = fault.recipe
    assert recipe
    sizes = [f"{axis} = {size:_}{_note_on_size(fault, axis)}" for axis, size in fault.sizes.items()]
    formula, uses_saved = recipe["formula"], fault.values == "saved"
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
        f"torch.manual_seed({verdict.get('seed', 0)})",
        *input_lines(recipe, fault.values, portable=portable),
        *check,
    ]
    functions = f"def {'attempt' if fault.rate else 'reproduce'}(device):\n" + textwrap.indent("\n".join(body), "    ")
    functions += _UNTIL_IT_FAILS.format(tries=fault.tries) if fault.rate else ""
    brief = Brief(fault.headline, "cpu" if recipe["device"] == "cpu" else "cuda")
    return Reproducer(functions, write_script(f"{functions}\n", "reproduce", [{}], brief))
