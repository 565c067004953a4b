"""Replays a fault's call alone, reduces each of its axes, and tries what might make it right."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from casebook.hunt.faults import FLOATS, AxisEdge, Experiment, Fault, largest_tensor, place_in_output, tensor_specs
from casebook.hunt.watching import DEVICE_ERROR
from casebook.notebook.safeguards import NO_REPLAY, doubt_about_fault
from casebook.search import Rate, Search, runs_to_rule_out, search
from casebook.stack import Outcome, Stack
from casebook.terminal import progress
from casebook.worker.hunt.probes import replay_call

_SEARCH_SECONDS = 180.0
_DEAR_SECONDS = 0.25  # after a probe this slow has failed, no larger size is scanned
_MOST_TRIES = 400
_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_USES_BLAS = re.compile(r"\w*mm\w*|linear|matmul|addmv|mv")
_USES_DNN = re.compile(r"\w*conv(?!ert)\w*")


class Shrinker:
    def __init__(self, stack: Stack, fault: Fault, vendor: str, folder: str) -> None:
        self._folder = folder  # the session's, on the stack's machine
        assert fault.recipe
        self._stack, self._fault, self._recipe, self._vendor = stack, fault, fault.recipe, vendor
        self._failure: Outcome | None = None  # the script's call, replayed alone
        self._passes: list[Outcome] = []

    def replay(self, variation: dict[str, Any], fresh: bool = False, **options: Any) -> Outcome:
        fault = self._fault
        variation = {"values": fault.values, **variation}
        options = {"tries": fault.tries, **options}
        outcome = self._stack.probe(
            replay_call,
            fresh=fresh,
            recipe=self._recipe,
            variation=variation,
            saved=fault.saved,
            folder=self._folder,
            options=options,
        )
        if outcome.ok and not outcome.get("failures") and "device" not in variation:
            self._passes.append(replace(outcome, value=None))
        return outcome

    @property
    def doubt(self) -> str:
        """Why the fault does not count, if the stack is emulated and it does not."""
        if self._stack.evidence != "emulated":
            return ""
        return doubt_about_fault(self._failure, self._passes) if self._failure else NO_REPLAY

    def fails(self, outcome: Outcome) -> bool | None:
        """None where there is no telling, as at a size that the operator does not take."""
        kind = self._fault.kind
        if outcome.status == "crashed" or (outcome.status == "error" and DEVICE_ERROR.match(outcome.detail)):
            return True if kind == ("crash" if outcome.status == "crashed" else "error") else None
        if outcome.status == "skipped" and not self._fault.has_value:
            return False  # it returned, though it cannot be judged
        return bool(outcome.get("failures")) and self._fault.has_value if outcome.ok else None

    def confirm(self) -> None:
        """See whether the call fails alone in a fresh process, and whether it does so every time."""
        fault = self._fault
        fault.sizes = dict(self._recipe["sizes"])
        first = self.replay({}, fresh=True, tries=_MOST_TRIES, seconds=10.0)
        fault.replayed = bool(self.fails(first))
        self._failure = first if fault.replayed else None
        if first.activity:
            fault.libraries = sorted({name.lower() for names in first.activity.on_amd.values() for name in names})
        if not fault.replayed:
            outcome = (
                f"was right in all of {first.get('runs'):,} tries" if first.ok else f"gave no answer ({first.reason})"
            )
            cause = "It may need what the script did before it, or strike only rarely."
            fault.remarks.append(f"Replayed alone, the call {outcome}. {cause}")
        elif fault.has_value:
            fault.verdict = first.value
            again = self.replay({}, tries=12, seconds=0.7, same_seed=True, seed=first.get("seed"))
            if again.ok and again.get("failures") < again.get("runs"):
                again = self.replay({}, tries=_MOST_TRIES, seconds=3.0, same_seed=True, seed=first.get("seed"))
                fault.rate = Rate(1 + again.get("failures", 0), first.get("runs") + again.get("runs", 0))
                fault.tries = min(runs_to_rule_out(fault.rate.interval[0], 0.999), _MOST_TRIES)
                fault.remarks.append(f"On the same inputs it comes and goes, as a race does: {fault.rate}.")

    def shrink(self) -> None:
        seconds = _SEARCH_SECONDS * self._stack.patience
        fault, deadline = self._fault, time.monotonic() + seconds
        for axis in list(fault.sizes):
            if fault.sizes[axis] > 1:
                progress(f"  reducing {axis} from {fault.sizes[axis]:,}")
                _AxisSearch(self, fault, axis, deadline).run()
        fault.shrunk = True
        fault.edges.sort(key=lambda edge: edge.last_good == 1)  # an axis of one has no layout, so that says little
        if time.monotonic() > deadline:
            fault.remarks.append(f"The search was stopped after {seconds:g} s, so smaller sizes may fail too.")
        # Rounding piles up by degrees, along a sum. An error that is gross at its very first size, or that leaps in
        # at some row, is something else.
        leaps = any(
            edge.last_good > 1 and edge.axis in self._recipe["cuts"] and place_in_output(fault, edge.axis) >= 0
            for edge in fault.edges
        )
        if (
            fault.kind == "lost precision"
            and fault.verdict["worst_ratio"] > 50
            and (leaps or fault.verdict["error"] > 0.1)
        ):
            fault.kind = "wrong result"

    def experiment(self) -> None:
        """At the script's own sizes, since that is where a workaround must hold."""
        progress("  trying types, layouts, libraries and values")
        for change, variation, advice in sorted(self._changes(), key=lambda entry: "settings" in entry[1]):
            fresh = "settings" in variation
            outcome = self.replay(variation, fresh=fresh)
            failed = True if outcome.get("failures") or outcome.status == "crashed" else self.fails(outcome)
            if "device" not in variation and outcome.activity and not (failed or outcome.activity.ran_a_kernel):
                failed = None  # the CPU stood in, and cannot vouch for a card
            result: Any = {True: "fails", False: "right", None: "cannot run"}[failed]
            self._fault.experiments.append(Experiment(change, result, variation, advice))

    def _changes(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        recipe, specs = self._recipe, tensor_specs(self._recipe)
        on_gpu, amd = recipe["device"] != "cpu", self._vendor == "amd"
        for edge in self._fault.edges:
            if edge.axis in recipe["cuts"] and edge.last_good > 1:
                size = (
                    2 ** (edge.last_good.bit_length() - 2) if self._fault.kind == "lost precision" else edge.last_good
                )
                then = " and combine the parts in float32" if place_in_output(self._fault, edge.axis) < 0 else ""
                advice = f"split {edge.axis} into chunks of at most {size:,}{then}"
                yield f"{edge.axis} = {size:,}", {"sizes": {edge.axis: size}}, advice
        if self._fault.kind != "lost precision":
            yield from self._paddings()
        for dtype in FLOATS if recipe["dtype"] in FLOATS else ():
            # A type with fewer digits passes only because less is asked of it.
            narrower = _DIGITS[dtype] < _DIGITS[recipe["dtype"]]
            if dtype != recipe["dtype"] and not (narrower and self._fault.kind == "lost precision"):
                yield dtype, {"dtype": dtype}, f"run it in {dtype}"
        if any(spec["layout"] or spec["expanded"] for spec in specs):
            yield "contiguous inputs", {"layout": "contiguous"}, "call .contiguous() on its inputs"
        images = [spec for spec in specs if len(spec["dims"]) == 4 and "height" in spec["dims"]]
        if any(spec["layout"] != "channels_last" for spec in images):
            yield "channels-last inputs", {"layout": "channels_last"}, "use memory_format=torch.channels_last"
        if on_gpu and _USES_BLAS.fullmatch(recipe["family"]):
            for library, on_rocm in (("cublas", "rocBLAS"), ("cublaslt", "hipBLASLt")):
                line = f'torch.backends.cuda.preferred_blas_library("{library}")'
                yield on_rocm if amd else library, {"settings": [line]}, f"call {line}"
        if _USES_DNN.fullmatch(recipe["family"]) or (not on_gpu and _USES_BLAS.fullmatch(recipe["family"])):
            backend, library = ("cudnn", "MIOpen" if amd else "cuDNN") if on_gpu else ("mkldnn", "oneDNN")
            line = f"torch.backends.{backend}.enabled = False"
            yield f"{library} off", {"settings": [line]}, f"set {line}"
        if on_gpu and largest_tensor(recipe, recipe["sizes"]) <= 2**24 and not recipe["formula"]:
            yield "on the CPU", {"device": "cpu"}, "run it on the CPU"
        for values, change in (("normal", "standard random values"), ("constant", "one value throughout")):
            if specs and values != self._fault.values and (on_gpu or largest_tensor(recipe, recipe["sizes"]) <= 2**26):
                yield change, {"values": values}, ""

    def _paddings(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """A fault in the last, partial tile goes away at a round size."""
        for axis, size in self._recipe["sizes"].items():
            for multiple in (8, 16, 32, 64, 128, 256) if size % 256 and self._fault.values != "saved" else ():
                padded = -(-size // multiple) * multiple
                if padded == size or padded > max(2 * size, 64) or (size == 1 and axis != "rows"):
                    continue
                outcome = self.replay({"sizes": {axis: padded}})
                if self.fails(outcome) is False:
                    yield f"{axis} = {padded:,}", {"sizes": {axis: padded}}, f"pad {axis} to {padded:,}"
                    break
                roundest = {"sizes": {axis: -(-size // 256) * 256}}
                if outcome.seconds > _DEAR_SECONDS and (padded < 128 or self.fails(self.replay(roundest)) is not False):
                    break


@dataclass
class _AxisSearch:
    """Reduces one axis of a fault, with the others held."""

    shrinker: Shrinker
    fault: Fault
    axis: str
    deadline: float

    def __post_init__(self) -> None:
        self._others = {axis: size for axis, size in self.fault.sizes.items() if axis != self.axis}
        self._seen: dict[int, bool | None] = {self.fault.sizes[self.axis]: True}
        self._invalid: set[int] = set()
        self._dear = self.fault.sizes[self.axis]

    def run(self) -> None:
        if self._test(1):
            return
        test: Callable[[int, bool], bool | None] = self._test
        found = Search()
        for _ in range(6):
            found = search(range(1, self.fault.sizes[self.axis] + 1), test)
            smaller = self._smaller_failure(found)
            if smaller is None:
                break
            if smaller >= found.first_bad - 3:  # good and bad sizes alternate, so judge them in pairs
                test = self._test_pair
        if found.last_good is not None and found.last_good not in self._invalid:
            valid = min(size for size, failed in self._seen.items() if failed is False and size not in self._invalid)
            edge = AxisEdge(self.axis, found.last_good, found.first_bad, self._others, found.exact, valid)
            self.fault.edges.append(edge)

    def _smaller_failure(self, found: Search) -> int | None:
        """A bisection finds an edge, which need not be the first: tiles and kernel variants make islands."""
        bad = found.first_bad
        if bad is None or self.fault.kind == "lost precision":
            return None
        nearby = [bad - 2, bad - 3, bad // 2, bad // 3, *(bad - step for step in (8, 16, 32, 64))]
        return next((size for size in nearby if size >= 1 and self._test(size)), None)

    def _test_pair(self, size: int, fresh: bool = False) -> bool | None:
        return self._test(size, fresh) or (size > 1 and not fresh and self._test(size - 1))

    def _test(self, size: int, fresh: bool = False) -> bool | None:
        if size in self._seen and not fresh:
            return self._seen[size]
        if size > self._dear or time.monotonic() > self.deadline:
            return None
        if size in self._invalid:
            return False
        outcome = self.shrinker.replay({"sizes": {**self._others, self.axis: size}}, fresh)
        failed = self.shrinker.fails(outcome)
        if failed is None and outcome.status in ("error", "skipped", "crashed"):
            self._invalid.add(size)  # such as an image smaller than its kernel
            failed = False
        if failed and size < self.fault.sizes[self.axis]:
            self.fault.sizes[self.axis], self.fault.verdict = size, outcome.value or {}
        if failed and (outcome.seconds > _DEAR_SECONDS or not self.fault.has_value):
            self._dear = min(self._dear, size)
        self._seen[size] = self._seen.get(size) or failed  # a failure is proof, but a pass may be luck
        return failed
