"""What follows from a call's recipe: its tensors, their sizes, and the axes along which it can be cut."""

import math
from collections.abc import Mapping

from casebook.worker.oracle.judgement import Judgement
from casebook.worker.replay.recipe import Recipe, TensorSpec, size_of_dim, specs_of

FLOATS = ("float32", "float16", "bfloat16", "float64")
Sizes = Mapping[str, int]


def spell_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{axis} = {size:,}" for axis, size in sizes.items())


def dim_in_output(recipe: Recipe, judgement: Judgement, axis: str) -> int:
    """Where an axis that the work can be cut along lies in the wrong output. Negative if it is summed away."""
    places, index = recipe["cuts"][axis], judgement.get("output", "").rstrip("]").partition("[")[2]
    return int(places[min(int(index or 0), len(places) - 1)])


def tensor_specs(recipe: Recipe) -> list[TensorSpec]:
    return [spec for entry in recipe["arguments"] for spec in specs_of(entry) if spec]


def largest_tensor(recipe: Recipe, sizes: Sizes) -> int:
    """Roughly how many elements the call's largest tensor has. That may be a product's result."""
    shapes = [spec["dims"] for spec in tensor_specs(recipe)]
    shapes.append([axis for axis, places in recipe["cuts"].items() if places[0] >= 0])
    return max(math.prod(size_of_dim(dim, dict(sizes)) for dim in dims) for dims in shapes)
