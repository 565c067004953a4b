"""Which cells of one pass differ between two surveys."""

from collections import defaultdict
from typing import Literal

from casebook.runs.surveyed import FAILED_STATES, CellState, Surveyed

CellChange = Literal["regressed", "fixed", "not_compared"]
_MOST_NAMED = 4


def changed_cells(old: Surveyed, new: Surveyed, is_confirmed: bool) -> list[tuple[CellChange, str]]:
    """The cells that changed, by kind of change. New failures count only if `is_confirmed` as a fault."""
    before, after = old.states, new.states
    moves: dict[CellChange, list[str]] = defaultdict(list)
    for cell in before | after:
        if change := _change(before.get(cell), after.get(cell)):
            change = "not_compared" if after.get(cell) in FAILED_STATES and not is_confirmed else change
            moves[change].append(f"{cell} ({before.get(cell, 'not tried')}, then {after.get(cell, 'not tried')})")
    if "regressed" in moves:  # the cells behind a new fault are not tried, which says no more
        moves.pop("not_compared", None)
    return [
        (change, "; ".join(cells[:_MOST_NAMED]) + f"; and {len(cells) - _MOST_NAMED} more" * (len(cells) > _MOST_NAMED))
        for change, cells in moves.items()
    ]


def _change(before: CellState | None, after: CellState | None) -> CellChange | None:
    if before == after:
        return None
    if before == "right" and after in (
        *FAILED_STATES,
        "refused",
    ):  # a refusal is no fault, but it stops a model that ran
        return "regressed"
    if after == "right":
        return "fixed" if before in (*FAILED_STATES, "refused") else None
    if after in FAILED_STATES:
        return "regressed" if before == "refused" else None if before in FAILED_STATES else "not_compared"
    return "not_compared" if before in ("right", *FAILED_STATES) else None
