"""The survey's probes."""

from __future__ import annotations

import math
import time
import warnings
from typing import Any

from casebook.worker.emulators import is_unsupported, own_emulator
from casebook.worker.errors import FAULTY_KINDS, classify_exception, spell_error
from casebook.worker.oracle import UNWRITTEN
from casebook.worker.probe import report
from casebook.worker.survey.long_result import Mismatch, bounds_for, first_mismatch, long_shape, pictures_near
from casebook.worker.survey.shortcut import Shortcut, shortcut_for
from casebook.worker.survey.workload import PERIOD, Attempt, Tensors, Workload, in_float64, own_work


def check_call(
    call: str,
    inputs: str,
    sizes: dict[str, int],
    axis: str = "",
    dtype: str = "float32",
    layout: str = "plain",
    backward: bool = False,
    seed: int = 0,
    device: str = "cpu",
    room: float = 1.0,
    pictures: bool = False,
    memory: int = 0,
) -> dict[str, Any]:
    """The verdict on `call`, a Python expression of these inputs, where `axis` may be of any length.

    Where there is none, "untried" names the reason. `room` widens the bound, for a call of many steps. `memory` is the
    most that a GPU may use, in bytes.
    """
    work = Workload(call, inputs, sizes, axis, dtype, layout, backward, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            shortcut = shortcut_for(work)
        except (RuntimeError, ValueError, IndexError, AttributeError) as error:
            if classify_exception(error) != "refusal":
                raise
            return _untried("invalid", f"torch has no such call on the CPU in float64: {error}")
        if not shortcut:
            return _untried("no reference", "only a reference as large as the call would do")
        with own_work():
            bounds = bounds_for(work, shortcut, room)
        how = {"short": shortcut.length, "middle": shortcut.middle and list(shortcut.middle)}
        how["step"] = PERIOD if shortcut.whole_periods else 1
        try:
            results, seconds = _on_device(work, shortcut, device, memory, how)
            with own_work():
                return {**how, **_verdict(work, shortcut, bounds, results, pictures), "seconds": seconds}
        except Exception as error:
            if (kind := classify_exception(error)) == "memory":
                return _untried("no room", "it ran out of memory")
            if is_unsupported(error) or isinstance(error, ArithmeticError) or kind in FAULTY_KINDS:
                raise
            _wait_for(device)  # raises if the refusal has left the device broken
            return _untried("refused", spell_error(error))


def _untried(why: str, summary: str) -> dict[str, Any]:
    return {"untried": why, "summary": summary.strip().split("\n")[0][:400]}


def _on_device(work: Workload, shortcut: Shortcut, device: str, memory: int, how: dict[str, Any]) -> tuple[Any, float]:
    import torch

    if device != "cpu" and not own_emulator():
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(memory / total, 1.0) or 1.0, device)
    attempt = Attempt(work, work.sizes.get(work.axis, 0), shortcut.middle, device, lambda values: values.to(device))
    try:
        _wait_for(device)
        report(how)  # what dies from here on is the operator's doing
        started = time.perf_counter()
        if work.backward:
            report({"output_shape": list(attempt.forward().shape)})
            attempt.make_signal()
        if device != "cpu" and not own_emulator():
            _poison(shortcut, getattr(torch, work.dtype), device)
        results = attempt.backward() if work.backward else {"output": attempt.forward()}
        _wait_for(device)
        return results, time.perf_counter() - started
    finally:
        attempt.close()


def _poison(shortcut: Shortcut, dtype: Any, device: str) -> None:
    """The results get this memory, where the last probe's right answer may still lie."""
    import torch

    shapes = [long_shape(result, shortcut.growths[name], shortcut.steps) for name, result in shortcut.results.items()]
    with own_work():
        held = [torch.full(shape, UNWRITTEN, dtype=dtype, device=device) for shape in shapes]
    held.clear()


def _wait_for(device: str) -> None:
    import torch

    if device != "cpu":
        torch.cuda.synchronize(device)


def _verdict(work: Workload, shortcut: Shortcut, bounds: Tensors, results: Tensors, pictures: bool) -> dict[str, Any]:
    worst = 0.0
    drawn: dict[str, Any] = {}
    for name, reference in shortcut.results.items():
        got, growth = results[name].detach(), shortcut.growths[name]
        subject = f"the gradient of {name}" if work.backward else "the output"
        if list(got.shape) != (due := long_shape(reference, growth, shortcut.steps)):
            summary = f"{subject} has the shape {list(got.shape)}, and should have {due}"
            return {"ok": False, "summary": summary, "worst_ratio": math.inf, "result": name, "shape": due}
        mismatch, ratio = first_mismatch(got, reference, bounds[name], growth, shortcut.steps)
        worst = max(worst, ratio)
        if pictures and (mismatch or not drawn):
            row = mismatch.place[growth.dim] if mismatch else None
            drawn = pictures_near(got, reference, growth, shortcut.steps, row, work.axis)
        if mismatch:
            return {**_wrong(subject, mismatch, got.dim()), "result": name, "shape": due, **drawn}
    summary = f"every value is right (worst error: {worst:.2g} of what is allowed)"
    unjudged = [name for name in work.results if name not in shortcut.results]
    summary += f", but no short call vouches for the gradient of {', '.join(unjudged)}" if unjudged else ""
    return {"ok": True, "summary": summary, "worst_ratio": worst, "unjudged": unjudged, **drawn}


def _wrong(subject: str, mismatch: Mismatch, rank: int) -> dict[str, Any]:
    place = ", ".join(":" if index is None else f"{index:_}" for index in mismatch.place[:rank])
    got = "unwritten" if mismatch.got == UNWRITTEN else f"{mismatch.got:.4g}"
    where = f", first at [{place}]" if rank else ""
    return {
        "ok": False,
        "summary": f"{subject} is wrong{where}: a value is {got} and should be {mismatch.right:.4g}",
        "worst_ratio": mismatch.verdict["worst_ratio"],
        "place": mismatch.place[:rank],
        "short_place": mismatch.short_place[:rank],
        "tolerance": mismatch.tolerance,
        "unwritten": bool(mismatch.verdict["unwritten"]),
    }


def measure_growth(call: str, inputs: str, variants: list[Any]) -> dict[str, Any]:
    """For each `(sizes, axis)`, how many elements the inputs and the output gain with one more index."""
    step, gains = 2 * PERIOD, []
    for sizes, axis in variants:
        counts = []
        for length in (sizes[axis] + step, sizes[axis] + 2 * step):
            work = Workload(call, inputs, {**sizes, axis: length}, axis, "float32", "plain", False, 0)
            try:
                output = in_float64(work, length, None)["output"]
            except (RuntimeError, AttributeError) as error:
                return _untried("invalid", f"torch has no such call on the CPU in float64: {error}")
            counts.append([*(math.prod(work.shape_of(tensor)) for tensor in work.tensors), output.numel()])
        gains.append([(longer - shorter) / step for shorter, longer in zip(*counts)])
    return {"gains": gains}


def memory_of(device: str) -> dict[str, float]:
    """In bytes. An emulated GPU has the host's."""
    import torch

    from casebook.worker.oracle.call import free_bytes

    if device == "cpu" or own_emulator():
        return {"free": free_bytes(torch.device("cpu"))}
    return {"free": torch.cuda.mem_get_info(device)[0]}


def operators_beneath(call: str, inputs: str, sizes: dict[str, int], dtype: str, backward: bool, device: str) -> Any:
    """The ATen operators that the call comes to on this device, by which the book's cases know their faults."""
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = set()

    class Noting(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # skipping it would import it, which takes seconds

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    work = Workload(call, inputs, sizes, "", dtype, "plain", backward, 0)
    attempt = Attempt(work, 0, None, device, lambda values: values.to(device))
    if backward:
        attempt.forward()
        attempt.make_signal()
    with Noting():
        attempt.backward() if backward else attempt.forward()
    return {"operators": sorted(seen)}
