"""Three plain charts. In each, a label that starts with ✗ is drawn as the fault."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from casebook.figures.numbers import number_text
from casebook.figures.style import BAD, GOOD, UNKNOWN, new_figure, tint


def draw_marks(marks: Mapping[str, Mapping[str, str]], across: str = "", down: str = "") -> Figure:
    """A grid from `{row: {column: text}}`. Text that starts with ✓ is right, and an empty one leaves a gap."""
    columns = list(dict.fromkeys(column for row in marks.values() for column in row))
    lines = max((name.count("\n") + 1 for name in marks), default=1)
    is_crowded = sum(map(len, columns)) > 55
    row_height = (0.16 if len(marks) < 12 else 0.08) + 0.14 * lines
    figure, panel = new_figure(height=0.8 + 0.6 * is_crowded + row_height * len(marks))
    for y, row in enumerate(marks.values()):
        for column, text in row.items():
            if text:
                ground = {"✓": tint(GOOD, 0.25), "✗": tint(BAD, 0.75)}.get(text[0], tint(UNKNOWN, 0.15))
                panel.barh(y, 0.92, 0.88, columns.index(column) - 0.46, color=ground)
                panel.text(columns.index(column), y, text, ha="center", va="center_baseline", fontsize=10)
    panel.set_xticks(range(len(columns)), columns, rotation=90 * is_crowded, fontsize=9)
    panel.set_yticks(range(len(marks)), list(marks), fontsize=9)
    panel.set(xlabel=across, ylabel=down, xlim=(-0.5, len(columns) - 0.5), ylim=(len(marks) - 0.5, -0.5))
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    return figure


def draw_lines(lines: Mapping[str, Sequence[Sequence[float]]], across: str = "", down: str = "") -> Figure:
    """A line through each `{label: [(x, y), ...]}`."""
    figure, panel = new_figure()
    sound = [label for label in lines if not label.startswith("✗")]
    for label, points in lines.items():
        style = {"color": BAD, "linestyle": "--"}
        if label in sound:
            place = sound.index(label)
            style = {"color": (GOOD, UNKNOWN)[place % 2], "linestyle": ("-", ":", "-.")[place % 3]}
        panel.plot(*zip(*points, strict=True), label=label, linewidth=2.5, **style)
    panel.set(xlabel=across, ylabel=down)
    panel.grid(alpha=0.25)
    panel.legend()
    return figure


def draw_bars(bars: Mapping[str, float], across: str = "") -> Figure:
    """A bar for each `{label: value}`."""
    figure, panel = new_figure(height=0.8 + 0.36 * len(bars))
    colours = [BAD if label.startswith("✗") else GOOD for label in bars]
    drawn = panel.barh(list(bars), list(bars.values()), color=colours)
    panel.bar_label(drawn, [number_text(value, 3 if abs(value) < 1000 else 12) for value in bars.values()], padding=4)
    panel.set(xlabel=across, ylim=(len(bars) - 0.5, -0.5))
    panel.margins(x=0.1)
    panel.locator_params(axis="x", integer=True)
    panel.spines[["top", "right"]].set_visible(False)
    return figure
