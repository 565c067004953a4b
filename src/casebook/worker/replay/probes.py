"""The replays as probes. The book's side names these, and may have no torch to import."""

from __future__ import annotations

import contextlib
import io
import os
import runpy
import sys
import tempfile
from typing import Any, TypedDict

from casebook.worker.oracle.judgement import Judgement
from casebook.worker.replay.graph import Graph, NarrowedGraph
from casebook.worker.replay.recipe import Recipe, Variation, input_lines, return_line, setting_lines, specs_of


class Printed(TypedDict):
    status: int
    printed: str


def replay_call(
    recipe: Recipe, variation: Variation, saved: str | None = None, folder: str | None = None, **options: Any
) -> Judgement:
    """Make a recipe's call again, and judge it. `folder` is the session's, and `options` go to `check_operator`."""
    import torch

    from casebook.worker.operators import check_operator
    from casebook.worker.oracle.clean_process import share_through

    if folder:
        share_through(folder)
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


def cut_saved_inputs(recipe: Recipe, sizes: dict[str, int], saved: str) -> bytes:
    """The file of the script's tensors, with no more of them than these sizes need."""
    import torch

    tensors, kept = torch.load(saved), {}
    for entry in recipe["arguments"]:
        for index, spec in enumerate(specs_of(entry)):
            key = f"{entry['name']}{index}"
            if spec:
                kept[key] = tensors[key][tuple(slice(sizes.get(dim)) for dim in spec["dims"])].clone()
    stored = io.BytesIO()
    torch.save(kept, stored)
    return stored.getvalue()


def run_reproducer(files: dict[str, bytes], device: str) -> Printed:
    """Run the first of these files as its reader would."""
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(printed):
        for name, content in files.items():
            with open(os.path.join(folder, name), "wb") as file:
                file.write(content)
        sys.argv = [
            os.path.join(folder, next(iter(files))),
            device,
            "--allow-gpu-reset",
        ]  # the fault has struck already
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
            status = 0
        except SystemExit as end:
            status = int(end.code or 0)
    return {"status": status, "printed": printed.getvalue()}


def narrow_graph(graph: Graph, recipe: Recipe, saved: str, seconds: float) -> NarrowedGraph:
    from casebook.worker.replay.graph_search import narrow

    return narrow(graph, recipe, saved, seconds)
