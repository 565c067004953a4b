"""The rules for "slower" and "memory", on made-up readings."""

import random

from casebook.gate import costs
from casebook.gate.costs import Round
from casebook.gate.regressions import from_first_calls

SECONDS = {"conv": 0.04, "mm": 0.03, "norm": 0.02, "gelu": 0.009, "add": 0.001}


def readings(seconds, line="a.py:1", first=0.0, **fields):
    site = [line, "", "layer", False]
    rows = [
        {"site": site, "op": op, "calls": 10, "seconds": s, "first": s + first, "pause": 0} for op, s in seconds.items()
    ]
    return {"readings": rows, **fields}


def decide(seed, factors):
    """Busy cores raise half of all runs by up to threefold, and each operator by a little more."""
    dice, rounds = random.Random(seed), []

    def noisy(factors):
        load = dice.choice([1, dice.uniform(1, 3)])
        return readings({op: s * factors.get(op, 1) * load * dice.uniform(1, 1.15) for op, s in SECONDS.items()})

    while costs.needs_another(rounds):
        rounds.append(Round(noisy({}), noisy(factors)))
    return {(it.growth.op, it.verdict) for it in costs.slowdowns(rounds)}


def test_noise_alone_is_never_a_slowdown():
    assert [seed for seed in range(300) if any(verdict == "slower" for _, verdict in decide(seed, {}))] == []


def test_a_twofold_slowdown_in_the_same_noise_is_nearly_always_named():
    found = [decide(seed, {"mm": 2}) for seed in range(300)]
    assert sum(("mm", "slower") in each for each in found) >= 270


def test_an_operator_that_does_not_matter_may_double():
    rounds = [Round(readings(SECONDS), readings(SECONDS | {"add": 0.002}))] * costs.MOST_ROUNDS
    assert costs.slowdowns(rounds) == []


def test_other_operators_at_one_site_are_compared_as_a_whole():
    def against_flash(seconds, line="a.py:1"):
        return costs.slowdowns([Round(readings({"flash": 0.01}), readings(seconds, line))] * costs.MOST_ROUNDS)

    assert against_flash({"bmm": 0.006, "softmax": 0.004}) == []
    [found] = against_flash({"bmm": 0.012, "softmax": 0.008})
    assert (found.growth.op, found.growth.replaces) == ("bmm", ("flash",))
    assert against_flash({"flash": 0.01}, line="/elsewhere/a.py:1") == []


def test_a_first_calls_cost_stands_by_itself_and_counts_only_if_it_is_long_in_every_run():
    def with_search(seconds):
        return Round(readings({"conv": 0.01}), readings({"conv": 0.01}, first=seconds))

    assert costs.slowdowns([with_search(60)] * costs.MOST_ROUNDS) == []
    assert [round(it.new) for it in costs.first_calls([with_search(60)])] == [60]
    assert from_first_calls(costs.first_calls([with_search(60), with_search(0)])) == []
    assert [it.op for it in from_first_calls(costs.first_calls([with_search(60)] * 2))] == ["conv"]


def test_work_that_moves_to_other_compiled_graphs_is_compared_as_a_whole():
    def against_one_graph(seconds):
        pair = Round(readings({"torch.compile(linear, gelu)": 0.02}), readings(seconds, "a.py:7"))
        return [it.growth.op for it in costs.slowdowns([pair] * costs.MOST_ROUNDS)]

    assert against_one_graph({"torch.compile(linear)": 0.015, "torch.compile(gelu)": 0.006}) == []
    assert against_one_graph({"addmm": 0.015, "gelu": 0.03}) == ["gelu"]
