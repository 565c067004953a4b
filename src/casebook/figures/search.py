"""The picture of a search for an edge."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from casebook.faults.trials import Edge
from casebook.figures.style import BAD, GOOD, UNKNOWN, new_figure


def draw_search(edge: Edge) -> Figure:
    """Every probe in order. Where there is an edge, a second panel shows the bisection closing in on it."""
    trials = edge.search.trials
    numeric = all(isinstance(trial.value, int) for trial in trials)
    closing = numeric and edge.last_good is not None and any(trial.phase == "bisect" for trial in trials)
    figure, panels = new_figure(2 if closing else 1, squeeze=False)
    whole = panels[0, 0]
    if not numeric:  # the scan met the values in order, and the bisection's lie between its two
        order = [trial.value for trial in trials if trial.phase == "scan"]
        inner = [trial for trial in trials if trial.phase == "bisect"]
        between = [t.value for t in inner if not t.failed] + [t.value for t in reversed(inner) if t.failed]
        at = next((index for index, trial in enumerate(trials) if trial.failed), len(order))
        whole.yaxis.update_units([str(value) for value in (*order[:at], *between, *order[at:])])
    for failed, marker, colour, label in (
        (False, "o", GOOD, "right"),
        (True, "x", BAD, "fails"),
        (None, "s", UNKNOWN, "no answer"),
    ):
        steps = [(step, trial) for step, trial in enumerate(trials, 1) if trial.failed is failed]
        if steps:
            values = [trial.value if numeric else str(trial.value) for _, trial in steps]
            whole.scatter([step for step, _ in steps], values, marker=marker, color=colour, label=label, s=24)
        if closing and (
            near := [(step, trial.value - edge.last_good) for step, trial in steps if trial.phase != "scan"]
        ):
            panels[0, 1].scatter(*zip(*near, strict=True), marker=marker, color=colour, s=24)
    if numeric and min(trial.value for trial in trials) > 0:
        whole.set_yscale("log", base=2)
        whole.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    if numeric and edge.last_good is not None:
        whole.axhline(
            edge.last_good, color=UNKNOWN, linestyle="--", linewidth=1, label=f"last good: {edge.last_good:,}"
        )
    whole.set(ylabel=edge.axis, title="The whole search")
    whole.legend(loc="lower right", fontsize=9)
    if closing:
        if max(abs(trial.value - edge.last_good) for trial in trials if trial.phase != "scan") > 100:
            panels[0, 1].set_yscale("symlog", linthresh=10)
        else:
            panels[0, 1].margins(0.15, 0.5)
            panels[0, 1].yaxis.set_major_locator(MaxNLocator(integer=True))
        panels[0, 1].yaxis.set_major_formatter(FuncFormatter(lambda offset, _: f"{edge.last_good + offset:,.0f}"))
        panels[0, 1].axhline(0.5, color=UNKNOWN, linestyle="--", linewidth=1)
        panels[0, 1].set(ylabel=edge.axis, title="Closing in, and confirming")
        panels[0, 1].tick_params(axis="y", labelsize=8)
    for panel in panels[0]:
        panel.set_xlabel("probe, in order")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
