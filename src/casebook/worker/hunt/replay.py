"""Runs a recipe's call again."""

from __future__ import annotations

from typing import Any

import torch

from casebook.worker.hunt.call import Call
from casebook.worker.hunt.messages import Recipe, Variation, Verdict
from casebook.worker.hunt.source import input_lines, return_line, setting_lines
from casebook.worker.operators import check_operator

check = check_operator  # the name that chapters written by release 0.1 import from here
_MOST_SAVED_BYTES = 2**26


def replay(recipe: Recipe, variation: Variation, saved: str | None = None, **options: Any) -> Verdict:
    """`options` go to `check_operator`."""
    scope: dict[str, Any] = {"torch": torch, **recipe["sizes"], **variation.get("sizes", {})}
    scope.update(dtype=getattr(torch, recipe["dtype"]))
    scope.update(device=variation.get("device", recipe["device"]))
    values = variation.get("values", "random")
    if values == "saved":
        scope["saved"] = torch.load(saved)
    lines = input_lines(recipe, values, variation.get("portable", False))
    exec("\n".join(setting_lines(recipe, variation.get("settings", ()))), scope)
    exec("\n    ".join(["def make_inputs():", *lines, return_line(recipe)]), scope)
    options.update(layout=variation.get("layout", ""), cast=variation.get("dtype", ""))
    options.update(inference=recipe["inference"], pictures=False)
    verdict = check_operator(recipe["name"], scope["make_inputs"], **options)
    verdict.pop("ok", None)  # a worker is replaced after a wrong result, which a long search cannot afford
    return verdict


def is_worth_saving(call: Call) -> bool:
    """Made-up values may show a fault, and yet a workaround should hold for the script's own."""
    return sum(tensor.numel() * tensor.element_size() for _, tensor in call.tensors()) <= _MOST_SAVED_BYTES


def save_inputs(call: Call, path: str) -> None:
    tensors = {}
    for name, value in call.arguments.items():
        for index, item in enumerate(value if isinstance(value, (list, tuple)) else [value]):
            if isinstance(item, torch.Tensor):
                tensors[f"{name}{index}"] = item.detach().to("cpu", copy=True).contiguous()
    torch.save(tensors, path)
