"""Reads a graph that Dynamo has captured: what keeps it from being checked, its dropout, and its steps as Python."""

from __future__ import annotations

import copy
import inspect
import operator
import re
from typing import Any, Iterator

import torch

from casebook.worker.oracle.judgement import GradModes
from casebook.worker.replay.graph import DRAWS, Graph, GraphStep
from casebook.worker.watch.places import Places

_OBSTACLES = {
    r"c10d|torch\.distributed": "it holds a collective, which cannot be run again",
    "triton_kernel_wrapper": "it holds a hand-written Triton kernel, which has no float64 form",
}
# Where a built-in function takes its rate of dropout. One written in Python has a signature to tell.
_RATE_AT = {"scaled_dot_product_attention": ("dropout_p", 4), "native_dropout": ("p", 1), "dropout": ("p", 1)}
_PART = "inner_"  # Dynamo fails on a global that has the name which it would give to a part of its own


def obstacle_in(module: Any) -> str:
    """Why the graph cannot be checked, if it cannot."""
    targets = " ".join(f"{getattr(node.target, '__module__', '')}.{node.target}" for node in _all_nodes(module))
    found = next((why for words, why in _OBSTACLES.items() if re.search(words, targets)), "")
    calls_modules = any(node.op == "call_module" for node in _all_nodes(module))
    return found or ("it calls the model's own modules" if calls_modules else "")


def copy_of(module: Any) -> Any:
    """A copy of a graph with its own nodes, which shares whatever tensors the graph holds."""
    copied = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, part in list(copied.named_children()):
        if isinstance(part, torch.fx.GraphModule):
            setattr(copied, name, copy_of(part))
    copied.meta.update(module.meta)
    vars(copied).update({name: value for name, value in vars(module).items() if name not in vars(copied)})
    return copied


def take_held_tensors_as_inputs(module: Any) -> list[Any]:
    """Make inputs of the tensors that a graph holds, as an optimiser's does. Returns them in order."""
    graph = module.graph
    held: list[tuple[Any, Any]] = []
    first_step = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        if isinstance(value := operator.attrgetter(node.target)(module), torch.Tensor):
            with graph.inserting_before(first_step):
                node.replace_all_uses_with(graph.placeholder(f"held{len(held)}"))
            held.append((node, value))
    for node, _ in held:
        graph.erase_node(node)
    module.recompile()
    return [value for _, value in held]


def operators_in(module: Any) -> list[str]:
    return [_name_of(node) for node in module.graph.nodes if node.op.startswith("call_")]


def draws_numbers(module: Any) -> bool:
    return any(DRAWS.fullmatch(_name_of(node)) for node in _all_nodes(module) if node.op.startswith("call_"))


def drop_dropout(module: Any) -> bool:
    """Set each rate of dropout to zero. Returns whether any was at work."""
    nodes = [node for node in _all_nodes(module) if node.op == "call_function"]
    dropped = [node for node in nodes if _set_rate_to_zero(node)]
    for part in _graph_modules(module) if dropped else ():
        part.recompile()
    return bool(dropped)


def _set_rate_to_zero(node: Any) -> bool:
    name, given = _name_of(node), {**dict(enumerate(node.args)), **node.kwargs}
    if inspect.isfunction(node.target):
        places = {name: place for place, name in enumerate(inspect.signature(node.target).parameters)}
        keyword = "p" if "dropout" in name else "dropout_p"
        place, training = places.get(keyword), given.get("training", given.get(places.get("training"), True))
    else:
        keyword, place = _RATE_AT.get("dropout" if re.search("(feature|alpha)_dropout", name) else name, ("", None))
        training = given.get("train", given.get(2)) if keyword == "p" else True
    if place is None or training is False or given.get(keyword, given.get(place, keyword == "p")) == 0:
        return False
    if place < len(node.args):
        node.update_arg(place, 0.0)
    else:
        node.update_kwarg(keyword, 0.0)
    return True


def compile_options(backend: Any, module: Any) -> dict[str, str]:
    """The arguments of `torch.compile` that choose this backend again."""
    name = getattr(backend, "compiler_name", "inductor")
    options = {} if name == "inductor" else {"backend": repr(name)}
    settings = getattr(backend, "config", None)
    if isinstance(settings, dict):
        plain = {key: value for key, value in settings.items() if isinstance(value, (bool, int, str))}
        options.update({"options": repr(plain)} if plain else {})
    examples = [node.meta.get("example_value") for node in module.graph.nodes if node.op == "placeholder"]
    if any(isinstance(example, torch.SymInt) for example in examples):
        options["dynamic"] = "True"
    return options


def as_python(module: Any, options: dict[str, str], modes: GradModes, backward: bool, places: Places) -> Graph:
    """Write a graph as Python. Variables are named for their operators, so that no name of the user's is shared."""
    graph = _renamed(module.graph)
    parts = [line for name, part in module.named_children() for line in _as_function(name, part)]
    working = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    steps = [
        GraphStep(
            name=node.name,
            op=_name_of(node),
            code=code,
            uses=[used.name for used in node.all_input_nodes],
            line=places.in_trace(node.meta.get("stack_trace") or ""),
            layer=_layer_of(node),
        )
        for node, code in zip(working, _statements(graph))
    ]
    inputs = [node.name for node in graph.nodes if node.op == "placeholder"]
    outputs = [used.name for node in graph.nodes if node.op == "output" for used in node.all_input_nodes]
    return Graph(
        inputs=inputs, steps=steps, outputs=outputs, parts=parts, options=options, modes=modes, backward=backward
    )


def _renamed(graph: Any) -> Any:
    renamed = copy.deepcopy(graph)
    for number, node in enumerate(renamed.nodes):
        node.type = None
        if node.op == "placeholder":
            node.name = node.target = f"x{number}"
        elif node.op != "output":
            node.name = re.sub(r"\W", "_", f"{'part' if node.op == 'get_attr' else _name_of(node)}_{number}")
    return renamed


def _statements(graph: Any) -> list[str]:
    """A statement for each node but the inputs, without the clauses that free variables."""
    lines = graph.python_code("self").src.partition("def forward(")[2].splitlines()[1:]
    statements = [
        "; ".join(part for part in line.strip().split(";  ") if not part.endswith(" = None")) for line in lines
    ]
    return [
        re.sub(r"\bself\.", _PART, re.sub(r"(?<![\w.])device\(", "torch.device(", text)) for text in statements if text
    ]


def _as_function(name: str, module: Any) -> list[str]:
    graph = _renamed(module.graph)
    inner = [line for part_name, part in module.named_children() for line in _as_function(part_name, part)]
    inputs = ", ".join(node.name for node in graph.nodes if node.op == "placeholder")
    return [f"def {_PART}{name}({inputs}):", *(f"    {line}" for line in [*inner, *_statements(graph)])]


def _layer_of(node: Any) -> str | None:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    # Dynamo spells a path from a local variable, as in L['self']._modules['encoder'].layers[0].
    words = (
        [word for word in re.findall(r"\w+", paths[-1])[2:] if word not in ("_modules", "__dict__", "_orig_mod")]
        if paths
        else []
    )
    return ".".join(words) or None


def _name_of(node: Any) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")
    return str(name).split(".")[0]


def _graph_modules(module: Any) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]


def _all_nodes(module: Any) -> Iterator[Any]:
    for part in _graph_modules(module):
        yield from part.graph.nodes
