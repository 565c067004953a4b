"""Draws a survey: operators down, limits across, and one mark for all the cells of a pass at a limit."""

from collections import Counter
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from casebook.figures.style import BAD, GOOD, UNKNOWN, new_figure
from casebook.runs.surveyed import FAILED_STATES, Surveyed
from casebook.survey.cells import LIMITS
from casebook.survey.operators import BY_NAME

ALT = "A grid of operators by limits, for the forward and the backward pass. "
_MARKS: dict[str, dict[str, Any]] = {
    "wrong": {"marker": "X", "color": BAD, "markersize": 8, "markeredgewidth": 0},
    "crashes": {"marker": "^", "color": "black", "markersize": 7},
    "behind a fault": {"marker": "x", "color": BAD, "markersize": 4, "markeredgewidth": 0.8},
    "all right": {"marker": "o", "color": GOOD, "markersize": 4.5},
    "right in those tried": {"marker": "o", "color": GOOD, "markersize": 4.5, "markerfacecolor": "#bfdcec"},
    "refused": {"marker": "s", "color": UNKNOWN, "markersize": 4, "markerfacecolor": "white"},
    "not tried": {"marker": "_", "color": UNKNOWN, "markersize": 4},
}
_ROW_INCHES = 0.135
_MOST_IN_ONE_PANEL = 24


def marks_of(surveyed: Surveyed) -> dict[str, str]:
    """The mark of one pass at each limit."""
    states: dict[str, Counter[str]] = {limit: Counter(surveyed.unreached.get(limit, {})) for limit in LIMITS}
    for cell, state in surveyed.states.items():
        states.get(cell.split(" ")[0], Counter())[state] += 1
    return {limit: _mark(set(found)) for limit, found in states.items() if found}


def _mark(states: set[str]) -> str:
    if "wrong" in states:
        return "wrong"
    if states & set(FAILED_STATES):
        return "crashes"
    if "behind a fault" in states:
        return "behind a fault"
    if "right" in states:
        return "all right" if states <= {"right", "refused", "invalid"} else "right in those tried"
    return "refused" if "refused" in states else "not tried"


def describe(passes: list[Surveyed]) -> str:
    passes = [it for it in passes if it.cells or it.unreached]
    judged = [it for it in passes if it.cells.keys() & {"right", *FAILED_STATES}]
    calls = sum(len(cells) for it in judged for state, cells in it.cells.items() if state in ("right", *FAILED_STATES))
    failing = list(dict.fromkeys(it.operator for it in judged if it.cells.keys() & set(FAILED_STATES)))
    operators, asked = (len({it.operator for it in group}) for group in (judged, passes))
    found = f"Some fail in {', '.join(failing)}." if failing else "None fails."
    of_all = f" of the {asked}" if operators < asked else ""
    return f"{calls:,} calls of {operators}{of_all} operators got a verdict. {found}"


def draw_survey(passes: list[Surveyed]) -> Figure:
    """An operator that the emulator leaves to the CPU gets no row."""
    marks = {(it.operator, it.backward): marks_of(it) for it in passes if it.cells or it.unreached}
    idle = {it.operator for it in passes if it.cells.keys() == {"on the CPU"} and not it.backward}
    names = [name for name in BY_NAME if (name, False) in marks and name not in idle]
    rows: list[str] = []  # a family's heading is in capitals
    for name in names:
        rows += [heading, name] if (heading := BY_NAME[name].family.upper()) not in rows else [name]
    split = len(rows) if len(rows) <= _MOST_IN_ONE_PANEL else (len(rows) + 1) // 2
    split -= bool(rows) and rows[split - 1].isupper()
    parts = [part for part in (rows[:split], rows[split:]) if part] or [[]]
    tallest = max(1, *map(len, parts))
    figure, panels = new_figure(len(parts), height=1.35 + tallest * _ROW_INCHES * (3 - len(parts)), squeeze=False)
    for panel, part in zip(panels[0], parts, strict=True):
        _draw_rows(panel, part, marks, tallest)
    handles = [Line2D([], [], linestyle="", label=label, **style) for label, style in _MARKS.items()]
    figure.legend(
        handles=handles,
        loc="outside upper center",
        ncols=7,
        fontsize=8,
        frameon=False,
        handletextpad=0,
        columnspacing=1,
    )
    return figure


def _draw_rows(panel: Any, rows: list[str], marks: dict[tuple[str, bool], dict[str, str]], height: int) -> None:
    columns = {
        (backward, limit): place + 9 * backward for backward in (False, True) for place, limit in enumerate(LIMITS)
    }
    for label, style in _MARKS.items():
        points = [
            (column, row)
            for row, name in enumerate(rows)
            for (backward, limit), column in columns.items()
            if marks.get((name, backward), {}).get(limit) == label
        ]
        panel.plot([x for x, _ in points], [y for _, y in points], linestyle="", **style)
    panel.set(xlim=(-0.7, max(columns.values()) + 0.7), ylim=(height - 0.4, -0.6))
    panel.set_xticks(list(columns.values()), [limit for _, limit in columns], rotation=90, fontsize=7.5)
    panel.set_yticks(range(len(rows)), rows, fontsize=7.5)
    panel.tick_params(length=0, labeltop=True, labelbottom=False)
    panel.spines[:].set_visible(False)
    for row, (name, label) in enumerate(zip(rows, panel.get_yticklabels(), strict=True)):
        at_fault = any(
            mark in ("wrong", "crashes") for back in (False, True) for mark in marks.get((name, back), {}).values()
        )
        if name.isupper():
            label.set(fontweight="bold", fontsize=7)
        elif at_fault:
            label.set(fontweight="bold", color="#a84a00")
            panel.axhspan(row - 0.5, row + 0.5, color="#fbe8da", linewidth=0, zorder=0)
    panel.set_title("forward", loc="left", fontsize=9, x=0.12)
    panel.set_title("backward", loc="right", fontsize=9, x=0.9)
