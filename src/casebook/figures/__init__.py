"""Draws the figures of chapters. The names below are public.

In a chart, ✗ starts a text that is the fault, and ✓ one that is right.
"""

from casebook.figures.charts import draw_bars, draw_lines, draw_marks
from casebook.figures.diff import draw_diff
from casebook.figures.kernel_names import short_name
from casebook.figures.search import draw_search
from casebook.figures.style import BAD, GOOD, UNKNOWN, as_png, new_figure, tint

__all__ = [
    "BAD",
    "GOOD",
    "UNKNOWN",
    "as_png",
    "draw_bars",
    "draw_diff",
    "draw_lines",
    "draw_marks",
    "draw_search",
    "new_figure",
    "short_name",
    "tint",
]
