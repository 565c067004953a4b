"""Sums up the ranks of a script that ran under torchrun."""

import re
from collections import Counter
from typing import Any, cast

from casebook.watching.faults import Fault
from casebook.watching.listening import Watched
from casebook.worker.hunt.messages import Tally

_COUNTS = ("calls", "checked", "distinct", "distinct_checked", "checking_seconds", "collectives", "collectives_checked")
# What a rank raises once another has gone.
_PEER_HAS_GONE = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def sum_up(launcher: Watched, ranks: dict[int, Watched]) -> Watched:
    """One fault stands for the same fault on every rank."""
    whole = Watched(launcher.ending, launcher.account, ranks=dict(sorted(ranks.items())))
    faults: dict[tuple[str, str], Fault] = {}
    for rank, watched in whole.ranks.items():
        for fault in watched.faults:
            faults.setdefault((fault.name, fault.kind), fault).ranks.append(rank)
    whole.faults = list(faults.values())
    if ranks:
        whole.tally = _total([watched.tally for watched in whole.ranks.values()])
    broken = [(rank, watched) for rank, watched in whole.ranks.items() if watched.ending in ("died", "failed")]
    hung = [(rank, watched) for rank, watched in whole.ranks.items() if watched.ending == "timed out"]
    if broken or hung:
        rank, first = min(broken or hung, key=lambda pair: bool(_PEER_HAS_GONE.search(pair[1].account)))
        whole.ending, whole.account = first.ending, f"Rank {rank}: {first.account}"
        whole.last_call, whole.location = first.last_call, first.location
    return whole


def _total(tallies: list[Tally]) -> Tally:
    each = cast(list[dict[str, Any]], tallies)
    total = cast(Tally, {key: sum(it.get(key, 0) for it in each) for key in _COUNTS if any(key in it for it in each)})
    unchecked: Counter[tuple[str, str]] = Counter()
    for row in (row for tally in tallies for row in tally["unchecked"]):
        unchecked[row["op"], row["reason"]] += row["calls"]
    total["unchecked"] = [{"op": op, "reason": reason, "calls": calls} for (op, reason), calls in unchecked.items()]
    total["rough"] = list({row["op"]: row for tally in tallies for row in tally["rough"]}.values())
    total["same_kernel"] = list({name: None for tally in tallies for name in tally.get("same_kernel", [])})
    total["used_gpu"] = any(tally.get("used_gpu") for tally in tallies)
    return total
