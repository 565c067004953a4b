"""Follows up a fault in a compiled graph: narrows it to its operators, then writes and proves its reproducer."""

import textwrap
from typing import Any

from casebook.faults.reproducer import Brief, write_script
from casebook.hunt.reproducing import Reproducer
from casebook.stack import Stack
from casebook.terminal import progress
from casebook.watching.faults import Experiment, Fault
from casebook.worker.replay.graph import Graph, NarrowedGraph, compile_line, function_lines, random_input_lines
from casebook.worker.replay.probes import narrow_graph, run_reproducer
from casebook.worker.replay.recipe import Recipe, setting_lines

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


def follow_up_graph(fault: Fault, stack: Stack) -> tuple[Reproducer, bytes | None] | None:
    """Its reproducer and the tensors that this needs, if it fails when it is compiled alone."""
    assert fault.graph
    steps = len(fault.graph["steps"])
    progress(f"Compiling parts of {fault.name} alone, for up to {_SEARCH_SECONDS:g} s.")
    given: dict[str, Any] = {
        "graph": fault.graph,
        "recipe": fault.recipe,
        "saved": fault.saved,
        "seconds": _SEARCH_SECONDS,
    }
    outcome = stack.probe(narrow_graph, fresh=True, timeout=_SEARCH_SECONDS + _COMPILE_SECONDS, **given)
    fault.replayed = outcome.ok
    if not outcome.ok:
        fault.remarks.append(
            f"Compiled again alone, the graph did not fail ({outcome.reason}), so there is no reproducer."
        )
        return None
    found: NarrowedGraph = outcome.value
    _narrow(fault, found, steps)
    reproducer, tensors = _reproducer(fault, found), found.get("tensors")
    files = {"reproduce.py": reproducer.script.encode(), **({"inputs.pt": tensors} if tensors else {})}
    proof = stack.probe(
        run_reproducer, fresh=True, timeout=_COMPILE_SECONDS, files=files, device=found["recipe"]["device"]
    )
    fault.proof = proof.get("printed", "").strip() if proof.get("status") == 1 else ""
    return reproducer, tensors


def _narrow(fault: Fault, found: NarrowedGraph, steps: int) -> None:
    graph = fault.graph = found["graph"]
    kept = f"{len(graph['steps']):,} of the graph's {steps:,} steps"
    if steps > 1:
        fault.remarks.append(f"{kept} fail{'s' * (len(graph['steps']) == 1)} when compiled alone.")
    if not found["is_smallest"]:
        fault.remarks.append(f"The search was stopped after {_SEARCH_SECONDS:g} s, so fewer steps may fail too.")
    fault.name, fault.recipe, fault.verdict = found["recipe"]["name"], found["recipe"], found["verdict"]
    fault.summary, fault.values = found["verdict"]["summary"], "saved" if "tensors" in found else "random"
    last = next((step for step in reversed(graph["steps"]) if step["line"] or step["layer"]), None)
    if last and last["line"]:
        fault.place["forward" if graph["backward"] else "line"] = last["line"]
    if last and last["layer"]:
        outer = fault.place["layer"] or ""  # the compiled module's name or, if it is the whole model, its class
        fault.place["layer"] = f"{outer}.{last['layer']}" if outer and not outer[0].isupper() else last["layer"]
    if found["verdict"].get("plain_is_right"):
        fault.experiments.append(
            Experiment("not compiled", "right", {}, "keep it out of the graph, with torch.compiler.disable")
        )
    for backend, is_right in found.get("tried", {}).items():
        advice = f'compile with backend="{backend}"'
        fault.experiments.append(Experiment(f"the backend {backend}", "right" if is_right else "fails", {}, advice))


def _reproducer(fault: Fault, found: NarrowedGraph) -> Reproducer:
    graph, recipe, verdict = found["graph"], found["recipe"], found["verdict"]
    *_, holder, index = verdict["output"].split()
    output = f"{'inputs' if holder == 'input' else 'results'}[{index}]"
    run = (_BACKWARD if graph["backward"] else _FORWARD).format(call=_call(graph), output=output, index=index)
    # Uncompiled, it is within a quarter of the bound from float64.
    atol = verdict.get("atol", 0) * min(1.25, 0.7 * verdict["worst_ratio"])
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
    functions = "def reproduce(device):\n" + textwrap.indent("\n".join(body), "    ")
    brief = Brief(fault.headline, "cpu" if recipe["device"] == "cpu" else "cuda")
    return Reproducer(functions, write_script(f"{functions}\n", "reproduce", [{}], brief))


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
