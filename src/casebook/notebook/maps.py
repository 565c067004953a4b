"""A map of right and wrong over two axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from casebook.notebook.checks import Signature, is_wrong, shows_fault
from casebook.notebook.figures import BAD, GOOD, UNKNOWN, new_figure
from casebook.stack import Outcome, Probe, Stack


@dataclass(frozen=True)
class Map:
    axes: dict[str, Sequence[Any]]  # the one that runs down, then the one that runs across
    outcomes: dict[tuple[Any, Any], Outcome]
    signature: Signature

    @property
    def failed(self) -> dict[tuple[Any, Any], bool | None]:
        """None where the probe gave no answer."""
        return {point: shows_fault(outcome, self.signature) for point, outcome in self.outcomes.items()}

    @property
    def summary(self) -> str:
        answers = list(self.failed.values())
        unknown = f", and {answers.count(None)} have no answer" if None in answers else ""
        return f"Of {len(answers)} points, {answers.count(True)} fail and {answers.count(False)} are right{unknown}."


def find_map(
    probe: Probe, axes: dict[str, Sequence[Any]], /, *, on: Stack, signature: Signature = is_wrong, **fixed: Any
) -> Map:
    """Call `probe` at each pair of values of its two arguments `axes`."""
    if len(axes) != 2:
        raise ValueError(f"A map has two axes, not {len(axes)}.")
    (down, rows), (across, columns) = axes.items()
    outcomes = {(y, x): on.probe(probe, **fixed, **{down: y, across: x}) for y in rows for x in columns}
    return Map(axes, outcomes, signature)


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
