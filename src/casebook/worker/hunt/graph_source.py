"""Writes a compiled graph as Python. Its replays and its reproducer run these same lines."""

from __future__ import annotations

import re
from typing import Iterable

from casebook.worker.hunt.messages import Graph, Recipe
from casebook.worker.hunt.source import input_lines, word_for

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


def graph_name(operators: Iterable[str], backward: bool = False) -> str:
    every = list(dict.fromkeys(operators))
    names = [name for name in every if not _PLUMBING.fullmatch(name)] or every
    more = f" and {len(names) - _OPERATORS_NAMED} more" if len(names) > _OPERATORS_NAMED else ""
    return f"torch.compile({', '.join(names[:_OPERATORS_NAMED])}{more}){'.backward' * backward}"


def runnable(code: str) -> str:
    """Checkpointing's own operator takes only a graph, where its public function takes any."""
    return code.replace("torch.ops.higher_order.tag_activation_checkpoint(", "torch.utils.checkpoint.checkpoint(")


def preamble(graph: Graph) -> list[str]:
    """What its steps need besides `torch`."""
    steps = "\n".join(step["code"] for step in graph["steps"])
    parts = list(map(runnable, graph["parts"])) if re.search(r"= \w+_\d+$", steps, re.MULTILINE) else []
    code = runnable("\n".join([steps, *parts]))
    return [*(line for word, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){word}", code)), *parts]


def function_lines(graph: Graph) -> list[str]:
    """They define `graph`."""
    body = [*(runnable(step["code"]) for step in graph["steps"]), f"return [{', '.join(graph['outputs'])}]"]
    return [*preamble(graph), f"def graph({', '.join(graph['inputs'])}):", *(f"    {line}" for line in body)]


def compile_line(graph: Graph) -> str:
    options = "".join(f", {name}={code}" for name, code in graph["options"].items())
    return f"torch.compile(graph{options})"


def random_input_lines(recipe: Recipe) -> list[str]:
    """They set `inputs`, given `torch`, `device` and `dtype`."""
    words = ", ".join(word_for(recipe, entry) for entry in recipe["arguments"])
    lines = [*input_lines(recipe), f"inputs = [{words}]"]
    return [re.sub(r"\w+", lambda word: str(recipe["sizes"].get(word[0], word[0])), line) for line in lines]
