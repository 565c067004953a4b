"""Turns two stacks' readings into what each operator costs, and decides whether that has grown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from casebook.worker.slowdown import MOST_ROUNDS, weigh
from casebook.worker.watch.messages import Reading, Readings, Site

# Well under twofold, so that noise cannot hide a twofold slowdown.
SLOWER, CLEARLY_SLOWER = 1.4, 1.25
# An operator matters if it adds this share of the old stack's whole time, and this many seconds.
SHARE, LEAST_SECONDS = 0.05, 0.005
# Shorter pauses between operators are mostly our own measuring.
LEAST_PAUSE = 0.001
FEWEST_ROUNDS = 3
FIRST_CALL_SECONDS = 10.0
LARGER, LEAST_BYTES = 1.2, 50_000_000

_BySite = dict[Site, float]
_ByCall = dict[tuple[Site, str], float]


@dataclass(frozen=True)
class Round:
    """The script run once on each stack, one straight after the other."""

    old: Readings
    new: Readings


@dataclass(frozen=True)
class Growth:
    op: str
    site: Site  # where it grew most
    old: float  # seconds or bytes
    new: float
    replaces: tuple[str, ...] = ()  # what the old stack ran there instead


@dataclass(frozen=True)
class Slowdown:
    growth: Growth
    verdict: Literal["slower", "unsure"]
    before_the_operator: bool  # the time passes in the Python code that leads up to it
    quicker_rounds: int  # of the old stack, than the new one's best


class _Names:
    """Names operators alike on both stacks. Where they run other operators at a site, all count as the costliest.

    Where it compiles other graphs, work moves from line to line, so all that has moved counts as one.
    """

    def __init__(self, first: Round, cost: Callable[[Reading], float]) -> None:
        old, new = (_by_site(readings, cost) for readings in (first.old, first.new))
        self._merged: dict[tuple[Site, str], str] = {}
        self.replaced: dict[str, set[str]] = defaultdict(set)
        if _graphs(first.old) != _graphs(first.new):
            self._merge(_flat(old, old), _flat(new, new))
        else:
            for site in new.keys() & old.keys():
                self._merge(_flat(old, [site]), _flat(new, [site]))

    def _merge(self, old: _ByCall, new: _ByCall) -> None:
        if added := new.keys() - old.keys():
            name, dropped = max(sorted(added), key=new.__getitem__)[1], old.keys() - new.keys()
            self._merged |= dict.fromkeys(added | dropped, name)
            self.replaced[name] |= {op for site, op in dropped if old[site, op] > 0.1 * sum(old.values())}

    def of(self, reading: Reading) -> str:
        return self._merged.get((Site(*reading["site"]), reading["op"]), reading["op"])


def _graphs(readings: Readings) -> set[str]:
    return {reading["op"] for reading in readings["readings"] if reading["op"].startswith("torch.compile(")}


def _flat(costs: dict[Site, dict[str, float]], sites: Iterable[Site]) -> _ByCall:
    return {(site, op): cost for site in sites for op, cost in costs[site].items()}


def _by_site(readings: Readings, cost: Callable[[Reading], float]) -> dict[Site, dict[str, float]]:
    costs: dict[Site, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for reading in readings["readings"]:
        costs[Site(*reading["site"])][reading["op"]] += cost(reading)
    return costs


def _by_operator(readings: Readings, names: _Names, cost: Callable[[Reading], float]) -> dict[str, _BySite]:
    costs: dict[str, _BySite] = defaultdict(lambda: defaultdict(float))
    for reading in readings["readings"]:
        costs[names.of(reading)][Site(*reading["site"])] += cost(reading)
    return costs


def _growths(rounds: Sequence[Round], cost: Callable[[Reading], float]) -> dict[Growth, list[tuple[float, float]]]:
    """Each operator at its best on each stack, with its old and new cost in every round."""
    names = _Names(rounds[0], cost)
    old = [_by_operator(each.old, names, cost) for each in rounds]
    new = [_by_operator(each.new, names, cost) for each in rounds]
    growths = {}
    for op in list(new[0]):
        before, after = (min((costs[op] for costs in side), key=_total) for side in (old, new))
        site = max(new[0][op], key=lambda site: after[site] - before[site])
        growth = Growth(op, site, _total(before), _total(after), tuple(sorted(names.replaced[op])))
        growths[growth] = [(_total(was[op]), _total(now[op])) for was, now in zip(old, new, strict=True)]
    return growths


def _total(costs: _BySite) -> float:
    return sum(costs.values())


def _warm_seconds(reading: Reading) -> float:
    return reading["calls"] * reading.get("seconds", 0.0)


def _pauses(reading: Reading) -> float:
    pause = reading.get("pause", 0.0)
    return reading["calls"] * pause if reading["calls"] > 2 and pause > LEAST_PAUSE else 0.0


def whole_seconds(sides: Sequence[Readings]) -> float:
    return min(sum(_warm_seconds(reading) + _pauses(reading) for reading in side["readings"]) for side in sides)


def slowdowns(rounds: Sequence[Round]) -> list[Slowdown]:
    """Each operator that the slowdown oracle finds slower, or is unsure of."""
    least = max(SHARE * whole_seconds([each.old for each in rounds]), LEAST_SECONDS)
    found = []
    for cost in (_warm_seconds, _pauses):
        for growth, pairs in _growths(rounds, cost).items():
            verdict, quicker_rounds = weigh(pairs, SLOWER, CLEARLY_SLOWER, least)
            if verdict:
                found.append(Slowdown(growth, verdict, cost is _pauses, quicker_rounds))
    return sorted(found, key=lambda slowdown: slowdown.growth.old - slowdown.growth.new)


def needs_another(rounds: Sequence[Round]) -> bool:
    if len(rounds) < FEWEST_ROUNDS:
        return True
    return len(rounds) < MOST_ROUNDS and any(slowdown.verdict == "unsure" for slowdown in slowdowns(rounds))


def first_calls(rounds: Sequence[Round]) -> list[Growth]:
    """What each operator's first calls cost beyond a warm call, the costliest on the new stack first."""
    growths = _growths(rounds, lambda reading: max(0.0, reading.get("first", 0.0) - reading.get("seconds", 0.0)))
    return sorted((growth for growth in growths if max(growth.old, growth.new) >= 0.05), key=lambda it: -it.new)


def is_larger(measured: Round) -> bool:
    old, new = measured.old["peak"], measured.new["peak"]
    return new >= LARGER * old and new - old >= LEAST_BYTES


def memory_culprit(measured: Round) -> Growth | None:
    """The operator whose one call needs most more, or else the one that leaves most more behind."""
    enough = (measured.new["peak"] - measured.old["peak"]) / 3
    names = _Names(measured, lambda reading: reading.get("extra", 0))
    most: dict[tuple[str, Site], list[int]] = defaultdict(lambda: [0, 0])
    for side, readings in enumerate((measured.old, measured.new)):
        for reading in readings["readings"]:
            pair = most[names.of(reading), Site(*reading["site"])]
            pair[side] = max(pair[side], reading.get("extra", 0))
    in_one_call = [
        Growth(op, site, old, new, tuple(sorted(names.replaced[op]))) for (op, site), (old, new) in most.items()
    ]
    for growths in (in_one_call, _growths([measured], lambda reading: reading.get("kept", 0))):
        worst = max(growths, key=lambda growth: growth.new - growth.old, default=None)
        if worst and worst.new - worst.old >= enough:
            return worst
    return None
