"""Which chapter a found fault belongs to."""

import pytest

from casebook.cases import all_cases
from casebook.faults.known import known_case
from casebook.runs.records import StackFacts


@pytest.mark.parametrize(
    ("operator", "last_good", "name"),
    [
        ("bmm", 65_536, "bmm-large-batch"),
        ("bmm", 524_288, "mlp-large-batch"),
        ("mm", 65_536, "mlp-large-batch"),
        ("bmm", 60_000, None),
        ("miopen_rnn", 65_536, "lstm-large-batch"),
        ("miopen_rnn", 4, None),
    ],
)
def test_an_exact_edge_goes_before_a_number_of_tiles(operator, last_good, name):
    for cases in (all_cases(), all_cases()[::-1]):
        known = known_case(
            cases, StackFacts(vendor="cpu", device="A"), [operator], "float32", [(last_good, last_good + 1)]
        )
        assert (known and known.case.name) == name


@pytest.mark.parametrize(("edges", "others"), [([(256, 257)], [256, 3]), ([(256, 257), (255, 256)], [])])
def test_an_edge_may_be_a_product_of_axes(edges, others):
    known = known_case(all_cases(), StackFacts(vendor="cpu", device="A"), ["miopen_rnn"], "float32", edges, others)
    assert known.case.name == "lstm-large-batch"


@pytest.mark.parametrize(("operator", "name"), [("addmm", None), ("linalg_inv_ex", "solve-large-batch")])
def test_a_case_that_prints_nothing_does_not_explain_an_error(operator, name):
    stack = StackFacts(vendor="cpu", device="A")
    known = known_case(all_cases(), stack, [operator], "float32", [(65_536, 65_537)], error="HIP error: unknown")
    assert (known and known.case.name) == name
