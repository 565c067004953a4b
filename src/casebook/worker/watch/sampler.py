"""Counts a script's calls in groups, and decides which of them are judged."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import Counter
from typing import Any, Callable, Protocol

import torch

from casebook.worker.emulators import has_bridge, own_emulator, take_activity
from casebook.worker.oracle.call import is_capturing
from casebook.worker.oracle.judgement import BEYOND_JUDGING, Uncheckable, UnjudgedCause
from casebook.worker.oracle.reference import RANDOM
from casebook.worker.replay.settings import Settings
from casebook.worker.watch.error_reports import ErrorReporter, wait_for_stream
from casebook.worker.watch.messages import Note, OperatorCounts, Tally
from casebook.worker.watch.places import Places

# Every repeat of a call is checked until that has taken this long. Then repeats get a share of the script's time.
_FREE_SECONDS = {False: 5.0, True: 1.5}  # by whether the call is on a GPU, whose time costs more
_SHARE = 0.1
_CALLS_WITH_FORWARD_LINES = 20_000
_MOST_FAULTS = 5
_Tensor = torch.Tensor


class EmulatorCounts:
    """Where the script's operators ran, on the book's emulator. The watch's own work is left out."""

    def __init__(self) -> None:
        self.is_present = own_emulator() is not None
        self._on_amd: Counter[tuple[str, str]] = Counter()
        self._on_cpu: Counter[str] = Counter()
        self.lacks: dict[str, None] = {}
        self.entries_on_amd = 0

    def enter(self, since: int = 0) -> Uncheckable | None:
        """Count what has run since the last entry. Returns why a call cannot be judged, or nothing.

        `since` is `entries_on_amd` as the call began, since the operators inside a graph make entries of their own.
        """
        if not (activity := take_activity()):
            return None
        for operator, libraries in activity["on_amd"].items():
            self._on_amd.update({(operator, library): calls for library, calls in libraries.items()})
        self._on_cpu.update(activity["on_cpu"])
        self.lacks.update(dict.fromkeys(activity["lacks"]))
        if activity["lacks"]:
            return Uncheckable(f"the emulator lacks {', '.join(activity['lacks'])}", "emulator lacks")
        self.entries_on_amd += bool(activity["on_amd"] or (activity["kernels"] and not has_bridge()))
        ran_a_kernel = self.entries_on_amd > since
        return None if ran_a_kernel else Uncheckable("it ran on the CPU, not on AMD's kernels", "on the CPU")

    def skip(self) -> None:
        take_activity()

    def operators(self) -> OperatorCounts:
        on_amd: dict[str, dict[str, int]] = {}
        for (operator, library), calls in list(self._on_amd.items()):
            on_amd.setdefault(operator, {})[library] = calls
        return {"on_amd": on_amd, "on_cpu": dict(self._on_cpu)}


class Group:
    """All the calls of one operator with the same shapes, strides, types, options and settings."""

    __slots__ = ("calls", "cause", "caveat", "checked", "due", "name", "number", "reason", "seconds", "told")

    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name
        self.calls = self.checked = 0
        self.due: float = 0  # the count of calls at which to look at it again
        self.seconds = 0.0
        self.told = False  # whether the book knows of it
        self.cause: UnjudgedCause | None = None  # why it cannot be checked
        self.reason = ""  # the same in words
        self.caveat = ""  # what its checks leave out

    def leave_unjudged(self, why: Uncheckable) -> None:
        self.cause, self.reason = why.cause, str(why)


class Checker(Protocol):
    """Judges one kind of call, in two steps. Either may raise Uncheckable."""

    def prepare(self, group: Group, args: Any, kwargs: Any) -> Any:
        """Keep what `check` will need, before the call. Returns nothing if there is to be no check."""

    def check(self, group: Group, prepared: Any, result: Any) -> None: ...


class _ThreadState(threading.local):
    paused = False  # in a check, whose own calls are none of the script's
    is_new = False  # a thread of the script's that has made no call yet
    random_calls = 0
    faults = 0
    inside = 0  # the group of the call that is running, such as a compiled graph that calls operators


class Sampler:
    """Runs each call, and checks those that are due. `running[0]` is the running group, negated once it returns."""

    def __init__(self, places: Places, running: Any, tell: Callable[[Note], None]) -> None:
        self._running, self.tell = running, tell
        self.places, self.emulator, self.thread = places, EmulatorCounts(), _ThreadState()
        self.settings = Settings()
        self._groups: dict[Any, Group] = {}
        self._numbers, self._calls = itertools.count(1), 0
        self._started, self._checking, self._checking_repeats = time.monotonic(), 0.0, 0.0
        self._threads = 0
        self.faulty: set[str] = set()
        self.first_fault_at: float | None = None
        self.raised: tuple[BaseException, int] | None = None
        self.errors = ErrorReporter(self._announce, lambda: bool(self.thread.paused or self.thread.inside))

    @property
    def is_checking(self) -> bool:
        return bool(self._running[1])

    @property
    def has_threads(self) -> bool:
        """Whether several of the script's threads have run operators, so that one may write what another reads."""
        return self._threads > 1

    def new_group(self, name: str) -> Group:
        return Group(next(self._numbers), name)

    def introduce(self, group: Group, more: Note | None = None) -> None:
        """Tell of a group before its first call, in case that never returns."""
        if not group.told:
            group.told = True
            self.tell({"group": group.number, "name": group.name, "place": self.places.here(), **(more or {})})

    def count(self, identity: Any, called: Any, args: Any, kwargs: Any) -> Group:
        """The group that this call falls in. `called` spells its name."""
        self._calls += 1
        if self.thread.is_new:
            self.thread.is_new, self._threads = False, self._threads + 1
        if self._calls < _CALLS_WITH_FORWARD_LINES:
            self.places.note_forward()
        identity = identity, self.settings.key()
        try:
            key: Any = (identity, _outline(args), _outline(kwargs.values()) if kwargs else None)
            group = self._groups.get(key)
        except (RuntimeError, TypeError):  # a tensor without strides, or an argument without a hash
            key = (identity, None, None)
            group = self._groups.get(key)
        if group is None:
            group = self._groups.setdefault(key, self.new_group(str(called)))
        group.calls += 1
        return group

    def observe(self, group: Group, checker: Checker, function: Any, args: Any, kwargs: Any) -> Any:
        if self.is_due(group):
            return self.run_and_check(group, checker, function, args, kwargs)
        self.thread.random_calls += group.cause == "random"
        return self.run(group, function, args, kwargs)

    def wants(self, name: str) -> bool:
        return name not in self.faulty and len(self.faulty) < _MOST_FAULTS

    def is_due(self, group: Group) -> bool:
        if group.calls <= group.due:
            return False
        if not group.told:
            return True
        if not self.wants(group.name):
            group.due = float("inf")
            return False
        if self.emulator.is_present:  # beside an emulated kernel, a check costs little
            return True
        if self._checking_repeats < _FREE_SECONDS[torch.cuda.is_initialized()]:
            return True
        # Each group gets an equal part of the share, so the cheap ones are checked often and the slow ones seldom.
        part = _SHARE * (time.monotonic() - self._started - self._checking) / len(self._groups)
        if group.seconds <= part:
            return True
        group.due = group.calls * 1.1
        return False

    def run(self, group: Group, function: Any, args: Any, kwargs: Any) -> Any:
        thread = self.thread
        outer = thread.inside
        last = outer or (-group.number if group.calls else -abs(self._running[0]))  # a view is no suspect for a death
        self._running[0] = thread.inside = group.number
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.raised = error, group.number
            if not group.cause:
                group.leave_unjudged(Uncheckable("it raised an error", "raised"))
            self.errors.report(error, group.name, {"raised_in": group.number})
            raise
        finally:
            self._running[0], thread.inside = last, outer

    def run_and_check(self, group: Group, checker: Checker, function: Any, args: Any, kwargs: Any) -> Any:
        if is_capturing():
            group.leave_unjudged(Uncheckable("a CUDA graph was recording it", "out of sight"))
            return self.run(group, function, args, kwargs)
        prepared = self.attempt(group, checker.prepare, args, kwargs)
        thread = self.thread
        faults, random_calls, entries = thread.faults, thread.random_calls, self.emulator.entries_on_amd
        try:
            with self.settings.ignoring_variables() if self.emulator.is_present else contextlib.nullcontext():
                result = self.run(group, _waited_for(function), args, kwargs)
        finally:
            if off_kernels := self.emulator.enter(entries):
                group.leave_unjudged(off_kernels)
        # Inside a function, an operator may have been random, or have been blamed already.
        drew = thread.random_calls != random_calls and not group.caveat
        if drew:
            group.leave_unjudged(Uncheckable(RANDOM, "random"))
        if prepared and not off_kernels and not drew and thread.faults == faults:
            self.attempt(group, checker.check, prepared, result)
        thread.random_calls += group.cause == "random"
        return result

    def attempt(self, group: Group, step: Callable[..., Any], *arguments: Any) -> Any:
        """Run one step of a check. Whatever it raises becomes the group's cause, and never reaches the script."""
        started = time.monotonic()
        self.thread.paused, self._running[1] = True, group.number
        self.emulator.enter()
        try:
            return step(group, *arguments)
        except Exception as error:
            # A variable that held the error would keep this frame alive, and with it the script's tensors.
            group.leave_unjudged(Uncheckable.from_error(error, in_reference=False))
            group.due = float("inf")
            if group.cause == "no memory" and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return None
        finally:
            self.emulator.skip()
            self.thread.paused, self._running[1] = False, 0
            seconds = time.monotonic() - started
            group.seconds += seconds
            self._checking += seconds
            self._checking_repeats += seconds if group.calls > 1 else 0

    def blame(self, name: str, note: Note) -> None:
        self.faulty.add(name)
        self._announce(name, note)

    def _announce(self, name: str, note: Note) -> None:
        self.thread.faults += 1
        self.tell({"name": name, "place": self.places.here(), **note})
        self.first_fault_at = self.first_fault_at or time.monotonic()

    def tally(self) -> Tally:
        groups = list(self._groups.values())
        unchecked: Counter[tuple[str, UnjudgedCause, str]] = Counter()
        for group in groups:
            if group.caveat or not group.checked:
                unchecked[(group.name, *self._gap_in(group))] += group.calls
        tally: Tally = {
            "calls": self._calls,
            "checked": sum(group.checked for group in groups),
            "distinct": len(groups),
            "distinct_checked": sum(bool(group.checked) for group in groups),
            "distinct_checkable": sum(self._gap_in(group)[0] not in BEYOND_JUDGING for group in groups),
            "checking_seconds": round(self._checking, 2),
            "used_gpu": torch.cuda.is_initialized(),
            "unchecked": [
                {"op": op, "cause": cause, "reason": reason, "calls": calls, "opaque": not op.startswith("aten.")}
                for (op, cause, reason), calls in unchecked.most_common()
            ],
        }
        if self.emulator.is_present:
            tally["operators"], tally["lacks"] = self.emulator.operators(), list(self.emulator.lacks)
        return tally

    def unjudged(self) -> list[tuple[int, UnjudgedCause]]:
        return [(group.number, self._gap_in(group)[0]) for group in list(self._groups.values()) if not group.checked]

    def _gap_in(self, group: Group) -> tuple[UnjudgedCause, str]:
        """What a group's verdicts leave out, or why it has none."""
        if group.checked:
            return "in part", group.caveat
        if group.cause:
            return group.cause, group.reason
        if self.first_fault_at:
            return "after a fault", "it came after a fault in it, or after five faults"
        return "check failed", "the script ended before it was judged"


def _outline(values: Any) -> tuple[Any, ...]:
    """What of these arguments picks a kernel. Real numbers are left out, as a learning rate differs at each step."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, _Tensor):
            parts += (value.shape, value.stride(), value.dtype, value.is_cuda)
        elif type(value) in (list, tuple):
            parts.append((len(value), *_outline(value if len(value) <= 8 else (value[0], value[-1]))))
        elif type(value) is not float:
            parts.append(value)
    return tuple(parts)


def _waited_for(function: Any) -> Any:
    """`function`, followed by a wait, so that a fault on the GPU surfaces inside the call that caused it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        wait_for_stream()
        return result

    return run
