import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from casebook.search import Rate, machine_terms, runs_to_rule_out, search


@given(st.integers(1, 2**33), st.data())
def test_a_monotonic_edge_is_exact_and_within_the_probe_budget(count, data):
    edge = data.draw(st.integers(1, count))
    found = search(range(1, count + 1), lambda size, fresh: size >= edge)
    assert (found.last_good, found.first_bad, found.exact) == (edge - 1 or None, edge, True)
    assert len(found.trials) <= 2 * math.log2(count) + 8


def test_a_healthy_axis_has_no_edge_and_both_ends_are_tried():
    found = search(range(5, 100_000), lambda size, fresh: False)
    assert found.first_bad is None
    assert {5, 99_999} <= {trial.value for trial in found.trials}


def test_a_band_gives_its_first_edge_and_reports_the_other():
    found = search(range(1, 10**6), lambda size, fresh: 3000 <= size < 20_000)
    assert found.first_bad == 3000
    [(bad, good)] = found.other_edges
    assert bad < 20_000 <= good


def test_a_fault_of_odd_sizes_is_found_though_the_largest_size_is_right():
    found = search(range(1, 65537), lambda size, fresh: size > 500 and size % 2 == 1)
    assert found.first_bad % 2 == 1
    assert found.last_good == found.first_bad - 1
    assert found.other_edges


def test_both_sides_are_confirmed_in_fresh_processes():
    fresh_sizes = []
    search(range(1, 100), lambda size, fresh: (fresh and fresh_sizes.append(size)) or size > 40)
    assert fresh_sizes == [40, 41]


def test_a_fault_that_a_fresh_process_never_shows_is_not_exact():
    found = search(range(1, 100), lambda size, fresh: size > 40 and not fresh)
    assert (found.exact, found.rate.failures) == (False, 0)


def test_repeats_pin_down_a_flaky_edge():
    draw = random.Random(0)
    found = search(range(1, 5000), lambda size, fresh: size > 1234 and draw.random() < 0.5, repeats=20)
    assert (found.first_bad, found.exact) == (1235, True)


def share_of_exact_edges(rate, repeats, seeds=1000):
    found = 0
    for seed in range(seeds):
        draw = random.Random(seed)
        result = search(range(1, 5000), lambda size, _: size > 40 and draw.random() < rate, repeats=repeats)  # noqa: B023
        found += (result.last_good, result.first_bad, result.exact) == (40, 41, True)
    return found / seeds


@pytest.mark.parametrize(("rate", "repeats", "share"), [(0.3, 21, 1), (0.3, 6, 0.97), (0.5, 1, 0.95), (0.9, 1, 0.97)])
def test_a_flaky_edge_is_found_over_many_seeds_even_with_too_few_repeats(rate, repeats, share):
    assert share_of_exact_edges(rate, repeats) >= share


def test_the_scan_stops_at_a_size_that_gives_no_answer():
    found = search(range(1, 10**6), lambda size, fresh: None if size > 100 else False)
    assert [trial.failed for trial in found.trials].count(None) == 1


def test_any_ordered_values_can_be_searched():
    releases = ["5.4", "5.7", "6.0", "6.4", "7.2"]
    found = search(releases, lambda release, fresh: release >= "6.4", scan=False)
    assert (found.last_good, found.first_bad) == ("6.0", "6.4")


def test_rates():
    assert Rate(9, 10).interval == pytest.approx((0.5958, 0.9821), abs=1e-4)
    assert Rate(0, 10).interval == pytest.approx((0, 0.2775), abs=1e-4)
    assert [runs_to_rule_out(rate) for rate in (1, 0.9, 0.1)] == [1, 2, 29]


def test_machine_terms():
    assert machine_terms(524_288, 4096, tiles=65_536) == ["2^19", "65,536 tiles of 8", "2 GiB"]
    assert machine_terms(2**31) == ["2^31"]
    assert machine_terms(1_234_567) == []
