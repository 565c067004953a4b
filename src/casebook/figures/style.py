"""The size, colours and encoding of every figure. None rests on colour alone."""

import io
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogFormatterSciNotation, ScalarFormatter
from PIL import Image

from casebook.figures.numbers import number_text, plain_numbers

# From the Okabe-Ito palette, which stays distinct for colour-blind readers.
GOOD, BAD, UNKNOWN = "#0072B2", "#D55E00", "#666666"


def new_figure(columns: int = 1, rows: int = 1, height: float = 3.2, **options: Any) -> tuple[Figure, Any]:
    """A figure as wide as the page, and its axes, as `matplotlib.pyplot.subplots` gives them."""
    figure = Figure(figsize=(8, height), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def tint(colour: str, strength: float) -> str:
    """The colour, thinned with white."""
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(colour))
    return to_hex((red, green, blue))


class _PlainTicks(ScalarFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        is_rounded_zero = self.axis and abs(x) < 1e-9 * np.ptp(self.axis.get_view_interval())
        return self.fix_minus(number_text(0 if is_rounded_zero else x, 12))

    def get_offset(self) -> str:
        return ""


def _write_numbers_out(figure: Figure) -> None:
    for axis in figure.findobj(Axis):
        if type(axis.get_major_formatter()) is ScalarFormatter:
            axis.set_major_formatter(_PlainTicks())
        elif type(axis.get_major_formatter()) is LogFormatterSciNotation:
            axis.set_major_formatter(FuncFormatter(lambda value, _: number_text(value)))
    for text in figure.findobj(Text):
        text.set_text(plain_numbers(text.get_text()))


def as_png(figure: Figure) -> bytes:
    """With a palette, as a whole run must stay small."""
    _write_numbers_out(figure)
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", facecolor="white")
    picture = Image.open(full).convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    picture.save(small, format="png", optimize=True)
    return small.getvalue()
