"""The picture of the slowdown oracle's verdicts."""

import textwrap
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from casebook.figures.style import BAD, GOOD, UNKNOWN, new_figure
from casebook.stack import Outcome

_SMALLEST = 1e-3  # a ratio of 0 has no place on a log scale


def draw_speeds(outcomes: Mapping[str, Outcome], axis: str) -> Figure:
    figure, axes = new_figure(height=1.1 + 0.45 * len(outcomes))
    limit = next(outcome.get("limit") for outcome in outcomes.values() if outcome.is_timed)
    ends = [limit, 1.0]
    for row, outcome in enumerate(outcomes.values()):
        if not outcome.is_timed:
            reason = textwrap.shorten(outcome.reason, 80)
            axes.text(0.01, row, reason, transform=axes.get_yaxis_transform(), va="center", color=UNKNOWN, fontsize=9)
            continue
        low, ratio, high = (max(outcome.get(key), _SMALLEST) for key in ("ratio_low", "ratio", "ratio_high"))
        marker, colour, word = ("o", GOOD, "fine") if outcome.ok else ("X", BAD, "too much")
        if outcome.ok and high >= limit:
            word = "fine, a short wait"
        if outcome.get("undecided"):
            marker, colour, word = "s", UNKNOWN, "undecided"
        axes.errorbar(ratio, row, xerr=[[ratio - low], [high - ratio]], marker=marker, color=colour, capsize=4)
        label = f"{ratio:,.0f}" if ratio >= 10 else f"{outcome.get('ratio'):.2f}"
        axes.annotate(f"{label}: {word}", (high, row), (9, 0), textcoords="offset points", va="center", color=colour)
        ends += [low, high]
    axes.axvline(limit, color=UNKNOWN, linestyle="--", linewidth=1)
    axes.text(limit, 1.02, f"limit: {limit:g}", transform=axes.get_xaxis_transform(), ha="center", color=UNKNOWN)
    axes.set(xscale="log", xlabel=axis, ylim=(len(outcomes) - 0.5, -0.5))
    axes.set_xlim(min(ends) / 1.5, max(ends) * max(2, (max(ends) / min(ends)) ** 0.45))
    axes.set_yticks(range(len(outcomes)), list(outcomes))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(ends) < 300 * min(ends) else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return figure
