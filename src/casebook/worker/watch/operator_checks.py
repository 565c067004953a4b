"""Has one call of an operator judged, and tells of a fault in it."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Iterator, NamedTuple

from casebook.worker.emulators import SOLVER_VARIABLE, is_unsupported, own_emulator
from casebook.worker.oracle.call import Call, Outputs, before_running, own_random_numbers, strided_copies, tensors_in
from casebook.worker.oracle.clean_process import judge_cleanly
from casebook.worker.oracle.judgement import Judgement, Uncheckable
from casebook.worker.oracle.reference import require_checkable, require_plain
from casebook.worker.oracle.replacements import is_replaced_by_script
from casebook.worker.replay.capture import describe, is_worth_saving, save_inputs
from casebook.worker.replay.probes import replay_call
from casebook.worker.replay.recipe import Recipe, stand_ins
from casebook.worker.torch_internals import unobserved
from casebook.worker.watch.messages import Note, RoughOperator
from casebook.worker.watch.sampler import Group, Sampler

_PER_TENSOR = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_CHECKED_WITHOUT_DROPOUT = "its dropout is random, so the same call without dropout was checked in its place"
_RACED = "a call was wrong, but right on copies of its inputs, which another thread may have been writing"


class _Part(NamedTuple):
    """A call to be judged, or one tensor's share of a call on lists of tensors."""

    index_in_lists: int | None
    call: Call
    before: Call  # with its inputs as they were before it ran
    without_dropout: bool  # it is run again so, and judged in the place of the script's


class OperatorChecker:
    def __init__(self, sampler: Sampler, folder: str) -> None:
        self._sampler, self._folder = sampler, folder
        self._one_at_a_time = threading.Lock()  # threads share the referee, and the warning filters that it sets
        self.rough: dict[str, RoughOperator] = {}
        self.same_kernel: dict[str, None] = {}

    def prepare(self, group: Group, args: Any, kwargs: Any) -> list[_Part]:
        note: Note = {}
        try:
            if not group.name.startswith(("aten.", "torch.")):
                raise Uncheckable("it is not one of ATen's operators, so it has no reference", "out of sight")
            with unobserved():
                parts = _parts(Call(group.name, args, kwargs))
                call = parts[-1][1]
                require_plain(tensor for _, tensor in call.tensors())
                if not group.told:
                    note["recipe"] = describe(call, self._sampler.settings)
                if drops := bool(call.get("dropout_p")):  # attention is too important to leave out
                    group.caveat, call = _CHECKED_WITHOUT_DROPOUT, call.replace({"dropout_p": 0.0})
                    parts = [(None, call)]
                require_checkable(call)
                if not self._sampler.wants(group.name):
                    return []
                return [_Part(index, part, before_running(part), drops) for index, part in parts]
        finally:
            self._sampler.introduce(group, note)

    def check(self, group: Group, prepared: list[_Part], result: Any) -> None:
        with self._one_at_a_time:
            for index, call, before, without_dropout in prepared if self._sampler.wants(group.name) else ():
                is_new_convolution = not group.checked and call.family in _CONVOLUTIONS
                if is_new_convolution and own_emulator() and self._has_faulty_solver(group, call):
                    break
                if without_dropout:
                    with own_random_numbers():
                        outputs = call.run()
                else:
                    outputs = call.outputs(result if index is None or not result else [result[index]])
                if any(output.numel() for output in outputs.values()) and self._is_faulty(group, before, outputs):
                    break
        group.checked += 1

    def _has_faulty_solver(self, group: Group, call: Call) -> bool:
        """Judge a convolution under each solver that applies. A card takes the fastest, which only a card can tell."""
        with own_emulator().listing_solvers() as passes:
            call.run()
        for turn in range(max(map(len, passes), default=0)):
            chosen = [solvers[turn if turn < len(solvers) else 0] for solvers in passes]
            try:
                with _only_solvers(chosen):
                    outputs = call.run()
            except Exception as error:
                if not is_unsupported(error):
                    raise
                group.caveat = f"MIOpen's {' or '.join(chosen)} could not be checked, as {error}"
                continue
            verdict = judge_cleanly(call, outputs)
            if not verdict["ok"]:
                blamed = len(passes) - 1 if verdict.get("output") == "result[1]" else 0  # the weights' pass is last
                verdict["solver"] = chosen[blamed]
                verdict["summary"] += f", from MIOpen's solver {chosen[blamed]}"
                # The recipe keeps the variable, so each replay and the reproducer get this solver.
                others = [name for solvers in passes if solvers is not passes[blamed] for name in solvers]
                with _only_solvers([chosen[blamed], *others, *_forward_solvers(call)]):
                    self._found(call, verdict)
                return True
        return False

    def _is_faulty(self, group: Group, call: Call, outputs: Outputs) -> bool:
        verdict = judge_cleanly(call, outputs)
        if not verdict["ok"] and self._sampler.has_threads:
            call, verdict = _judged_on_copies(call)
            group.caveat = group.caveat or ("" if not verdict["ok"] else _RACED)
        if not verdict["ok"]:
            self._found(call, verdict)
            return True
        if verdict.get("same_kernel"):
            self.same_kernel[group.name] = None
        if verdict["worst_ratio"] > self.rough.get(group.name, {"ratio": 1})["ratio"]:
            rough = RoughOperator(op=group.name, ratio=verdict["worst_ratio"], summary=verdict["summary"])
            if line := self._sampler.places.here()["line"]:
                rough["location"], rough["code"] = line["location"], line["code"]
            self.rough[group.name] = rough
        return False

    def _found(self, call: Call, verdict: Judgement) -> None:
        sampler = self._sampler
        self.rough.pop(call.name, None)
        with unobserved():
            recipe = describe(call, sampler.settings)
        sampler.blame(call.name, {"fault": verdict, "recipe": recipe, "replaced": is_replaced_by_script(call.name)})
        values = next((values for values in stand_ins(recipe) if _shows(recipe, values)), "saved")
        keeps = values == "saved" or is_worth_saving(call)
        path = os.path.join(self._folder, f"inputs{len(sampler.faulty)}.pt") if keeps else None
        if path:
            with unobserved():
                save_inputs(call, path)
        sampler.tell({"name": call.name, "values": values, "saved": path})


def _forward_solvers(call: Call) -> list[str]:
    """The solvers of a backward call's forward pass, which a replay makes first."""
    if call.family != "convolution_backward":
        return []
    _, x, weight, _, *options, _ = call.split_arguments()[0]
    with own_emulator().listing_solvers() as passes:
        Call("aten.convolution.default", [x, weight, None, *options], {}).run()
    return [name for solvers in passes for name in solvers]


@contextlib.contextmanager
def _only_solvers(names: list[str]) -> Iterator[None]:
    before = os.environ.get(SOLVER_VARIABLE)
    os.environ[SOLVER_VARIABLE] = ";".join(names)
    try:
        yield
    finally:
        del os.environ[SOLVER_VARIABLE]
        os.environ.update({} if before is None else {SOLVER_VARIABLE: before})


def _parts(call: Call) -> list[tuple[int | None, Call]]:
    """Split an optimiser's call on lists of tensors into one call for each shape."""
    if not call.family.startswith(_PER_TENSOR):
        return [(None, call)]
    first = tensors_in(next(iter(call.arguments.values())))
    lists = {name: value for name, value in call.arguments.items() if isinstance(value, (list, tuple)) and value}
    chosen = {tensor.shape: index for index, tensor in enumerate(first)}.values()
    return [(index, call.replace({name: [value[index]] for name, value in lists.items()})) for index in chosen]


def _judged_on_copies(call: Call) -> tuple[Call, Judgement]:
    """Run and judge the call once more, on inputs that no other thread can reach."""
    with unobserved():
        private = call.map(lambda _, tensor: strided_copies([tensor])[0])
        before = before_running(private)
    with own_random_numbers():
        return before, judge_cleanly(before, private.run())


def _shows(recipe: Recipe, values: str) -> bool:
    """Whether made-up values show the fault too, so that the script's own need not be kept."""
    with contextlib.suppress(Exception), own_random_numbers():
        return bool(replay_call(recipe, {"values": values}, tries=200, seconds=3.0).get("failures"))
    return False
