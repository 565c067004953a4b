"""Finds the fewest steps of a faulty graph that still fail when they are compiled alone."""

from __future__ import annotations

import contextlib
import io
import time
from typing import Any, Callable, NamedTuple

import torch

from casebook.worker.link.bootstrap import run_source
from casebook.worker.oracle.call import strided_copies
from casebook.worker.oracle.graph_judge import judge_compiled
from casebook.worker.oracle.graph_runs import GraphCall, apart_from_script
from casebook.worker.oracle.judgement import Judgement
from casebook.worker.replay.capture import recipe_for
from casebook.worker.replay.graph import (
    DRAWS,
    SWITCHES,
    Graph,
    NarrowedGraph,
    compile_line,
    function_lines,
    graph_name,
    preamble,
    random_input_lines,
    runnable,
)
from casebook.worker.replay.recipe import Recipe, setting_lines
from casebook.worker.replay.settings import Settings
from casebook.worker.torch_internals import tree_leaves

_OTHER_BACKEND = "aot_eager"  # it traces as Inductor does, and then runs plain operators


class _Failure(NamedTuple):
    graph: Graph
    inputs: list[Any]
    needs_gradient: list[bool]
    verdict: Judgement


def narrow(graph: Graph, recipe: Recipe, saved: str, seconds: float) -> NarrowedGraph:
    deadline, settings = time.monotonic() + seconds, Settings()
    exec("\n".join(setting_lines(recipe)), {"torch": torch})
    parts = _Parts(graph, *torch.load(saved))
    chosen = [step["name"] for step in graph["steps"] if parts.can_stand_alone(step["name"])]
    failure = parts.failure_of(chosen)
    if not failure:
        return {"skip": "it was right, or could not be compiled"}
    run = len(chosen)
    while run > 1 and time.monotonic() < deadline:
        run = (min(run, len(chosen)) + 1) // 2
        for gone in reversed([chosen[start : start + run] for start in range(0, len(chosen), run)]):
            rest = [name for name in chosen if name not in gone]
            if rest and time.monotonic() < deadline and (smaller := parts.failure_of(rest)):
                chosen, failure = rest, smaller
    return {**_handed_over(failure, settings), "is_smallest": time.monotonic() < deadline}


def _handed_over(failure: _Failure, settings: Settings) -> NarrowedGraph:
    graph = failure.graph
    name = graph_name((step["op"] for step in graph["steps"]), graph["backward"])
    recipe = recipe_for(name, dict(zip(graph["inputs"], failure.inputs)), settings)
    found: NarrowedGraph = {"graph": graph, "recipe": recipe, "needs_gradient": failure.needs_gradient}
    other = _verdict({**graph, "options": {"backend": repr(_OTHER_BACKEND)}}, failure.inputs, failure.needs_gradient)
    if other and failure.verdict.get("plain_is_right"):
        found["tried"] = {_OTHER_BACKEND: other["ok"]}

    scope = {"torch": torch, "device": recipe["device"], "dtype": getattr(torch, recipe["dtype"])}
    with contextlib.suppress(Exception):
        torch.manual_seed(0)
        exec("\n".join(random_input_lines(recipe)), scope)
        verdict = _verdict(graph, scope["inputs"], failure.needs_gradient)
        if verdict and not verdict["ok"]:
            return {**found, "verdict": verdict}
    stored = io.BytesIO()
    torch.save(failure.inputs, stored)
    return {**found, "verdict": failure.verdict, "tensors": stored.getvalue()}


class _Parts:
    """Makes a graph of any choice of steps. Its inputs are what the other steps gave when the whole ran plainly."""

    def __init__(self, graph: Graph, inputs: list[Any], needs_gradient: list[bool]) -> None:
        self._graph, self._steps = graph, {step["name"]: step for step in graph["steps"]}
        self._values = dict(zip(graph["inputs"], inputs))
        self._needs_gradient = dict(zip(graph["inputs"], needs_gradient))
        scope = {"torch": torch, **dict(zip(graph["inputs"], strided_copies(inputs)))}
        with apart_from_script(graph["modes"]):
            for name in filter(self._needs_gradient.get, graph["inputs"]):
                scope[name] = scope[name].requires_grad_().clone()
            exec("\n".join(preamble(graph)), scope)
            for name, step in self._steps.items():
                exec(runnable(step["code"]), scope)
                self._values[name] = strided_copies([scope.get(name)])[0]  # a later step may write to it
                self._needs_gradient[name] = getattr(scope.get(name), "requires_grad", False)

    def can_stand_alone(self, name: str) -> bool:
        """Whether a step may be chosen. Others come along as needed, and what a random one drew becomes an input."""
        step = self._steps[name]
        is_work = any(isinstance(value, torch.Tensor) for value in tree_leaves(self._values[name]))
        return (is_work or step["op"] == "setitem") and not DRAWS.fullmatch(step["op"])

    def failure_of(self, chosen: list[str]) -> _Failure | None:
        graph = self._graph_of(chosen)
        inputs = [self._values[name] for name in graph["inputs"]]
        needs_gradient = [self._needs_gradient[name] for name in graph["inputs"]]
        verdict = _verdict(graph, inputs, needs_gradient)
        return _Failure(graph, inputs, needs_gradient, verdict) if verdict and not verdict["ok"] else None

    def _graph_of(self, chosen: list[str]) -> Graph:
        kept = {*chosen, *(name for name, step in self._steps.items() if SWITCHES.fullmatch(step["op"]))}
        for name, step in reversed(list(self._steps.items())):
            kept.update(used for used in step["uses"] if name in kept and not self._can_be_an_input(used))
        steps = [step for name, step in self._steps.items() if name in kept]
        inside = dict.fromkeys(used for step in steps for used in step["uses"])
        outside = {used for name, step in self._steps.items() if name not in kept for used in step["uses"]}
        outside.update(self._graph["outputs"])
        outputs = [name for name in chosen if name in outside and self._steps[name]["op"] != "setitem"]
        return {
            **self._graph,
            "inputs": [name for name in inside if name not in kept],
            "steps": steps,
            "outputs": outputs,
        }

    def _can_be_an_input(self, name: str) -> bool:
        return name not in self._steps or isinstance(self._values[name], (torch.Tensor, float))


def _verdict(graph: Graph, inputs: list[Any], needs_gradient: list[bool]) -> Judgement | None:
    """Compile and judge a graph. Returns None if that cannot be done."""
    scope: dict[str, Any] = {"torch": torch, "__name__": "graph"}
    call = GraphCall(inputs, needs_gradient, graph["modes"])
    try:
        torch.compiler.reset()
        run_source("\n".join([*function_lines(graph), f"compiled = {compile_line(graph)}"]), "<graph>", scope)
        if graph["backward"]:
            call = call._replace(cotangents=_random_cotangents(scope["graph"], call))
        return judge_compiled(scope["compiled"], scope["graph"], call)
    except Exception:
        return None


def _random_cotangents(function: Callable[..., Any], call: GraphCall) -> dict[int, Any]:
    """Draw the gradients that come back to the outputs, as the reproducer does."""
    with apart_from_script(call.modes):
        given = zip(strided_copies(call.inputs), call.needs_gradient)
        results = tree_leaves(function(*(value.requires_grad_().clone() if needs else value for value, needs in given)))
        torch.manual_seed(1)
        ends = {index: value for index, value in enumerate(results) if getattr(value, "requires_grad", False)}
        return {index: torch.randn(value.shape).to(value) for index, value in ends.items()}
