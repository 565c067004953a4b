"""The picture of right and wrong over two axes."""

from matplotlib.figure import Figure

from casebook.faults.trials import Map
from casebook.figures.style import BAD, GOOD, UNKNOWN, new_figure


def draw_map(found: Map) -> Figure:
    (down, rows), (across, columns) = found.axes.items()
    figure, panel = new_figure(height=1.3 + 0.32 * len(rows))
    styles = ((False, "o", GOOD, "right"), (True, "X", BAD, "fails"), (None, "_", UNKNOWN, "no answer"))
    for answer, marker, colour, label in styles:
        if points := [(columns.index(x), rows.index(y)) for (y, x), it in found.failed.items() if it is answer]:
            panel.scatter(*zip(*points, strict=True), marker=marker, color=colour, label=label, s=110)
    for set_ticks, values in ((panel.set_xticks, columns), (panel.set_yticks, rows)):
        set_ticks(range(len(values)), [f"{value:,}" if isinstance(value, int) else str(value) for value in values])
    panel.set(xlabel=across, ylabel=down, xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
