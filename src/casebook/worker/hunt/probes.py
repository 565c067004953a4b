"""The replays as probes. The book's side names these, and may have no torch to import."""

from __future__ import annotations

import contextlib
import io
import os
import runpy
import sys
import tempfile
from typing import Any, TypedDict

from casebook.worker.hunt.messages import Recipe, Variation, Verdict
from casebook.worker.hunt.source import specs_of


class Printed(TypedDict):
    status: int
    printed: str


def replay_call(recipe: Recipe, variation: Variation, saved: str | None, folder: str, **options: Any) -> Verdict:
    from casebook.worker.hunt.referee import share_through
    from casebook.worker.hunt.replay import replay

    share_through(folder)
    return replay(recipe, variation, saved, **options)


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
        sys.argv = [os.path.join(folder, next(iter(files))), device]
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
            status = 0
        except SystemExit as end:
            status = int(end.code or 0)
    return {"status": status, "printed": printed.getvalue()}
