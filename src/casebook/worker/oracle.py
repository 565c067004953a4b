"""Decides whether an output is right. It works where the output is, on torch tensors and NumPy arrays alike.

These are plain functions, so that a reproducer can carry the ones it calls.
"""

from __future__ import annotations

import math
from typing import Any

# Stored in every run. Raise it when a verdict on the same numbers may change, which makes older runs stale.
VERSION = 1
# Exact in fp32, fp16 and bf16, and no likely answer.
UNWRITTEN = -28672.0
# AMD's kernels sum in other orders than those that the bound was measured on.
HEADROOM = 4.0


def judge(output: Any, reference: Any, bound: Any) -> dict[str, Any]:
    """Compare each element with a float64 `reference`, allowing `bound`, an array like it or a number.

    A reference with fewer rows than the output repeats down it.
    """
    xp = _library(output)
    output = output.reshape(len(output), -1) if output.ndim else output.reshape(1, 1)
    reference = _float64(reference, output).reshape(-1, output.shape[1])
    bound = _float64(bound, output)
    bound = bound.reshape(reference.shape) if bound.ndim else xp.zeros_like(reference) + bound
    step = _chunk_rows(output)
    if len(reference) < len(output):
        step = max(step // len(reference), 1) * len(reference)
        reference, bound = (xp.vstack([part] * (step // len(part))) for part in (reference, bound))

    def expected(start: int, stop: int) -> tuple[Any, Any]:
        rows = slice(start % len(reference), start % len(reference) + stop - start)
        return reference[rows], bound[rows]

    return _grade(output, expected, step)


def judge_product(output: Any, a: Any, b: Any, bias: Any = None) -> dict[str, Any]:
    """Check `output` against `a @ b + bias`, with a reference made on the same device and spot-checked on the CPU."""
    step = min(_chunk_rows(output), max(_chunk_rows(a), 64))
    wide_b = _float64(b, output)
    verdict = _grade(output, lambda start, stop: product_reference(a[start:stop], wide_b, bias, output), step)

    # The device must not grade itself alone.
    rows = {round(index * (len(a) - 1) / 15) for index in range(16)} | {verdict["first_wrong_row"] or 0}
    rows_checked = sorted(rows)
    host = [part.cpu() if hasattr(part, "cpu") else part for part in (output[rows_checked], a[rows_checked], b, bias)]
    spot = judge(host[0], *product_reference(host[1], host[2], host[3], output))
    if verdict["ok"] and not spot["ok"]:
        row = rows_checked[spot["first_wrong_row"]]
        summary = f"the device agrees with its own float64 reference, but the CPU finds row {row:,} wrong"
        return {**spot, "first_wrong_row": row, "last_wrong_row": None, "summary": summary}
    if spot["ok"] and not verdict["ok"]:
        raise ArithmeticError("the device's float64 reference disagrees with the CPU, so it cannot judge the output")
    return verdict


def product_reference(a: Any, b: Any, bias: Any, like: Any) -> tuple[Any, Any]:
    """`a @ b + bias` in float64, where `a` is, and the error that rounding allows a result such as `like`."""
    xp = _library(like)
    number = xp.finfo(like.dtype)
    a, b = _float64(a, a), _float64(b, a)
    reference, magnitude = a @ b, abs(a) @ abs(b)
    rounded = abs(reference)
    if float(number.eps) > 2.0**-23 and a.shape[-1] >= 128:
        # A GPU may split a long sum and store each part in the narrow type, before the parts cancel.
        rounded = rounded + HEADROOM * ((a * a) @ (b * b)) ** 0.5
    if bias is not None:
        bias = _float64(bias, a)
        reference, magnitude, rounded = reference + bias, magnitude + abs(bias), rounded + abs(bias)
    # Narrow types are summed in fp32. Rounding errors add up as a random walk does.
    summing = HEADROOM * min(float(number.eps), 2.0**-23) * math.sqrt(a.shape[-1]) + 2 * input_rounding(like)
    return reference, 2 * float(number.eps) * rounded + summing * magnitude + float(number.tiny)


def input_rounding(like: Any) -> float:
    """How much of each fp32 factor torch's settings let a product drop: TF32 keeps 10 bits, and bf16 7."""
    if str(like.dtype) != "torch.float32":
        return 0.0
    import torch

    matmul = torch.backends.cuda.matmul if like.is_cuda else getattr(torch.backends.mkldnn, "matmul", None)
    try:
        precision = getattr(matmul, "fp32_precision", None)
    except AssertionError:  # how older releases refuse an unknown setting
        precision = None
    if precision is None and like.is_cuda:
        precision = "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
    return {"tf32": 2.0**-10, "bf16": 2.0**-7}.get(str(precision), 0.0)


def poison(shape: Any, dtype: Any, device: str) -> None:
    """Mark the GPU memory that the next tensor of this shape will get, so that a store that never happens shows."""
    import torch

    if device != "cpu":
        torch.full(shape, UNWRITTEN, dtype=dtype, device=device)


def thumbnail(image: Any, longest: int = 480, keep_peaks: bool = False) -> Any:
    """Shrink the first two axes. With `keep_peaks` each block keeps its maximum, so one bad pixel still shows."""
    xp = _library(image)
    down, across = (math.ceil(length / longest) for length in image.shape[:2])
    if image.ndim == 3:  # a photo keeps its proportions
        down = across = max(down, across)
    if not keep_peaks:
        return image[::down, ::across]
    for step in (down, across):
        image = xp.stack([xp.amax(image[start : start + step], 0) for start in range(0, len(image), step)], 1)
    return image


def diff_pictures(output: Any, reference: Any, axes: Any = None) -> dict[str, Any]:
    """What `show_diff` draws, from two tables, or two colour images. `axes` names the columns and the rows."""
    output = _float64(output, reference)
    difference = abs(output - reference)
    if difference.ndim == 3:
        difference = _library(difference).amax(difference, 2)
    return {
        "picture": thumbnail(output),
        "reference": thumbnail(reference),
        "difference": thumbnail(difference, keep_peaks=True),
        "extent": [output.shape[1], output.shape[0]],
        "axes": axes,
    }


def _library(array: Any) -> Any:
    if type(array).__module__.startswith("torch"):
        import torch

        return torch
    import numpy

    return numpy


def _float64(values: Any, beside: Any) -> Any:
    xp = _library(beside)
    if xp.__name__ == "torch":
        return xp.as_tensor(values, dtype=xp.float64, device=beside.device).detach()
    return xp.asarray(values, dtype=xp.float64)


def _chunk_rows(array: Any) -> int:
    """Few enough rows to stay under the limits being hunted, and, on a CPU, inside its cache."""
    elements = 2**24 if getattr(array, "is_cuda", False) else 2**17
    return max(1, min(2**15, elements // max(1, array.shape[1])))


def _ratio(got: Any, reference: Any, bound: Any) -> Any:
    ratio = _float64(got, got) - reference
    ratio = _library(got).abs(ratio, out=ratio)
    ratio /= bound + 1e-300
    return ratio


def _grade(output: Any, expected: Any, step: int) -> dict[str, Any]:
    xp = _library(output)
    spans = [(start, min(start + step, len(output))) for start in range(0, len(output), step)]
    # One wait for the device tells which chunks need a closer look.
    peaks = xp.stack([_ratio(output[start:stop], *expected(start, stop)).max() for start, stop in spans]).tolist()
    worst = max((peak for peak in peaks if peak <= 1), default=0.0)
    counts = {"wrong": 0, "nan": 0, "infinite": 0, "unwritten": 0, "zero": 0}
    first = last = None
    for (start, stop), peak in zip(spans, peaks):
        if peak <= 1:
            continue
        got, (reference, bound) = output[start:stop], expected(start, stop)
        ratio = _ratio(got, reference, bound)
        if not math.isfinite(peak):
            # A NaN that the inputs call for is right, and so is an infinity past the type's range.
            overflow = xp.isinf(got) & (xp.sign(got) * reference + bound >= float(xp.finfo(got.dtype).max))
            ratio[(got == reference) | (xp.isnan(got) & xp.isnan(reference)) | overflow] = 0
            ratio[xp.isnan(ratio)] = math.inf
            counts["nan"] += int((xp.isnan(got) & (ratio > 1)).sum())
            counts["infinite"] += int((xp.isinf(got) & (ratio > 1)).sum())
        wrong = ratio > 1
        worst = max(worst, float(ratio.max()))
        rows = xp.where(wrong.any(1))[0]
        if len(rows):
            first, last = start + int(rows[0]) if first is None else first, start + int(rows[-1])
            for name, mask in (("wrong", wrong), ("unwritten", got == UNWRITTEN), ("zero", got == 0)):
                counts[name] += int(xp.count_nonzero(mask & wrong))
    total = output.shape[0] * output.shape[1]
    summary = f"all {total:,} values are right (worst error: {worst:.2g} of what is allowed)"
    if counts["wrong"]:
        kinds = "".join(f", {count:,} {name}" for name, count in counts.items() if count and name != "wrong")
        where = f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"
        summary = f"{counts['wrong']:,} of {total:,} values are wrong{kinds}, in {where}"
        summary += f" (worst error: {worst:.2g} times what is allowed)" if math.isfinite(worst) else ""
    verdict = {"ok": not counts["wrong"], "summary": summary, "worst_ratio": worst, "total": total}
    return {**verdict, **counts, "first_wrong_row": first, "last_wrong_row": last}
