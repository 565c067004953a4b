"""Runs one of torch's operators alone, on inputs made for it, and judges it as `casebook hunt` does."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any, Callable

import torch

from casebook.worker.oracle.call import Call, Outputs, before_running, cast_to, main_type, wait_for_gpu
from casebook.worker.oracle.clean_process import judge_cleanly
from casebook.worker.oracle.judgement import NOT_FINITE, Judgement, Uncheckable, judgement
from casebook.worker.torch_internals import unobserved

# So few values may all be right by chance, as when a dropped row should have been zero anyway.
_FEW_VALUES = 4096
_SEEDS_FOR_FEW = 6
_MOST_ASTRAY = 0.01


def check_operator(
    name: str,
    make_inputs: Callable[[], Any],
    seed: int = 0,
    tries: int = 1,
    *,
    layout: str = "",
    cast: str = "",
    inference: bool = False,
    pictures: bool = True,
    seconds: float = 30.0,
    same_seed: bool = False,
) -> Judgement:
    """The verdict on the operator `name`, whose arguments and keywords `make_inputs` returns, as a probe gives it.

    It stops at the first of `tries` that fails. With `same_seed` it goes on, and counts the failures. A `layout`,
    "contiguous" or "channels_last", replaces the inputs' own. With `cast`, such as "float64", the call runs in that
    type, as a workaround would, and must still give the answer for the inputs as they were made.
    """
    verdicts: list[Judgement] = []
    deadline = math.inf
    while len(verdicts) < tries and time.monotonic() < deadline:
        this_seed = seed if same_seed else seed + len(verdicts)
        torch.manual_seed(this_seed)
        call = Call(name, *make_inputs())
        if layout:
            call = call.map(lambda _, tensor: _arranged(tensor, layout))
        try:
            with unobserved():
                asked = before = before_running(call)
                if cast:
                    call = cast_to(call, getattr(torch, cast))
                    before = before_running(call)
            with torch.inference_mode() if inference else contextlib.nullcontext():
                outputs = call.run()
            wait_for_gpu()
            verdict = (
                _verdict_on_cast(asked, before, outputs, pictures) if cast else judge_cleanly(before, outputs, pictures)
            )
        except Uncheckable as reason:
            return {"skip": f"it ran, but {reason}"}
        verdicts.append({**verdict, "seed": this_seed})
        deadline = min(deadline, time.monotonic() + seconds)  # from now, as a first call also loads its kernels
        _spoil(outputs)
        if not same_seed:
            if not verdicts[-1]["ok"]:
                break
            if min((output.numel() for output in outputs.values() if output.numel()), default=0) <= _FEW_VALUES:
                small = all(tensor.numel() <= 16 * _FEW_VALUES for _, tensor in call.tensors())
                tries = max(tries, _SEEDS_FOR_FEW if small else 1)
        del call, asked, before, outputs
    failures = [verdict for verdict in verdicts if not verdict["ok"]]
    return {**(failures or verdicts)[0], "failures": len(failures), "runs": len(verdicts)}


def _verdict_on_cast(asked: Call, ran: Call, outputs: Outputs, pictures: bool) -> Judgement:
    """Judge a call that was cast. A wider type need only be as right as the first; a narrower must keep the inputs."""
    for_asked = judge_cleanly(asked, outputs, pictures)
    if torch.finfo(main_type(ran)).bits > torch.finfo(main_type(asked)).bits:
        return for_asked
    if for_asked["astray"] > _MOST_ASTRAY or for_asked["worst_ratio"] >= NOT_FINITE:
        summary = f"{for_asked['astray']:.0%} of the values are far from the answer for the inputs before the cast"
        return {**for_asked, **judgement("wrong result", summary, for_asked["worst_ratio"])}
    return judge_cleanly(ran, outputs, pictures)


def _arranged(tensor: Any, layout: str) -> Any:
    last = layout == "channels_last" and tensor.dim() == 4
    return tensor.clone(memory_format=torch.channels_last if last else torch.contiguous_format)


def _spoil(outputs: Outputs) -> None:
    """Fill the outputs with NaN, so that a store which the next call skips in this memory shows."""
    with unobserved(), torch.inference_mode():
        for output in outputs.values():
            if output.is_floating_point() and 0 not in output.stride():
                output.fill_(float("nan"))
