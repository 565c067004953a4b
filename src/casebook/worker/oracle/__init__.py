"""Decides whether an output is right. It works where the output is, on torch tensors and NumPy arrays alike.

These are plain functions, so that a reproducer can carry the ones it calls.
"""

from __future__ import annotations

import math
from typing import Any

# Stored in every run. Raise it when a verdict on the same numbers may change, which makes older runs stale.
VERSION = 2
# Exact in fp32, fp16 and bf16, and no likely answer.
UNWRITTEN = -28672.0
# AMD's kernels sum in other orders than those that the bound was measured on.
HEADROOM = 4.0


def judge(output: Any, reference: Any, bound: Any, rows: int | None = None) -> dict[str, Any]:
    """Compare each element with a float64 `reference`, allowing `bound`, an array like it or a number.

    A reference with fewer rows than the output repeats down it, so state with `rows` how many the output should have.
    Without that, it should have at least the reference's.
    """
    xp = _library(output)
    reference, bound = _float64(reference, output), _float64(bound, output)
    height, width = len(output) if output.ndim else 1, math.prod(output.shape[1:])
    due_width = _row_width(tuple(reference.shape), tuple(output.shape))
    period = math.prod(reference.shape) // max(due_width, 1)
    due_height = max(height, period) if rows is None else rows
    if (height, width) != (due_height, due_width) or not height * width:
        return _judge_shape((height, width), (due_height, due_width))

    output, reference = output.reshape(height, width), reference.reshape(-1, width)
    bound = bound.reshape(reference.shape) if bound.ndim else xp.zeros_like(abs(reference)) + bound
    step = _chunk_rows(output)
    if period < height:
        step = max(step // period, 1) * period
        reference, bound = (xp.vstack([part] * (step // period)) for part in (reference, bound))

    def expected(start: int, stop: int) -> tuple[Any, Any]:
        part = slice(start % len(reference), start % len(reference) + stop - start)
        return reference[part], bound[part]

    return _grade(output, expected, step)


def judge_product(output: Any, a: Any, b: Any, bias: Any = None) -> dict[str, Any]:
    """Check `output` against `a @ b + bias`, with a reference made on the same device and spot-checked on the CPU."""
    if tuple(output.shape) != (len(a), b.shape[1]) or 0 in output.shape:
        return _judge_shape(tuple(output.shape), (len(a), b.shape[1]))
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
    """`a @ b + bias` in float64, where `a` is, and the error that rounding allows a result such as `like`.

    `a` may be a block that repeats down the real factor, so no more of its rows are used than `like` has.
    """
    number = _library(like).finfo(like.dtype)
    a, b = _float64(a, a), _float64(b, a)
    if a.ndim == like.ndim == 2 and like.shape[1] == b.shape[-1] and getattr(bias, "ndim", 1) < 2:
        a = a[: len(like)]
    reference, spread = a @ b, ((a * a) @ (b * b)) ** 0.5
    size = abs(reference)
    if bias is not None:  # the product may be rounded before the bias is added
        bias = _float64(bias, a)
        reference, size = reference + bias, size + abs(bias)
    per_size, per_spread = rounding_rates(float(number.eps), a.shape[-1], input_rounding(like))
    return reference, per_size * size + per_spread * spread + float(number.tiny)


def rounding_rates(eps: float, terms: int, dropped: float = 0.0) -> tuple[float, float]:
    """How far rounding may move a sum of `terms`: so much of its size, plus so much of its spread.

    The spread is the root of the sum of the terms' squares, which stays large where they cancel. `eps` is that of the
    type that the sum is stored in, and `dropped` is what `input_rounding` gives.
    """
    # Narrow types are summed in fp32. Errors add up as a random walk does, or lean one way where terms are alike.
    # Past 8,192 terms, a kernel whose errors still lean has lost what a tree of sums would have kept.
    summing = HEADROOM * min(eps, 2.0**-23) * (math.sqrt(terms) + min(terms, 8192) / 16)
    summing = max(summing, 2.0**-40)  # a float64 reference is no better than a float64 result
    # A GPU may split a long sum and store each part in the narrow type, before the parts cancel.
    parts = eps * math.sqrt(min(terms / 1024, 1)) if eps > 2.0**-23 and terms >= 128 else 0.0
    return 2 * (eps + dropped) + summing, 2 * HEADROOM * (parts + dropped) + summing


def error_ratios(got: Any, reference: Any, bound: Any, largest: float | None = None) -> Any:
    """Each element's error over its bound, so above 1 is wrong. `largest` is the limit of the type that it ran in."""
    xp = _library(got)
    ratio = abs(_float64(got, got) - reference)
    ratio /= bound + 1e-300
    if not math.isfinite(float(ratio.max())):
        # A NaN that the inputs call for is right, and so is an infinity past the type's range.
        right = (got == reference) | (xp.isnan(got) & xp.isnan(reference))
        if "float" in str(got.dtype):
            right |= xp.isinf(got) & (xp.sign(got) * reference + bound >= (largest or float(xp.finfo(got.dtype).max)))
        ratio = xp.where(right, xp.zeros_like(ratio), xp.nan_to_num(ratio, nan=math.inf, posinf=math.inf))
    return ratio


def count_wrong(got: Any, ratio: Any) -> dict[str, int]:
    """How many elements are wrong, and how many of those fall in each class."""
    xp = _library(got)
    values = _float64(got[ratio > 1], got)
    classes = {"nan": xp.isnan(values), "infinite": xp.isinf(values), "unwritten": values == UNWRITTEN}
    return {"wrong": len(values), **{name: int(mask.sum()) for name, mask in {**classes, "zero": values == 0}.items()}}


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
    wide = xp.complex128 if "complex" in str(getattr(values, "dtype", "")) else xp.float64
    if xp.__name__ == "torch":
        return xp.as_tensor(values, dtype=wide, device=beside.device).detach()
    return xp.asarray(values, dtype=wide)


def _row_width(reference: tuple[int, ...], output: tuple[int, ...]) -> int:
    """How wide a reference of this shape says that a row is. It may be one row, a stack of rows, or the whole, flat."""
    row = output[1:]
    if len(reference) != len(output):
        ends_in_rows = len(reference) >= len(row) > 0 and reference[-len(row) :] == row
        if ends_in_rows or math.prod(reference) == math.prod(output) or (len(reference) < 2 and math.prod(row) == 1):
            return math.prod(row)
    return math.prod(reference[1:] if len(reference) > 1 else reference[: len(row)])


def _chunk_rows(array: Any) -> int:
    """Few enough rows to stay under the limits being hunted, and, on a CPU, inside its cache."""
    elements = 2**24 if getattr(array, "is_cuda", False) else 2**17
    return max(1, min(2**15, elements // max(1, array.shape[1])))


def _judge_shape(shape: tuple[int, ...], due: tuple[int, ...]) -> dict[str, Any]:
    """The verdict on an output that is empty or has the wrong shape. Its values are not looked at."""
    total, missing = math.prod(due), max(math.prod(due) - math.prod(shape), 0)
    summary = "the output is empty" if shape == due else f"the output has the shape {shape} and should have {due}"
    summary += f": {missing:,} of {total:,} values are missing" if missing else ""
    cut_short = bool(missing) and shape[1:] == due[1:]
    counts = {"wrong": missing if cut_short else total, "nan": 0, "infinite": 0, "unwritten": 0, "zero": 0}
    where = {"first_wrong_row": shape[0] if cut_short else 0, "last_wrong_row": max(due[0] - 1, 0)}
    verdict = {"ok": False, "summary": summary, "worst_ratio": math.inf, "total": total}
    return {**verdict, **counts, "missing": missing, **where}


def _grade(output: Any, expected: Any, step: int) -> dict[str, Any]:
    counts = {"wrong": 0, "nan": 0, "infinite": 0, "unwritten": 0, "zero": 0, "missing": 0}
    worst, first, last = 0.0, None, None
    for start in range(0, len(output), step):
        got = output[start : start + step]
        ratio = error_ratios(got, *expected(start, start + len(got)))
        peak = float(ratio.max())
        worst = max(worst, peak)
        if peak > 1:
            rows = _library(output).where((ratio > 1).any(1))[0]
            first, last = start + int(rows[0]) if first is None else first, start + int(rows[-1])
            for name, count in count_wrong(got, ratio).items():
                counts[name] += count
    total = output.shape[0] * output.shape[1]
    summary = f"all {total:,} values are right (worst error: {worst:.2g} of what is allowed)"
    if counts["wrong"]:
        kinds = "".join(f", {count:,} {name}" for name, count in counts.items() if count and name != "wrong")
        where = f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"
        summary = f"{counts['wrong']:,} of {total:,} values are wrong{kinds}, in {where}"
        summary += f" (worst error: {worst:.2g} times what is allowed)" if math.isfinite(worst) else ""
    verdict = {"ok": not counts["wrong"], "summary": summary, "worst_ratio": worst, "total": total}
    return {**verdict, **counts, "first_wrong_row": first, "last_wrong_row": last}
