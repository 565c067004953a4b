"""Judges what a compiled graph gave, against the same graph in float64.

Errors pile up from step to step, so the oracle's bound for one sum is not enough. The rest is measured: how far plain
operators in the script's own types are off and, on a second look, how far float64 moves when every step is nudged.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch

from casebook.worker.oracle import HEADROOM, count_wrong, error_ratios, input_rounding
from casebook.worker.oracle.call import Outputs, free_bytes
from casebook.worker.oracle.graph_runs import (
    CompiledRun,
    GraphCall,
    PlainRun,
    WideRun,
    narrowest_type,
    outputs_of,
    run_graph,
)
from casebook.worker.oracle.judgement import NOT_FINITE, Judgement, Uncheckable, judgement
from casebook.worker.oracle.reference import RANDOM, is_inexact, wide_type
from casebook.worker.oracle.rounding import rounding_for, size_of
from casebook.worker.torch_internals import unobserved

_LEAST_NUDGE = 2.0**-17  # enough to tip each ReLU and each maximum that rounding in float32 can
# Each seed nudges both ways, so that a value beside a kink crosses it in one of the two.
_NUDGES = [(seed, sign) for seed in (0, 1) for sign in (1, -1)]


def judge_compiled(compiled: Callable[..., Any], graph: Callable[..., Any], call: GraphCall) -> Judgement:
    """Run the compiled function once more, and judge what it gives."""
    run = CompiledRun()
    return judge_outputs(run_graph(compiled, call, run), graph, call, run.draws)


def judge_outputs(got: Outputs, graph: Callable[..., Any], call: GraphCall, draws: set[float]) -> Judgement:
    """The verdict on the worst output. Raises Uncheckable."""
    plain_run = PlainRun()
    plain = _without_untouched_inputs(run_graph(graph, call, plain_run), got, call)
    if plain_run.draws != draws:
        raise Uncheckable(RANDOM, "random")
    tensors = [value for value in call.inputs if isinstance(value, torch.Tensor)]
    plain_run.types.update(tensor.dtype for tensor in tensors if tensor.dim())
    narrowest = narrowest_type(plain_run.types)
    _require_room(plain_run, tensors, call, narrowest)
    dropped = max(map(input_rounding, [*tensors, *plain.values()]), default=0.0)
    eps = max(torch.finfo(narrowest).eps, dropped)

    wide = run_graph(graph, call, WideRun(plain_run))
    with unobserved():
        checks = {key: _Check(key, got[key], plain[key], wide[key], narrowest) for key in plain}
        verdicts = {key: check.verdict() for key, check in checks.items()}
    if not verdicts:
        raise Uncheckable("it gives nothing to compare")
    doubted = [key for key, verdict in verdicts.items() if verdict["worst_ratio"] > 1]
    checks, wide = {key: checks[key] for key in doubted}, {}
    for seed, sign in _NUDGES if doubted else ():
        nudged = run_graph(graph, call, WideRun(plain_run, sign * max(eps, _LEAST_NUDGE), seed))
        with unobserved():
            for key, check in checks.items():
                check.allow_for(nudged[key])
    with unobserved():
        verdicts.update({key: check.verdict() for key, check in checks.items()})
    return max(verdicts.values(), key=lambda verdict: verdict["worst_ratio"])


def _without_untouched_inputs(plain: Outputs, got: Outputs, call: GraphCall) -> Outputs:
    inputs = outputs_of([], call.inputs)

    def is_untouched(key: str) -> bool:
        before = inputs.get(key)
        return before is not None and torch.equal(before, plain[key]) and torch.equal(before, got[key])

    with unobserved():
        return {key: value for key, value in plain.items() if not is_untouched(key)}


def _require_room(plain_run: PlainRun, tensors: list[Any], call: GraphCall, narrowest: Any) -> None:
    """Refuse a reference that the host has no memory for, since a host kills where a GPU raises."""
    inputs = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    needed = (inputs + (plain_run.bytes // 2 if call.cotangents else 0)) * 64 // torch.finfo(narrowest).bits
    if not any(tensor.is_cuda for tensor in tensors) and needed > free_bytes(torch.device("cpu")):
        raise Uncheckable("there is no memory for its reference", "no memory")


class _Check:
    """Judges one output. A kink moves a few values far, by luck, so all get the room that the worst needs."""

    def __init__(self, key: str, got: Any, plain: Any, wide: Any, narrowest: Any) -> None:
        self._key, self._got, self._plain, self._wide = key, got, plain, wide
        self._is_real = is_inexact(plain.dtype) and plain.element_size() > 1
        self._rounding = rounding_for(narrowest)
        self._is_comparable = got.shape == plain.shape == wide.shape and bool(got.numel())
        self._by_plain = self._deviation(plain)
        self._by_nudges = (0.0, 0.0)

    def allow_for(self, nudged: Any) -> None:
        most, share = self._deviation(nudged)
        self._by_nudges = max(self._by_nudges[0], most), max(self._by_nudges[1], share)

    def verdict(self) -> Judgement:
        got, plain, wide = self._got, self._plain, self._wide
        if not self._is_comparable:
            is_wrong = got.shape != plain.shape and plain.shape == wide.shape
            summary = f"a result has the shape {list(got.shape)}, and should have {list(plain.shape)}"
            return self._verdict(NOT_FINITE if is_wrong else 0.0, summary)
        if not self._is_real:
            got, wide = _exact(got), _exact(wide)
            wrong, allowed = int(((got != wide) & (got != _exact(plain))).sum()), self._room()[0]
            # An index that rounding may tip can be any other, but few of them will be.
            return self._verdict(2 * wrong / (2 * allowed + 1), self._count(wrong) + f", {self._where()}")
        size, (most, share) = size_of(wide), self._room()
        relative, floor = self._rounding.per_size, self._rounding.floor
        bound = (size * share).clamp_(max=most).add_(size, alpha=relative).add_(floor)
        ratio = error_ratios(got, wide, bound)
        if not math.isfinite(float(ratio.max())):
            # Where the script's own types overflow, or nothing was written, there is no one right answer.
            is_settled = (plain.isfinite() & wide.isfinite()) | (plain.isnan() & wide.isnan()) | (plain == wide)
            ratio.masked_fill_(~is_settled, 0)
        worst = float(ratio.max())
        if worst <= 1:
            return self._verdict(worst, "")
        verdict = self._verdict(worst, self._how_wrong(ratio))
        verdict["rtol"], verdict["atol"] = 0.0, float(bound.reshape(-1)[ratio.reshape(-1).argmax()])
        verdict["spoils"] = not math.isfinite(worst)
        verdict["plain_is_right"] = self._by_plain[0] <= HEADROOM * self._by_nudges[0] + relative * float(size.max())
        return verdict

    def _deviation(self, other: Any) -> tuple[float, float]:
        """The largest difference from float64, and the largest as a share of a value's size. For integers, how many."""
        if not self._is_comparable:
            return 0.0, 0.0
        if other.shape != self._wide.shape:
            return math.inf, 1e30
        if not self._is_real:
            return float((_exact(other) != _exact(self._wide)).sum()), 0.0
        difference = (other.to(wide_type(other.dtype)) - self._wide).abs().nan_to_num_(0.0, 0.0, 0.0)
        most = float(difference.max())
        return most, min(float(difference.div_(size_of(self._wide).add_(1e-300)).max()), 1e300)

    def _room(self) -> tuple[float, ...]:
        return tuple(max(HEADROOM * plain, 2 * nudged) for plain, nudged in zip(self._by_plain, self._by_nudges))

    def _verdict(self, ratio: float, summary: str) -> Judgement:
        found = (
            judgement("wrong result", summary, ratio)
            if ratio > 1
            else judgement("right", "its values are right", ratio)
        )
        return {**found, "output": self._key}

    def _count(self, wrong: int) -> str:
        total = self._got.numel()
        return f"{wrong:,} of {total:,} values are wrong" if total > 1 else "the value is wrong"

    def _how_wrong(self, ratio: Any) -> str:
        counts, worst = count_wrong(self._got, ratio), ratio.reshape(-1).argmax()
        got, right = (values.reshape(-1)[worst].item() for values in (self._got, self._wide))
        classes = [
            f"{counts[name]:,} of them {word}" for name, word in (("nan", "NaN"), ("zero", "zero")) if counts[name]
        ]
        return ", ".join([self._count(counts["wrong"]), *classes, f"such as {got:.4g} for {right:.4g}", self._where()])

    def _where(self) -> str:
        what = {"result": "a result", "input": "an input that it writes"}.get(self._key.split()[0], "a gradient")
        return f"in {what}, of shape {list(self._plain.shape)}"


def _exact(tensor: Any) -> Any:
    """The tensor in a type that can be compared, which those of 8 bits cannot."""
    return tensor.float().nan_to_num(math.inf) if tensor.is_floating_point() else tensor
