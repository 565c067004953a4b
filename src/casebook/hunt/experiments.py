"""Changes one thing at a time in a fault's call, to learn what the fault needs and what avoids it."""

import itertools
import math
import re
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from casebook.hunt.replaying import SLOW_SECONDS, Replayer
from casebook.terminal import progress
from casebook.watching.faults import FLOATS, Experiment, Fault, dim_in_output, largest_tensor, tensor_specs
from casebook.worker.replay.recipe import Recipe, Variation

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_SECONDS = 60.0
_TILES = (8, 16, 32, 64, 128, 256)
_PADDED_WITH_ZEROS = ("inner", "channels", "filters")  # zeros there add nothing to a sum
_USES_BLAS = re.compile(r"\w*mm\w*|linear|matmul|addmv|mv")
_USES_DNN = re.compile(r"\w*conv(?!ert)\w*")
_Result = Literal["right", "fails", "cannot run"]


class _Change(NamedTuple):
    label: str
    variation: Variation
    advice: str = ""
    remainder: Variation | None = None  # a call that following the advice makes as well


def run_experiments(replayer: Replayer, vendor: str) -> None:
    """At the script's own sizes, since that is where a workaround must hold."""
    progress("  trying types, layouts, libraries and values")
    fault, recipe = replayer.fault, replayer.recipe
    changes = itertools.chain(
        _chunks(fault, recipe),
        _types(fault, recipe),
        _layouts(recipe),
        _paddings(replayer) if fault.kind != "lost precision" else (),
        _device_and_values(fault, recipe),
        _libraries(recipe, vendor == "amd"),  # last, as a setting stays with its worker
    )
    seconds = _SECONDS * replayer.stack.patience
    deadline = time.monotonic() + seconds
    for change in changes:
        if time.monotonic() > deadline:
            fault.remarks.append(f"The search for workarounds was stopped after {seconds:g} s.")
            break
        fault.experiments.append(Experiment(change.label, _result(replayer, change), change.variation, change.advice))


def _result(replayer: Replayer, change: _Change) -> _Result:
    """Advice must hold for every call that it leads to, and for the script's own values where those were kept."""
    fault, variations = replayer.fault, [change.variation, *filter(None, [change.remainder])]
    grows = any(size > replayer.recipe["sizes"][axis] for axis, size in change.variation.get("sizes", {}).items())
    if change.advice and fault.saved and fault.values != "saved" and not grows:
        variations.append({**change.variation, "values": "saved"})
    results = (_result_of_one(replayer, variation) for variation in variations)
    return next((result for result in results if result != "right"), "right")


def _result_of_one(replayer: Replayer, variation: Variation) -> _Result:
    outcome = replayer.replay(variation, fresh="settings" in variation)
    failed = outcome.get("failures") or outcome.status == "crashed" or replayer.shows_fault(outcome)
    if failed or outcome.get("kind") == "rough":
        return "fails"
    # On an emulator, work that the CPU did in place of AMD's kernels cannot vouch for a card.
    stood_in = outcome.activity and not outcome.activity.ran_a_kernel and "device" not in variation
    return "right" if outcome.ok and not stood_in else "cannot run"


def _chunks(fault: Fault, recipe: Recipe) -> Iterator[_Change]:
    limits = {edge.axis: edge.last_good for edge in fault.edges}
    for product in filter(None, (edge.product for edge in fault.edges)):
        elements = math.prod(recipe["sizes"][axis] for axis in product.axes)
        limits |= {axis: product.last_good * recipe["sizes"][axis] // elements for axis in product.axes}
    for axis, limit in limits.items():
        if axis in recipe["cuts"] and limit > 1:
            # An error that grows by degrees is already near the limit at its edge, so keep well below it.
            size = 2 ** (limit.bit_length() - 2) if fault.kind == "lost precision" else limit
            then = " and combine the parts in float32" if dim_in_output(fault, axis) < 0 else ""
            advice, rest = f"split {axis} into chunks of at most {size:,}{then}", recipe["sizes"][axis] % size
            yield _Change(
                f"{axis} = {size:,}", {"sizes": {axis: size}}, advice, {"sizes": {axis: rest}} if rest else None
            )


def _paddings(replayer: Replayer) -> Iterator[_Change]:
    """A fault in the last, partial tile goes away at a round size."""
    for axis, size in replayer.recipe["sizes"].items():
        # More values in a softmax, a norm or a mean would change the answer.
        harmless = axis in _PADDED_WITH_ZEROS or (
            axis in replayer.recipe["cuts"] and replayer.recipe["cuts"][axis][0] >= 0
        )
        can_grow = harmless and replayer.fault.values != "saved" and (size > 1 or axis == "rows")
        if can_grow and (padded := _round_size_that_is_right(replayer, axis, size)):
            yield _Change(f"{axis} = {padded:,}", {"sizes": {axis: padded}}, f"pad {axis} to {padded:,}")


def _round_size_that_is_right(replayer: Replayer, axis: str, size: int) -> int | None:
    rounded = [math.ceil(size / tile) * tile for tile in _TILES]
    for padded in dict.fromkeys(padded for padded in rounded if size < padded <= max(2 * size, 64)):
        outcome = replayer.replay({"sizes": {axis: padded}})
        if replayer.shows_fault(outcome) is False:
            return padded
        if outcome.seconds > SLOW_SECONDS:  # go on only if the roundest size shows that padding can help
            helps = padded >= 128 and replayer.shows_fault(replayer.replay({"sizes": {axis: rounded[-1]}})) is False
            if not helps:
                break
    return None


def _types(fault: Fault, recipe: Recipe) -> Iterator[_Change]:
    for dtype in FLOATS if recipe["dtype"] in FLOATS else ():
        # A type with fewer digits passes only because less is asked of it.
        narrower = _DIGITS[dtype] < _DIGITS[recipe["dtype"]]
        if dtype != recipe["dtype"] and not (narrower and _is_within_its_rounding(fault, dtype)):
            yield _Change(dtype, {"dtype": dtype}, f"run it in {dtype}")


def _is_within_its_rounding(fault: Fault, dtype: str) -> bool:
    return fault.kind == "lost precision" or 0 < fault.verdict.get("error", 0) < 20 * 2.0 ** -_DIGITS[dtype]


def _layouts(recipe: Recipe) -> Iterator[_Change]:
    specs = tensor_specs(recipe)
    if any(spec["layout"] or spec["expanded"] for spec in specs):
        yield _Change("contiguous inputs", {"layout": "contiguous"}, "call .contiguous() on its inputs")
    images = [spec for spec in specs if len(spec["dims"]) == 4 and "height" in spec["dims"]]
    if any(spec["layout"] != "channels_last" for spec in images):
        yield _Change("channels-last inputs", {"layout": "channels_last"}, "use memory_format=torch.channels_last")


def _device_and_values(fault: Fault, recipe: Recipe) -> Iterator[_Change]:
    on_gpu, elements = recipe["device"] != "cpu", largest_tensor(recipe, recipe["sizes"])
    if on_gpu and elements <= 2**24:
        yield _Change("on the CPU", {"device": "cpu"}, "run it on the CPU")
    for values, label in (("normal", "standard random values"), ("constant", "one value throughout")):
        if tensor_specs(recipe) and values != fault.values and (on_gpu or elements <= 2**26):
            yield _Change(label, {"values": values})


def _libraries(recipe: Recipe, amd: bool) -> Iterator[_Change]:
    on_gpu, uses_blas = recipe["device"] != "cpu", _USES_BLAS.fullmatch(recipe["family"])
    if on_gpu and uses_blas:
        for library, on_rocm in (("cublas", "rocBLAS"), ("cublaslt", "hipBLASLt")):
            line = f'torch.backends.cuda.preferred_blas_library("{library}")'
            yield _Change(on_rocm if amd else library, {"settings": [line]}, f"call {line}")
    if _USES_DNN.fullmatch(recipe["family"]) or (uses_blas and not on_gpu):
        backend, library = ("cudnn", "MIOpen" if amd else "cuDNN") if on_gpu else ("mkldnn", "oneDNN")
        line = f"torch.backends.{backend}.enabled = False"
        yield _Change(f"{library} off", {"settings": [line]}, f"set {line}")
