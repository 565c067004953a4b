"""What a chapter's calls show, and the scripts that it offers."""

import pytest
from matplotlib.text import Text

from casebook import find_edge
from casebook.cases import find_case
from casebook.chapter import chapter, display
from casebook.figures import as_png, draw_bars, draw_lines
from casebook.figures.diagrams import draw_cause
from casebook.figures.numbers import plain_numbers
from casebook.runner.execute import _storable
from casebook.stack import Inspection, Outcome


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("up to 8.2e+03.", "up to 8,200."),
        ("(-1.2e-05, 1e+06)", "(-0.000012, 1,000,000)"),
        ("3.4e+38 or 1e-30", "3.4 × 10³⁸ or 10⁻³⁰"),
        ("eps=1e-5, `1e-05`, commit 7e-12ab, 0x5e+03", "eps=1e-5, `1e-05`, commit 7e-12ab, 0x5e+03"),
    ],
)
def test_numbers_are_written_out(text, plain):
    assert plain_numbers(text) == plain


def test_a_figures_numbers_are_written_out():
    lines, bars = draw_lines({"up to 8.2e+03": [(0, 0), (4e6, 1e-5)]}), draw_bars({"many": 12345})
    as_png(lines)
    texts = {text.get_text() for figure in (lines, bars) for text in figure.findobj(Text)}
    assert {"up to 8,200", "2,000,000", "0.000004", "12,345"} <= texts
    assert not [text for text in texts if "1e" in text]


def test_a_diagrams_words_stay_in_their_boxes():
    long = "MIOpen adds the bias to every step of every sequence with one kernel, whose grid is very tall indeed"
    figure = draw_cause([long], [long, "Right"], [(long, ["0", "✗ 65,536"])])
    figure.draw_without_rendering()
    [panel] = figure.axes
    boxes = [patch.get_window_extent() for patch in panel.patches]
    words = [text.get_window_extent() for text in panel.texts if text.get_text()]
    assert len(words) == 6
    assert all(any(box.contains(*it.p0) and box.contains(*it.p1) for box in boxes) for it in words)


@pytest.fixture
def shown(monkeypatch):
    exhibits = []
    monkeypatch.setattr(display, "display", lambda data, metadata, raw: exhibits.append(metadata["casebook"]))
    return exhibits


@pytest.fixture
def case():
    found = Inspection({"vendor": "cpu", "device": "Made up"}, ["cpu"], 0)
    return chapter.Chapter(find_case("mlp-large-batch"), None, found, 1, None)


class RightUpTo:
    evidence, patience, timeout = "model", 1, 120

    def __init__(self, edge, then="wrong"):
        self.edge, self.then = edge, then

    def probe(self, _, rows, fresh=False):
        return Outcome("ok" if rows <= self.edge else self.then, {}, "no room", evidence=self.evidence)


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        (RightUpTo(5000), {"kind": "sentence", "text": "The search along rows finds no fault at 1 or at 2,000."}),
        (RightUpTo(9, "out of memory"), {"text": "The search along rows stopped: out of memory: no room."}),
        (RightUpTo(9), {"kind": "figure", "lead": True, "evidence": "model"}),
    ],
)
def test_only_a_search_that_meets_the_fault_is_a_plot(case, shown, on, expected):
    case.show_search(find_edge(None, "rows", range(1, 2001), on=on, scan=False), lead=True)
    assert {key: shown[0][key] for key in expected} == expected


@pytest.mark.parametrize("status", ["ok", "wrong"])
def test_a_healthy_picture_never_leads(case, shown, status):
    pictures = {"picture": [[1.0]], "reference": [[1.0]], "difference": [[0.0]]}
    case.show_diff(Outcome(status, pictures), "a value", lead=True)
    assert shown[0]["lead"] == (status == "wrong")


def test_progress_is_not_stored():
    outputs = [{"output_type": "stream", "name": name, "text": name} for name in ("stderr", "stdout")]
    notebook = {"cells": [{"metadata": {}, "outputs": outputs}], "metadata": {"kernelspec": {}}}
    assert [output["text"] for output in _storable(notebook)["cells"][0]["outputs"]] == ["stdout"]
