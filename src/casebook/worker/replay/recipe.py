"""A call as plain data, and the lines of Python that make it again. Replays, reproducers and chapters run these."""

from __future__ import annotations

import re
from typing import Iterable, Literal, TypedDict

from casebook.worker.oracle.families import STATISTICS

_STRIDED = [
    "def strided(values, strides, offset=0):",
    "    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides))",
    "    return values.new_zeros(length).as_strided(values.shape, strides, offset).copy_(values)",
]
_TERM = re.compile(r"(- )?(\w+)(?: \* (\d+) // (\d+))?")


class Strides(TypedDict):
    strides: list[str]  # expressions of the axes
    offset: int


class TensorSpec(TypedDict):
    dims: list[str]  # an axis, an expression or a number for each
    dtype: str
    on_device: bool
    expanded: list[int]  # the dims whose stride is zero
    layout: Literal["channels_last", "transposed"] | Strides | None
    values: dict[str, float]  # "low", "high" and "common"; for real numbers also "mean" and "deviation"
    limit: str | None  # the axis that its indices point into


class RecipeArgument(TypedDict, total=False):
    """One argument of a call. It has one of `tensor`, `tensors` and `code`."""

    name: str
    variable: str
    keyword: bool
    tensor: TensorSpec
    tensors: list[TensorSpec | None]
    code: str
    made: str  # the code for a tensor whose values must fit the sizes, as offsets must
    wide: str  # the code for the float64 reference, where that differs


class ForwardCall(TypedDict):
    """The line that makes those arguments of a backward operator which must fit each other."""

    makes: list[str]
    line: str


class Recipe(TypedDict):
    """How to make a call again at any size."""

    name: str
    family: str
    sizes: dict[str, int]
    cuts: dict[str, list[int]]  # as in `Axes`
    dtype: str
    device: str
    shapes: list[list[int]]
    arguments: list[RecipeArgument]
    forward: ForwardCall | None
    written: list[str]
    formula: str | None  # the function in `formulas` that stands in for its float64 form
    settings: list[str]  # lines of Python
    inference: bool


class Variation(TypedDict, total=False):
    """What a replay changes in a recipe."""

    sizes: dict[str, int]
    dtype: str
    values: str
    layout: str
    settings: list[str]
    device: str
    portable: bool


def stand_ins(recipe: Recipe) -> list[str]:
    """The values that may show a fault in place of the script's own. "missing" is random, with one NaN."""
    has_nan = any("missing" in entry["tensor"]["values"] for entry in recipe["arguments"] if "tensor" in entry)
    return ["random", "constant", *["missing"] * has_nan]


def input_lines(recipe: Recipe, values: str = "random", portable: bool = False) -> list[str]:
    """Lines that make each tensor argument, given `torch`, `device`, `dtype` and a variable for each axis.

    `values` is a stand-in, "normal" or "saved". With `portable`, a seed gives the same numbers on any device.
    """
    forward = recipe["forward"] or {"makes": [], "line": ""}
    early: list[str] = []
    late: list[str] = []
    for entry in recipe["arguments"]:
        if "code" in entry or entry["name"] in forward["makes"]:
            continue
        made = [
            _tensor(recipe, spec, f"{entry['name']}{index}", values, portable) if spec else "None"
            for index, spec in enumerate(specs_of(entry))
        ]
        code = made[0] if "tensor" in entry else f"[{', '.join(made)}]"
        if "made" in entry and not (values == "saved" and entry["tensor"]["limit"]):
            code = f"({entry['made']}).to(device, torch.{entry['tensor']['dtype']})"
        lines = late if "forward.shape" in code else early
        lines.append(f"{entry['variable']} = {code}")
        if values == "missing" and "tensor" in entry and "missing" in entry["tensor"]["values"]:
            lines.append(f"{entry['variable']}[{', '.join('0' for _ in entry['tensor']['dims']) or '()'}] = torch.nan")
    lines = [*early, *filter(None, [forward["line"]]), *late]
    return [*_STRIDED, *lines] if any("strided(" in line for line in lines) else lines


def specs_of(entry: RecipeArgument) -> list[TensorSpec | None]:
    return [entry["tensor"]] if "tensor" in entry else entry.get("tensors", [])


def size_of_dim(dim: str, sizes: dict[str, int]) -> int:
    """Evaluate a dim, a sum of scaled axes and numbers. An axis that only the forward call knows counts as 1."""
    total = 0
    for sign, name, times, over in _TERM.findall(dim) if "forward" not in dim else [("", "1", "", "")]:
        term = (int(name) if name.isdigit() else sizes[name]) * int(times or 1) // int(over or 1)
        total += -term if sign else term
    return total


def setting_lines(recipe: Recipe, more: Iterable[str] = ()) -> list[str]:
    lines = [*recipe["settings"], *more]
    return ["import os", *lines] if any(line.startswith("os.") for line in lines) else lines


def word_for(recipe: Recipe, entry: RecipeArgument) -> str:
    """An argument as it stands in the call."""
    made = recipe["forward"] and entry["name"] in recipe["forward"]["makes"]
    return str(entry["name"] if made else entry.get("code", entry["variable"]))


def return_line(recipe: Recipe) -> str:
    args = [word_for(recipe, entry) for entry in recipe["arguments"] if not entry["keyword"]]
    kwargs = [f'"{entry["name"]}": {word_for(recipe, entry)}' for entry in recipe["arguments"] if entry["keyword"]]
    return f"return [{', '.join(args)}], {{{', '.join(kwargs)}}}"


def _tensor(recipe: Recipe, spec: TensorSpec, key: str, values: str, portable: bool) -> str:
    expanded = spec["expanded"]
    dims = ["1" if place in expanded else dim for place, dim in enumerate(spec["dims"])]
    inexact = "deviation" in spec["values"]
    follows = inexact and spec["dtype"] == recipe["dtype"]
    dtype = "dtype" if follows else f"torch.{spec['dtype']}"
    if follows and key[:-1] in STATISTICS and spec["dtype"] == "float32" and recipe["device"] != "cpu":
        dtype = "torch.promote_types(dtype, torch.float32)"
    device = "device" if spec["on_device"] else '"cpu"'
    shape = ", ".join(dims) or "()"
    if values == "saved":
        code = f'saved["{key}"][{", ".join(":" + dim for dim in dims) or "..."}]'
        code += f".clamp(max={spec['limit']} - 1)" if spec["limit"] else ""
        code += f".to({device}, {dtype}, copy=True).contiguous()"
    elif portable and inexact and "complex" not in dtype:
        code = f"torch.empty({shape}).{_fill(spec, values)}.to({device}, {dtype})"
    elif portable:
        code = f"torch.empty({shape}, dtype={dtype}).{_fill(spec, values)}.to({device})"
    else:
        code = f"torch.empty({shape}, dtype={dtype}, device={device}).{_fill(spec, values)}"

    arranged = spec["layout"]
    if arranged == "channels_last":
        code += ".contiguous(memory_format=torch.channels_last)"
    elif arranged == "transposed":
        code += ".mT.contiguous().mT"
    elif isinstance(arranged, dict):
        offset = f", {arranged['offset']}" if arranged["offset"] else ""
        code = f"strided({code}, [{', '.join(arranged['strides'])}]{offset})"
    return code + (f".expand({', '.join(spec['dims'])})" if expanded else "")


def _fill(spec: TensorSpec, values: str) -> str:
    figures, limit = spec["values"], spec["limit"]
    low, high = figures["low"], figures["high"]
    if "deviation" not in figures:
        end = min(high + 1, 2**63 - 1)  # random_ takes signed ends, also for uint64
        if values == "constant" or low == high or low >= end:
            only = max(figures["common"], 0) if limit else figures["common"]
            return f"fill_(min({only}, {limit} - 1))" if limit and only else f"fill_({only})"
        return f"random_(min({end}, {limit}))" if limit else f"random_({low}, {end})"
    if values == "normal":
        return "uniform_(0.5, 1.5)" if low > 0 else "normal_()"
    if low == high or values == "constant":
        return f"fill_({low if low == high else figures['common']})"
    if low >= 0 and figures["deviation"] > 0.05 * high:
        return f"uniform_({low}, {high})"
    return f"normal_({figures['mean']}, {figures['deviation']})" + (".abs_()" if low >= 0 else "")
