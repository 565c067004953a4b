"""Counts a script's calls in groups, and decides which of them are checked."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from typing import Any, Callable, Protocol

import torch

from casebook.worker.hunt.call import Uncheckable
from casebook.worker.hunt.ledger import Ledger
from casebook.worker.hunt.messages import Note, Tally
from casebook.worker.hunt.places import Places
from casebook.worker.hunt.recipe import current_settings
from casebook.worker.hunt.reference import RANDOM

# Every repeat of a call is checked until that has taken this long. Then repeats get a share of the script's time.
_FREE_SECONDS = {False: 5.0, True: 1.5}  # by whether the call is on a GPU, whose time costs more
_SHARE = 0.1
_CALLS_WITH_FORWARD_LINES = 20_000
_MOST_FAULTS = 5
_Tensor = torch.Tensor


class Group:
    """All the calls of one operator with the same shapes, strides, types and options."""

    __slots__ = ("calls", "caveat", "checked", "due", "name", "number", "reason", "seconds", "told")

    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name
        self.calls = self.checked = 0
        self.due: float = 0  # the count of calls at which to look at it again
        self.seconds = 0.0
        self.told = False  # whether the book knows of it
        self.reason = ""  # why it cannot be checked
        self.caveat = ""  # what its checks leave out


class Checker(Protocol):
    """Either step may raise Uncheckable."""

    def prepare(self, group: Group, args: Any, kwargs: Any) -> Any:
        """Before the call. Returns what `check` needs, or nothing if there is to be no check."""

    def check(self, group: Group, prepared: Any, result: Any) -> None: ...


class _ThreadState(threading.local):
    paused = False  # in a check, whose own calls are none of the script's
    is_new = False  # a thread of the script's that has made no call yet
    random_calls = 0
    faults = 0
    inside = 0  # the group of the call that is running, such as a compiled graph that calls operators


class Sampler:
    """`running[0]` holds the number of the group of call that is running, negated once it has returned."""

    def __init__(self, places: Places, running: Any, tell: Callable[[Note], None]) -> None:
        self._running, self.tell = running, tell
        self.places, self.ledger, self.thread = places, Ledger(), _ThreadState()
        self.settings = current_settings()
        self._groups: dict[Any, Group] = {}
        self._numbers, self._calls = itertools.count(1), 0
        self._started, self._checking, self._checking_repeats = time.monotonic(), 0.0, 0.0
        self._threads = 0
        self.faulty: set[str] = set()
        self.first_fault_at: float | None = None
        self.raised: tuple[BaseException, int] | None = None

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
        self.thread.random_calls += group.reason == RANDOM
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
            raise
        finally:
            self._running[0], thread.inside = last, outer

    def run_and_check(self, group: Group, checker: Checker, function: Any, args: Any, kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            group.reason = "a CUDA graph was recording it"
            return self.run(group, function, args, kwargs)
        prepared = self.attempt(group, checker.prepare, args, kwargs)
        thread = self.thread
        faults, random_calls = thread.faults, thread.random_calls
        settings = current_settings() if self.ledger.emulated else None
        try:
            result = self.run(group, _waited_for(function), args, kwargs)
        finally:
            if off_kernels := self.ledger.enter():
                group.reason, group.due = off_kernels, float("inf")
        if settings:  # what the emulator sets as it loads a library is not the script's, and would misdirect a card
            self.settings.update(current_settings().items() - settings.items())
        # Inside a function, an operator may have been random, or have been blamed already.
        drew = thread.random_calls != random_calls and not group.caveat
        if prepared and not off_kernels and not drew and thread.faults == faults:
            self.attempt(group, checker.check, prepared, result)
        thread.random_calls += group.reason == RANDOM
        return result

    def attempt(self, group: Group, step: Callable[..., Any], *arguments: Any) -> Any:
        """Nothing that goes wrong in a check may reach the script."""
        started = time.monotonic()
        self.thread.paused, self._running[1] = True, group.number
        self.ledger.enter()
        try:
            return step(group, *arguments)
        except Exception as error:
            failed = f"checking it failed ({type(error).__name__}: {str(error).strip()[:80]})".splitlines()[0]
            group.reason, group.due = str(error) if isinstance(error, Uncheckable) else failed, float("inf")
            if "memory" in group.reason and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return None
        finally:
            self.ledger.skip()
            self.thread.paused, self._running[1] = False, 0
            seconds = time.monotonic() - started
            group.seconds += seconds
            self._checking += seconds
            self._checking_repeats += seconds if group.calls > 1 else 0

    def blame(self, name: str, note: Note) -> None:
        self.faulty.add(name)
        self.thread.faults += 1
        self.tell({"name": name, "place": self.places.here(), **note})
        self.first_fault_at = self.first_fault_at or time.monotonic()

    def tally(self) -> Tally:
        groups = list(self._groups.values())
        unchecked: Counter[tuple[str, str]] = Counter()
        for group in groups:
            if reason := group.caveat if group.checked else group.reason:
                unchecked[group.name, reason] += group.calls
        tally: Tally = {
            "calls": self._calls,
            "checked": sum(group.checked for group in groups),
            "distinct": len(groups),
            "distinct_checked": sum(bool(group.checked) for group in groups),
            "checking_seconds": round(self._checking, 2),
            "used_gpu": torch.cuda.is_initialized(),
            "unchecked": [{"op": op, "reason": why, "calls": calls} for (op, why), calls in unchecked.most_common()],
        }
        if self.ledger.emulated:
            tally["operators"], tally["lacks"] = self.ledger.operators(), list(self.ledger.lacks)
        return tally


def _outline(values: Any) -> tuple[Any, ...]:
    """What picks a kernel. Real numbers are left out, as a learning rate differs at each step."""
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
    """So that a fault on the GPU surfaces inside the call that caused it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return result

    return run
