"""Follows up a fault in a compiled graph: narrows it to its operators, and writes the functions of its reproducer."""

import textwrap
from dataclasses import replace
from typing import Any

from casebook.hunt.experiments import Experiment
from casebook.hunt.trace import Reproduction, Trace
from casebook.stack import Stack
from casebook.terminal import progress
from casebook.worker.replay.graph import Graph, NarrowedGraph, compile_line, function_lines, random_input_lines
from casebook.worker.replay.probes import narrow_graph
from casebook.worker.replay.recipe import Recipe, setting_lines
from casebook.worker.watch.messages import Place

_SEARCH_SECONDS = 150.0
_COMPILE_SECONDS = 300.0  # for the compilation that is under way as that time ends

_FORWARD = """\
def run(function):
    torch.manual_seed(0)
    inputs, leaves = make_inputs()
    {call}
    return {output}
"""
_BACKWARD = """\
def run(function):
    torch.manual_seed(0)
    inputs, leaves = make_inputs()
    {call}
    torch.manual_seed(1)
    ends = [result for result in results if getattr(result, "requires_grad", False)]
    torch.autograd.backward(ends, [torch.randn(end.shape).to(end) for end in ends])
    return torch.zeros_like(leaves[{index}]) if leaves[{index}].grad is None else leaves[{index}].grad
"""
_COMPARISON = """\
expected, result = run(graph).detach(), run({compiled}).detach()
if result.shape != expected.shape:
    return {{"ok": False, "summary": f"the shape is {{list(result.shape)}}, and {{list(expected.shape)}} uncompiled"}}
wrong = ~torch.isclose(result, expected.to(result), rtol=0, atol={atol}, equal_nan=True)
summary = f"{{int(wrong.sum())}} of {{wrong.numel()}} values differ from the uncompiled {what}"
if wrong.any():
    summary += f", such as {{result[wrong][0].item():.7g}} for {{expected[wrong][0].item():.7g}}"
return {{"ok": not wrong.any().item(), "summary": summary}}"""


def narrowed(trace: Trace, stack: Stack) -> Trace:
    """Narrow a graph to the fewest steps that fail when they are compiled alone, and write their reproducer."""
    alarm = trace.alarm
    assert alarm.graph
    progress(f"Compiling parts of {alarm.name} alone, for up to {_SEARCH_SECONDS:g} s.")
    given: dict[str, Any] = {"graph": alarm.graph, "recipe": alarm.recipe, "saved": alarm.saved}
    limit = _SEARCH_SECONDS + _COMPILE_SECONDS
    outcome = stack.probe(narrow_graph, fresh=True, timeout=limit, seconds=_SEARCH_SECONDS, **given)
    if not outcome.ok:
        remark = f"Compiled again alone, the graph did not fail ({outcome.reason}), so there is no reproducer."
        return replace(trace, remarks=[remark])
    found: NarrowedGraph = outcome.value
    graph, recipe, judgement, remarks = found["graph"], found["recipe"], found["verdict"], []
    if (steps := len(alarm.graph["steps"])) > 1:
        kept = len(graph["steps"])
        remarks.append(f"{kept:,} of the graph's {steps:,} steps fail{'s' * (kept == 1)} when compiled alone.")
    if not found["is_smallest"]:
        remarks.append(f"The search was stopped after {_SEARCH_SECONDS:g} s, so fewer steps may fail too.")
    experiments = [
        Experiment(f"the backend {backend}", "right" if is_right else "fails", {}, f'compile with backend="{backend}"')
        for backend, is_right in found.get("tried", {}).items()
    ]
    if judgement.get("plain_is_right"):
        advice = "keep it out of the graph, with torch.compiler.disable"
        experiments.insert(0, Experiment("not compiled", "right", {}, advice))
    alarm = replace(
        alarm, name=recipe["name"], summary=judgement["summary"], recipe=recipe, judgement=judgement, graph=graph
    )
    alarm = replace(alarm, place=_place_of(graph, alarm.place))
    script = Reproduction(_functions(found), found.get("tensors"))
    return replace(trace, alarm=alarm, remarks=remarks, experiments=experiments, script=script)


def _place_of(graph: Graph, whole: Place) -> Place:
    """The place of the last step that has one, within the place of the whole graph."""
    place, last = whole.copy(), next((step for step in reversed(graph["steps"]) if step["line"] or step["layer"]), None)
    if last and last["line"]:
        place["forward" if graph["backward"] else "line"] = last["line"]
    if last and last["layer"]:
        outer = whole["layer"] or ""  # the compiled module's name or, if it is the whole model, its class
        place["layer"] = f"{outer}.{last['layer']}" if outer and not outer[0].isupper() else last["layer"]
    return place


def _functions(found: NarrowedGraph) -> str:
    graph, recipe, judgement = found["graph"], found["recipe"], found["verdict"]
    *_, holder, index = judgement["output"].split()
    output = f"{'inputs' if holder == 'input' else 'results'}[{index}]"
    run = (_BACKWARD if graph["backward"] else _FORWARD).format(call=_call(graph), output=output, index=index)
    # Uncompiled, it is within a quarter of the bound from float64.
    atol = judgement.get("atol", 0) * min(1.25, 0.7 * judgement["worst_ratio"])
    what = "gradient" if graph["backward"] else "result"
    body = [
        *(["from pathlib import Path", ""] if "tensors" in found else []),
        "import torch",
        "",
        *setting_lines(recipe),
        *function_lines(graph),
        "",
        *_make_inputs(recipe, found),
        "",
        *run.splitlines(),
        "",
        *_COMPARISON.format(compiled=compile_line(graph), atol=f"{atol:.2g}", what=what).splitlines(),
    ]
    return "def reproduce(device):\n" + textwrap.indent("\n".join(body), "    ")


def _make_inputs(recipe: Recipe, found: NarrowedGraph) -> list[str]:
    if "tensors" in found:
        lines = ['inputs = torch.load(next(Path(__file__).parent.glob("*.pt")))']
    else:
        lines = [f"dtype = torch.{recipe['dtype']}", *random_input_lines(recipe)]
    needing = [index for index, needs in enumerate(found["needs_gradient"]) if needs]
    lines += [
        f"leaves = {{index: inputs[index].requires_grad_() for index in {needing}}}",
        "return [value.clone() if index in leaves else value for index, value in enumerate(inputs)], leaves"
        if needing and _writes(found["graph"])
        else "return inputs, leaves",
    ]
    return ["def make_inputs():", *(f"    {line}" for line in lines)]


def _writes(graph: Graph) -> bool:
    """Whether it may write to an input, which autograd refuses for a leaf."""
    return any(
        step["op"].endswith("_") or not step["code"].startswith(step["name"]) or "inplace = True" in step["code"]
        for step in graph["steps"]
    )


def _call(graph: Graph) -> str:
    modes = graph["modes"]
    contexts = [f'torch.autocast("{device}", torch.{dtype})' for device, dtype in modes["autocast"].items()]
    contexts += [] if modes["grad"] else ["torch.no_grad()"]
    return (f"with {', '.join(contexts)}:\n        " if contexts else "") + "results = function(*inputs)"
