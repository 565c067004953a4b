"""The diagram of a cause: steps that run down the page, and then fork into a right way and a wrong one."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Rectangle

from casebook.figures.style import BAD, GOOD, UNKNOWN, tint

DiagramStep = str | tuple[str, Sequence[str]]  # a sentence, or a sentence over a row of cells

# In inches.
_PAGE, _WHOLE, _HALF = 8.0, 6.6, 3.8
_LINE, _CELLS, _PADDING, _GAP = 0.23, 0.44, 0.11, 0.3
_LETTER = 0.098


def draw_cause(steps: Sequence[DiagramStep], right: Sequence[DiagramStep], wrong: Sequence[DiagramStep]) -> Figure:
    if not (steps or right or wrong):
        raise ValueError("A diagram needs at least one step.")
    figure = Figure(dpi=110)
    panel = figure.add_axes((0, 0, 1, 1))
    fork = None
    for step in steps:
        fork = _draw_step(panel, step, fork, _PAGE / 2, _WHOLE, _height(step, _WHOLE), UNKNOWN)
    lanes = [lane for lane in ((_marked(right, "✓"), GOOD), (_marked(wrong, "✗"), BAD)) if lane[0]]
    width, centres = (_HALF, (2.0, 6.0)) if len(lanes) == 2 else (_WHOLE, (_PAGE / 2,))
    ends = [fork] if fork else []
    for (lane, colour), centre in zip(lanes, centres, strict=False):
        end = fork and ((fork[0] + centre) / 2, fork[1])
        for row, step in enumerate(lane):
            height = max(_height(other[row], width) for other, _ in lanes if row < len(other))
            end = _draw_step(panel, step, end, centre, width, height, colour)
            ends.append(end)
    bottom = max(y for _, y in ends) + _PADDING
    figure.set_size_inches(_PAGE, bottom)
    panel.set(xlim=(0, _PAGE), ylim=(bottom, 0))
    panel.set_axis_off()
    return figure


def describe_cause(steps: Sequence[DiagramStep], right: Sequence[DiagramStep], wrong: Sequence[DiagramStep]) -> str:
    """The same in words, for a reader who cannot see it."""

    def told(lane: Sequence[DiagramStep]) -> str:
        parts = map(_parts, lane)
        return " ".join(text.rstrip(".") + (f": {', '.join(cells)}." if cells else ".") for text, cells in parts)

    lanes = {"A diagram.": steps, "The right way:": right, "The wrong way:": wrong}
    return " ".join(f"{name} {told(lane)}" for name, lane in lanes.items() if lane)


def _parts(step: DiagramStep) -> tuple[str, Sequence[str]]:
    return (step, ()) if isinstance(step, str) else step


def _marked(lane: Sequence[DiagramStep], mark: str) -> list[DiagramStep]:
    """With a mark on its last step, so that nothing rests on colour alone."""
    return [*lane[:-1], *((f"{mark} {text}", cells) for text, cells in map(_parts, lane[-1:]))]


def _lines(step: DiagramStep, width: float) -> list[str]:
    return textwrap.wrap(_parts(step)[0], int((width - 2 * _PADDING) / _LETTER), break_on_hyphens=False)


def _height(step: DiagramStep, width: float) -> float:
    return _LINE * len(_lines(step, width)) + 2 * _PADDING + (_CELLS + _PADDING / 2 if _parts(step)[1] else 0)


def _draw_step(
    panel: Any,
    step: DiagramStep,
    after: tuple[float, float] | None,
    centre: float,
    width: float,
    height: float,
    colour: str,
) -> tuple[float, float]:
    """Returns the middle of its lower side, where the next arrow starts."""
    top, left, cells = after[1] + _GAP if after else _PADDING, centre - width / 2, _parts(step)[1]
    if after:
        arrow = {"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0, "linewidth": 1.4}
        panel.annotate("", (centre, top), after, arrowprops=arrow)
    outline: dict[str, Any] = {"facecolor": tint(colour, 0.08), "edgecolor": colour, "linewidth": 1.4}
    panel.add_patch(FancyBboxPatch((left, top), width, height, "round,pad=0,rounding_size=0.08", **outline))
    middle = top + (height - (_CELLS + _PADDING / 2 if cells else 0)) / 2
    centred = {"ha": "center", "va": "center", "parse_math": False}
    panel.text(centre, middle, "\n".join(_lines(step, width)), fontsize=12, **centred)
    for place, cell in enumerate(cells):
        each, y = (width - 2 * _PADDING) / len(cells), top + height - _PADDING - _CELLS
        x, ground = left + _PADDING + place * each, tint(BAD, 0.4) if cell.startswith("✗") else "white"
        panel.add_patch(Rectangle((x, y), each, _CELLS, facecolor=ground, edgecolor=UNKNOWN, linewidth=0.8))
        text = textwrap.fill(cell, max(int(each / 0.082), 1), break_long_words=False)
        panel.text(x + each / 2, y + _CELLS / 2, text, fontsize=10, linespacing=1, **centred)
    return centre, top + height
