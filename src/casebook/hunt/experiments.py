"""Changes one thing at a time in a fault's call, to learn what the fault needs and what avoids it."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

from casebook.faults.trials import Point, Trials, has_failed
from casebook.hunt.recipes import FLOATS, dim_in_output, largest_tensor, tensor_specs
from casebook.hunt.replay import SLOW_SECONDS, Replay
from casebook.hunt.shrinker import SEARCH_SECONDS, Shrunk
from casebook.stack import Outcome
from casebook.terminal import progress
from casebook.worker.oracle.families import is_matrix_product
from casebook.worker.replay.recipe import Recipe, Variation

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_TILES = (8, 16, 32, 64, 128, 256)
_PADDED_WITH_ZEROS = ("inner", "channels", "filters")  # zeros there add nothing to a sum
_USES_DNN = re.compile(r"\w*conv(?!ert)\w*")
Result = Literal["right", "fails", "cannot run"]


@dataclass(frozen=True)
class Experiment:
    """The script's call with one thing changed."""

    change: str
    result: Result
    variation: Variation
    advice: str = ""  # what a user would do, if it is right


class _Change(NamedTuple):
    label: str
    variation: Variation
    advice: str = ""
    remainder: Variation | None = None  # a call that following the advice makes as well


def run_experiments(replay: Replay, shrunk: Shrunk, vendor: str) -> tuple[list[Experiment], bool]:
    """Tries each change at the script's own sizes, where a workaround must hold. Also says whether the time ran out."""
    progress("  trying libraries, types, layouts and values")

    def call(variation: Point, /, **options: Any) -> Outcome:
        # A setting would stay with its worker.
        return replay.run(cast(Variation, variation), **options, fresh="settings" in variation)

    trials, recipe = Trials(replay.stack, call, has_failed, SEARCH_SECONDS), replay.recipe
    changes = itertools.chain(
        _chunks(shrunk, recipe),
        _libraries(recipe, vendor == "amd"),
        _types(shrunk, recipe),
        _layouts(recipe),
        () if shrunk.is_gradual else _paddings(replay, trials),
        _device_and_values(replay.alarm.values, recipe),
    )
    experiments = []
    for change in changes:
        result = _result(replay, trials, change)
        if trials.ran_out_of_time:
            break
        experiments.append(Experiment(change.label, result, change.variation, change.advice))
    return experiments, trials.ran_out_of_time


def _result(replay: Replay, trials: Trials, change: _Change) -> Result:
    """Try a change on every call that its advice leads to, and on the script's own values where those were kept."""
    alarm, variations = replay.alarm, [change.variation, *filter(None, [change.remainder])]
    grows = any(size > replay.recipe["sizes"][axis] for axis, size in change.variation.get("sizes", {}).items())
    if change.advice and alarm.saved and alarm.values != "saved" and not grows:
        variations.append({**change.variation, "values": "saved"})
    results = (_result_of_one(trials, variation, replay.recipe["family"]) for variation in variations)
    return next((result for result in results if result != "right"), "right")


def _result_of_one(trials: Trials, variation: Variation, family: str) -> Result:
    if (failed := trials.fails(variation)) is None or not (known := trials.known(variation)):
        return "cannot run"
    if failed or known.outcome.get("kind") == "rough":
        return "fails"
    # On an emulator, work that the CPU did in place of AMD's kernels cannot vouch for a card.
    # Making a backward call's inputs runs the forward one, so it is not enough that some kernel ran.
    activity = None if "device" in variation else known.outcome.activity
    stood_in = activity and (not activity.ran_a_kernel or family in activity.on_cpu.keys() - activity.on_amd.keys())
    return "cannot run" if stood_in or known.outcome.get("skip") else "right"


def _chunks(shrunk: Shrunk, recipe: Recipe) -> Iterator[_Change]:
    limits = {edge.axis: edge.last_good for edge in shrunk.edges}
    for product in filter(None, (edge.product for edge in shrunk.edges)):
        elements = math.prod(recipe["sizes"][axis] for axis in product.axes)
        limits |= {axis: product.last_good * recipe["sizes"][axis] // elements for axis in product.axes}
    for axis, limit in limits.items():
        if axis in recipe["cuts"] and limit > 1:
            # An error that grows by degrees is already near the limit at its edge, so keep well below it.
            size = 2 ** (limit.bit_length() - 2) if shrunk.is_gradual else limit
            then = " and combine the parts in float32" if dim_in_output(recipe, shrunk.judgement, axis) < 0 else ""
            advice, rest = f"split {axis} into chunks of at most {size:,}{then}", recipe["sizes"][axis] % size
            yield _Change(
                f"{axis} = {size:,}", {"sizes": {axis: size}}, advice, {"sizes": {axis: rest}} if rest else None
            )


def _paddings(replay: Replay, trials: Trials) -> Iterator[_Change]:
    """A fault in the last, partial tile goes away at a round size."""
    for axis, size in replay.recipe["sizes"].items():
        # More values in a softmax, a norm or a mean would change the answer.
        harmless = axis in _PADDED_WITH_ZEROS or (axis in replay.recipe["cuts"] and replay.recipe["cuts"][axis][0] >= 0)
        can_grow = harmless and replay.alarm.values != "saved" and (size > 1 or axis == "rows")
        if can_grow and (padded := _round_size_that_is_right(trials, axis, size)):
            yield _Change(f"{axis} = {padded:,}", {"sizes": {axis: padded}}, f"pad {axis} to {padded:,}")


def _round_size_that_is_right(trials: Trials, axis: str, size: int) -> int | None:
    rounded = [math.ceil(size / tile) * tile for tile in _TILES]
    for padded in dict.fromkeys(padded for padded in rounded if size < padded <= max(2 * size, 64)):
        if trials.fails({"sizes": {axis: padded}}) is False:
            return padded
        if trials.ran_out_of_time:
            break
        # A slow search goes on only if the roundest size shows that padding can help.
        is_slow = trials.outcomes[-1].seconds > SLOW_SECONDS
        if is_slow and (padded < 128 or trials.fails({"sizes": {axis: rounded[-1]}}) is not False):
            break
    return None


def _types(shrunk: Shrunk, recipe: Recipe) -> Iterator[_Change]:
    for dtype in FLOATS if recipe["dtype"] in FLOATS else ():
        # A type with fewer digits passes only because less is asked of it.
        narrower = _DIGITS[dtype] < _DIGITS[recipe["dtype"]]
        if dtype != recipe["dtype"] and not (narrower and _is_within_its_rounding(shrunk, dtype)):
            yield _Change(dtype, {"dtype": dtype}, f"run it in {dtype}")


def _is_within_its_rounding(shrunk: Shrunk, dtype: str) -> bool:
    return shrunk.is_gradual or 0 < shrunk.judgement.get("error", 0) < 20 * 2.0 ** -_DIGITS[dtype]


def _layouts(recipe: Recipe) -> Iterator[_Change]:
    specs = tensor_specs(recipe)
    if any(spec["layout"] or spec["expanded"] for spec in specs):
        yield _Change("contiguous inputs", {"layout": "contiguous"}, "call .contiguous() on its inputs")
    images = [spec for spec in specs if len(spec["dims"]) == 4 and "height" in spec["dims"]]
    if any(spec["layout"] != "channels_last" for spec in images):
        yield _Change("channels-last inputs", {"layout": "channels_last"}, "use memory_format=torch.channels_last")


def _device_and_values(own_values: str, recipe: Recipe) -> Iterator[_Change]:
    on_gpu, elements = recipe["device"] != "cpu", largest_tensor(recipe, recipe["sizes"])
    if on_gpu and elements <= 2**24:
        yield _Change("on the CPU", {"device": "cpu"}, "run it on the CPU")
    for values, label in (("normal", "standard random values"), ("constant", "one value throughout")):
        if tensor_specs(recipe) and values != own_values and (on_gpu or elements <= 2**26):
            yield _Change(label, {"values": values})


def _libraries(recipe: Recipe, amd: bool) -> Iterator[_Change]:
    on_gpu, uses_blas = recipe["device"] != "cpu", is_matrix_product(recipe["family"])
    if on_gpu and uses_blas:
        for library, on_rocm in (("cublas", "rocBLAS"), ("cublaslt", "hipBLASLt")):
            line = f'torch.backends.cuda.preferred_blas_library("{library}")'
            yield _Change(on_rocm if amd else library, {"settings": [line]}, f"call {line}")
    if _USES_DNN.fullmatch(recipe["family"]) or (uses_blas and not on_gpu):
        backend, library = ("cudnn", "MIOpen" if amd else "cuDNN") if on_gpu else ("mkldnn", "oneDNN")
        line = f"torch.backends.{backend}.enabled = False"
        yield _Change(f"{library} off", {"settings": [line]}, f"set {line}")
