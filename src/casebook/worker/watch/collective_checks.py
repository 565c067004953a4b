"""Judges a sample of a script's collectives, on every rank.

Each rank posts what it sends in the process group's store, which is plain TCP and shares nothing with RCCL or gloo.
All ranks must choose the same calls without a word to each other, so the choice goes by count, and never by time.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import threading
import time
from collections import Counter
from typing import Any, Callable, NamedTuple

import torch

from casebook.worker.oracle.call import is_capturing, memory_of
from casebook.worker.oracle.collectives import Collective, Sender, compare
from casebook.worker.oracle.judgement import NOT_FINITE, Judgement, Uncheckable, judgement
from casebook.worker.oracle.reference import require_plain
from casebook.worker.oracle.replacements import wrap_replaced_collectives
from casebook.worker.torch_internals import default_store, is_coalescing, unobserved
from casebook.worker.watch.hooks import intercepted
from casebook.worker.watch.messages import CollectiveCall
from casebook.worker.watch.sampler import Group, Sampler

_STRETCH = 2**19  # elements; the store takes no more than 8 MB at once
_MOST_STRETCHES = 16  # of one tensor; enough for a whole bucket of DistributedDataParallel
_FIRST_CALLS = {False: 32, True: 2}  # by whether it is large; after those, each call whose number is a power of two
_WAIT_SECONDS = 60
_IN_PART = f"of each tensor, only {_MOST_STRETCHES * _STRETCH:,} values were checked, in stretches from end to end"
_REPLACED = "it was replaced, so its result was checked only against what it handed to torch's collective"


class _Exchange(NamedTuple):
    collective: Collective
    ticket: str  # the same on each rank


class _Postponed(threading.local):
    """The checks that wait for a replaced function, which may spoil a result after the operator has returned."""

    checks: list[Callable[[], Any]] | None = None


class CollectiveChecker:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._postponed = sampler, _Postponed()
        self._counts: Counter[str] = Counter()
        self._posted: dict[str, tuple[Any, int, list[str]]] = {}  # by ticket: the store, its readers and our keys
        self.calls = self.checked = 0

    def observe(self, operator: Any, args: Any, kwargs: Any) -> Any:
        sampler = self._sampler
        tensors = [value for value in args if not isinstance(value, torch.ScriptObject)]  # those are new at each call
        group = sampler.count(id(operator), operator, tensors, {})
        sampler.introduce(group)
        self.calls += 1
        exchange = sampler.attempt(group, self._post, operator, args, kwargs)
        result = sampler.run(group, operator, args, kwargs)
        if exchange:
            check = functools.partial(sampler.attempt, group, self._check, exchange, result)
            if self._postponed.checks is None:
                check()
            else:
                group.caveat = _REPLACED
                group.leave_unjudged(Uncheckable("a replaced function went on to use its result", "in part"))
                self._postponed.checks.append(check)
        return result

    def watch_replaced_functions(self) -> None:
        wrap_replaced_collectives(self._checked_on_return)

    def _checked_on_return(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(args: Any, kwargs: Any) -> Any:
            if self._postponed.checks is not None:
                return function(*args, **kwargs)
            checks = self._postponed.checks = []
            try:
                result = function(*args, **kwargs)
            finally:
                self._postponed.checks = None
            for check in checks[-1:]:  # an earlier one's result may have been put to further use
                check()
            return result

        return intercepted(function, run)

    def _post(self, group: Group, operator: Any, args: Any, kwargs: Any) -> _Exchange | None:
        collective = Collective(operator, args, kwargs)
        require_plain(collective.tensors)
        if is_capturing():
            raise Uncheckable("a CUDA graph was recording it", "out of sight")
        if is_coalescing():
            raise Uncheckable("it was put off, to be sent along with others")
        ranks = torch.distributed.get_process_group_ranks(collective.group)
        series = f"casebook/{collective.group.group_name}/{hash(tuple(ranks))}/{collective.kind}/{collective.elements}"
        self._counts[series] += 1
        count = self._counts[series]
        if count > _FIRST_CALLS[collective.elements > _STRETCH] and count & (count - 1):
            group.leave_unjudged(
                Uncheckable("only a sample of the collectives of one kind and size is judged", "in part")
            )
            return None
        self._withdraw_what_was_read()
        store, exchange = default_store(), _Exchange(collective, f"{series}/{count}")
        keys: list[str] = []
        self._posted[exchange.ticket] = store, collective.size, keys
        with unobserved():
            for place, chunk in enumerate(collective.sent()):
                for start in _stretches(chunk):
                    keys.append(_key(exchange, Sender(collective.rank, place), start))
                    store.set(keys[-1], memory_of(chunk[start : start + _STRETCH].cpu().contiguous()))
        store.add(f"{exchange.ticket}/read", 0)  # it returns only once the store has taken in all before it
        return exchange

    def _withdraw_what_was_read(self) -> None:
        for ticket, (store, readers, _) in list(self._posted.items()):
            if store.add(f"{ticket}/read", 0) >= readers or len(self._posted) > 8 * _FIRST_CALLS[False]:
                for key in self._posted.pop(ticket)[2]:
                    store.delete_key(key)

    def _check(self, group: Group, exchange: _Exchange, result: Any) -> None:
        store = default_store()
        try:
            _wait_for(result[-1] if isinstance(result, tuple) else result, exchange.collective)
            with unobserved():
                verdict = self._verdict(group, exchange, store)
        finally:
            store.add(f"{exchange.ticket}/read", 1)
        group.checked += 1
        self.checked += 1
        if verdict and self._sampler.wants(group.name):
            self._sampler.blame(group.name, {"fault": verdict, "collective": _described(exchange.collective)})

    def _verdict(self, group: Group, exchange: _Exchange, store: Any) -> Judgement | None:
        """The judgement on what this rank received, or None if all is right."""
        wrong = total = 0
        example = ""
        for chunk, sources in exchange.collective.received():
            if len(chunk) > _MOST_STRETCHES * _STRETCH:
                group.caveat = _IN_PART
            for start in _stretches(chunk):
                got, keys = chunk[start : start + _STRETCH].cpu(), [_key(exchange, it, start) for it in sources]
                if not store.check(keys):
                    raise Uncheckable("a rank that is not watched took part in it")
                terms = [torch.frombuffer(bytearray(store.get(key)), dtype=got.dtype) for key in keys]
                if any(len(term) != len(got) for term in terms):
                    raise Uncheckable("the ranks gave it tensors of different sizes")
                expected, is_wrong = compare(got, terms, exchange.collective.reduction)
                wrong, total = wrong + int(is_wrong.sum()), total + len(got)
                if wrong and not example:
                    first = int(is_wrong.byte().argmax())
                    sender = f" from rank {sources[0].rank}" if len(sources) == 1 else ""
                    example = (
                        f"element {start + first:,}{sender} is {got[first].item():.7g} for {expected[first].item():.7g}"
                    )
        if not wrong:
            return None
        return judgement("wrong result", f"{wrong:,} of {total:,} values are wrong: {example}", NOT_FINITE)


def _described(collective: Collective) -> CollectiveCall:
    first = collective.tensors[0]
    return {
        "shapes": [list(tensor.shape) for tensor in collective.tensors],
        "dtype": str(first.dtype).split(".")[1],
        "device": str(first.device),
        "backend": str(torch.distributed.get_backend(collective.group)),
        "ranks": collective.size,
        "reduction": collective.reduction,
    }


def _stretches(chunk: Any) -> list[int]:
    starts = range(0, len(chunk), _STRETCH)
    spread = {starts[step * (len(starts) - 1) // (_MOST_STRETCHES - 1)] for step in range(_MOST_STRETCHES) if starts}
    return sorted(spread)


def _key(exchange: _Exchange, source: Sender, start: int) -> str:
    return f"{exchange.ticket}/{source.rank}/{source.chunk}/{start}"


def _wait_for(boxed: Any, collective: Collective) -> None:
    """Wait for a collective, but not for ever: the other ranks may be waiting for this one."""
    work = torch.distributed.Work.unbox(boxed)
    if work is None:  # it runs on the script's own stream
        return
    with contextlib.suppress(RuntimeError):
        if not collective.tensors[0].is_cuda:
            work.wait(datetime.timedelta(seconds=_WAIT_SECONDS))
            return
        deadline = time.monotonic() + _WAIT_SECONDS  # a time-out in `wait` would make RCCL abort
        while not work.is_completed() and time.monotonic() < deadline:
            time.sleep(0.001)
        if work.is_completed():
            work.wait()
            return
    raise Uncheckable(f"it failed, or had not ended after {_WAIT_SECONDS} s", "check failed")
