"""What the search says of an edge, against made-up faults that are rules on sizes."""

import math
from types import SimpleNamespace

import pytest

from casebook.hunt import experiments, shrinking, trials
from casebook.hunt.folding import fold_into_earlier
from casebook.stack import Outcome
from casebook.watching.faults import Fault, Island, Product

VERDICT = {"kind": "wrong result", "worst_ratio": 1e6, "error": 1.0, "output": "result"}


def shrunk(fails, family="tanh", refuses=lambda **_: False, **sizes):
    """The fault, after a search in which `fails` stands for the stack."""
    spec = {"dims": list(sizes)}
    recipe = {"family": family, "sizes": sizes, "cuts": {}, "arguments": [{"tensor": spec}]}
    recipe |= {"dtype": "float32", "device": "cpu"}
    place = {"line": None, "forward": None, "layer": None}
    fault = Fault(f"aten.{family}.default", "wrong result", "", place, recipe, sizes=dict(sizes), verdict=VERDICT)

    def replay(variation, fresh=False, **_):
        if refuses(**variation["sizes"]):
            return Outcome("error")
        return Outcome("ok", {**VERDICT, "failures": int(fails(**variation["sizes"]))})

    def shows_fault(outcome):
        return bool(outcome.get("failures")) if outcome.ok else None

    stack = SimpleNamespace(patience=1, timeout=120)
    shrinking.shrink(SimpleNamespace(fault=fault, recipe=recipe, stack=stack, replay=replay, shows_fault=shows_fault))
    return fault


@pytest.mark.parametrize("batch", [3, 40])
def test_an_edge_on_a_product_is_one_edge(batch):
    sizes = {"batch": batch, "channels": 96, "height": 4100, "width": 4000, "filters": 8}
    fault = shrunk(lambda filters, **others: math.prod(others.values()) > 2**32, **sizes)
    [edge] = fault.edges
    assert edge.product == Product(["batch", "channels", "height", "width"], 2**32, 2**32 + 1)
    assert "batch x channels x height x width: right at 4,294,967,296 (2^32" in fault.edge_lines[0]
    assert math.prod(fault.sizes.values()) == 2**32 + 1


def test_a_product_that_cannot_be_put_on_one_axis_is_bracketed():
    fault = shrunk(
        lambda rows, width: rows * width > 2**20, refuses=lambda rows, width: width < 3, rows=9000, width=300
    )
    assert fault.edges[0].product == Product(["rows", "width"], 3495 * 300, 3496 * 300)
    assert "the limit may be 1,048,576 (2^20" in fault.edge_lines[0]


def test_chunks_stay_under_a_products_limit_and_their_remainder_is_tried_too():
    fault = shrunk(lambda rows, columns: rows * columns > 2**13, rows=700, columns=24)
    fault.recipe["cuts"] = {"rows": [0]}
    [change] = experiments._chunks(fault, fault.recipe)
    assert (change.advice, change.remainder) == ("split rows into chunks of at most 341", {"sizes": {"rows": 18}})


def test_two_thresholds_are_no_product():
    fault = shrunk(lambda rows, columns: rows > 300 and columns > 20, rows=700, columns=24)
    assert [(edge.axis, edge.last_good, edge.product) for edge in fault.edges] == [
        ("rows", 300, None),
        ("columns", 20, None),
    ]
    assert fault.edges[0].fails_up_to > 700 and not fault.islands


@pytest.mark.parametrize(
    ("fails", "island"),
    [
        (lambda rows: 96 <= rows <= 160, Island("rows", 96, 160, 161, None)),
        (lambda rows: rows < 200, Island("rows", 1, 199, 200, None)),
        (lambda rows: rows > 100 and rows % 16, Island("rows", 101, 111, 112, 113)),
    ],
    ids=["island", "small sizes", "partial tiles"],
)
def test_an_island_is_no_threshold(fails, island):
    fault = shrunk(lambda rows: bool(fails(rows)), rows=130)
    [found] = fault.islands
    assert not any(edge.fails_up_to for edge in fault.edges)
    if island.fails_again:  # any whole tile will do
        assert found.right_again % 16 == 0 and found.fails_again == found.right_again + 1
    else:
        assert found == island


def test_a_size_that_passes_only_at_another_axiss_edge_is_no_island():
    fault = shrunk(lambda rows, classes: rows > 5000 + classes % 3 // 2 + (classes == 64), rows=2**20, classes=12)
    assert [edge.axis for edge in fault.edges] == ["rows"] and not fault.islands


def test_a_search_that_runs_out_of_time_gives_the_edge_as_far_as_it_came(monkeypatch):
    tried = []
    monkeypatch.setattr(trials.Trials, "is_late", property(lambda _: len(tried) >= 8))
    fault = shrunk(lambda rows: tried.append(rows) or rows > 5000, rows=9000)
    [edge] = fault.edges
    assert (edge.last_good, edge.first_bad, edge.exact) == (max(tried), 9000, False)
    assert "not confirmed" in fault.edge_lines[0] and "stopped after" in fault.remarks[0]


@pytest.mark.parametrize(
    ("family", "limit", "folded"), [("mm", 300, True), ("mm", 200, False), ("tanh", 300, False), ("addmm", 200, True)]
)
def test_only_alarms_with_one_cause_are_folded(family, limit, folded):
    first = shrunk(lambda rows: rows > 300, "addmm", rows=700)
    second = shrunk(lambda rows: rows > limit, family, rows=700)
    assert fold_into_earlier(second, [first, second]) == folded == (first.also == [second])


@pytest.mark.parametrize(("summary", "folded"), [("9 values are wrong, 9 of them NaN", True), ("by up to 2%", False)])
def test_an_operator_that_chokes_on_what_a_fault_left_is_no_second_fault(summary, folded):
    first, second = (shrunk(lambda rows: True, family, rows=2) for family in ("addmm", "tanh"))
    first.summary, second.verdict = summary, {**VERDICT, "spoilt_inputs": True}
    assert fold_into_earlier(second, [first, second]) == folded
