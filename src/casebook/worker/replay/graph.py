"""A compiled graph as plain data, and the lines of Python that its replays and its reproducer run."""

from __future__ import annotations

import re
from typing import Iterable, TypedDict

from casebook.worker.oracle.judgement import GradModes, Judgement
from casebook.worker.replay.recipe import Recipe, input_lines, word_for

DRAWS = re.compile(
    r"rand\w*|(log_)?normal_?|uniform_|bernoulli_?|multinomial|poisson|binomial|exponential_|geometric_|cauchy_"
    r"|rrelu_?|gumbel_softmax|_standard_gamma|_sample_dirichlet|fractional_max_pool\w+"
)
SWITCHES = re.compile(r"_(enter|exit)_\w+|_?set_\w+_enabled|set_autocast\w+|autocast_\w+_nesting|clear_autocast_cache")
_PLUMBING = re.compile(rf"getitem|item|size|\w+_body_\d+|{SWITCHES.pattern}")
_OPERATORS_NAMED = 3
_IMPORTS = {
    r"math\.": "import math",
    r"operator\.": "import operator",
    r"(inf|nan)\b": "from math import inf, nan",
    r"torch\.utils\.checkpoint": "import torch.utils.checkpoint",
}


class Line(TypedDict):
    location: str
    code: str


class GraphStep(TypedDict):
    """One node of a compiled graph."""

    name: str  # of the variable that it sets
    op: str
    code: str
    uses: list[str]
    line: Line | None
    layer: str | None


class Graph(TypedDict):
    """What `torch.compile` captured, as Python."""

    inputs: list[str]
    steps: list[GraphStep]
    outputs: list[str]
    parts: list[str]  # the lines of the functions that steps hand to checkpointing, `cond` and the like
    options: dict[str, str]  # for torch.compile, each as code
    modes: GradModes
    backward: bool  # whether the fault is in its gradients


class NarrowedGraph(TypedDict, total=False):
    """The fewest steps of a graph that were found to fail when they are compiled alone."""

    skip: str
    graph: Graph
    recipe: Recipe  # of its inputs
    verdict: Judgement
    needs_gradient: list[bool]  # for each input
    tensors: bytes  # its inputs, if random ones do not show the fault
    tried: dict[str, bool]  # whether it is right with each other backend
    is_smallest: bool  # whether the search came to its end


def graph_name(operators: Iterable[str], backward: bool = False) -> str:
    every = list(dict.fromkeys(operators))
    names = [name for name in every if not _PLUMBING.fullmatch(name)] or every
    more = f" and {len(names) - _OPERATORS_NAMED} more" if len(names) > _OPERATORS_NAMED else ""
    return f"torch.compile({', '.join(names[:_OPERATORS_NAMED])}{more}){'.backward' * backward}"


def runnable(code: str) -> str:
    """A step's code, with checkpointing's public function in the place of its operator, which takes only a graph."""
    return code.replace("torch.ops.higher_order.tag_activation_checkpoint(", "torch.utils.checkpoint.checkpoint(")


def preamble(graph: Graph) -> list[str]:
    """What its steps need besides `torch`."""
    steps = "\n".join(step["code"] for step in graph["steps"])
    parts = list(map(runnable, graph["parts"])) if re.search(r"= \w+_\d+$", steps, re.MULTILINE) else []
    code = runnable("\n".join([steps, *parts]))
    return [*(line for word, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){word}", code)), *parts]


def function_lines(graph: Graph) -> list[str]:
    """The lines that define the function `graph`."""
    body = [*(runnable(step["code"]) for step in graph["steps"]), f"return [{', '.join(graph['outputs'])}]"]
    return [*preamble(graph), f"def graph({', '.join(graph['inputs'])}):", *(f"    {line}" for line in body)]


def compile_line(graph: Graph) -> str:
    options = "".join(f", {name}={code}" for name, code in graph["options"].items())
    return f"torch.compile(graph{options})"


def random_input_lines(recipe: Recipe) -> list[str]:
    """The lines that set `inputs`, given `torch`, `device` and `dtype`."""
    words = ", ".join(word_for(recipe, entry) for entry in recipe["arguments"])
    lines = [*input_lines(recipe), f"inputs = [{words}]"]
    return [re.sub(r"\w+", lambda word: str(recipe["sizes"].get(word[0], word[0])), line) for line in lines]
