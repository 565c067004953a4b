"""Sums up the ranks of a script that ran under torchrun."""

import re
from dataclasses import replace
from typing import Any, cast

from casebook.hunt.watch.alarm import Alarm
from casebook.hunt.watch.listener import Watched
from casebook.worker.watch.messages import Tally, UncheckedOperator

_COUNTS = (
    *("calls", "checked", "distinct", "distinct_checked", "distinct_checkable", "checking_seconds"),
    *("collectives", "collectives_checked"),
)
# What a rank raises once another has gone.
_PEER_HAS_GONE = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def sum_up(launcher: Watched, ranks: dict[int, Watched]) -> Watched:
    """One fault stands for the same fault on every rank."""
    whole = Watched(launcher.ending, launcher.account, ranks=dict(sorted(ranks.items())))
    alarms: dict[tuple[str, str], Alarm] = {}
    for rank, watched in whole.ranks.items():
        for alarm in watched.alarms:
            first_seen = alarms.get((alarm.name, alarm.kind), alarm)
            alarms[alarm.name, alarm.kind] = replace(first_seen, ranks=(*first_seen.ranks, rank))
    whole.alarms = list(alarms.values())
    whole.unjudged = [call for watched in whole.ranks.values() for call in watched.unjudged]
    if ranks:
        whole.tally = _total([watched.tally for watched in whole.ranks.values()])
    broken = [(rank, watched) for rank, watched in whole.ranks.items() if watched.ending in ("died", "failed")]
    hung = [(rank, watched) for rank, watched in whole.ranks.items() if watched.ending in ("timed out", "lost")]
    if broken or hung:
        rank, first = min(broken or hung, key=lambda pair: bool(_PEER_HAS_GONE.search(pair[1].error)))
        whole.ending, whole.account = first.ending, f"Rank {rank}: {first.account}"
        whole.last_call, whole.location = first.last_call, first.location
        whole.error, whole.out_of_memory = first.error, first.out_of_memory
    return whole


def _total(tallies: list[Tally]) -> Tally:
    each = cast(list[dict[str, Any]], tallies)
    total = cast(Tally, {key: sum(it.get(key, 0) for it in each) for key in _COUNTS if any(key in it for it in each)})
    unchecked: dict[tuple[str, str], UncheckedOperator] = {}
    for row in (row for tally in tallies for row in tally["unchecked"]):
        unchecked.setdefault((row["op"], row["reason"]), {**row, "calls": 0})["calls"] += row["calls"]
    total["unchecked"] = list(unchecked.values())
    total["rough"] = list({row["op"]: row for tally in tallies for row in tally["rough"]}.values())
    total["same_kernel"] = list({name: None for tally in tallies for name in tally.get("same_kernel", [])})
    total["used_gpu"] = any(tally.get("used_gpu") for tally in tallies)
    return total
