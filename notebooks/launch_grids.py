"""The grids that a C++ library launched its kernels with, as the rows of a table."""

import re
from collections.abc import Mapping

from casebook import Outcome

_TIMES = "\N{NO-BREAK SPACE}x\N{NO-BREAK SPACE}"


def grid_rows(outcomes: Mapping[str, Outcome]) -> list[dict[str, object]]:
    """A row for each kernel of a C++ library, with its grid in each call, and a last row with the calls' results."""
    grids = {
        call: {_plain_name(it.name): _TIMES.join(f"{size:,}" for size in it.grid) for it in outcome.activity.kernels}
        for call, outcome in outcomes.items()
        if outcome.activity
    }
    kernels = dict.fromkeys(name for found in grids.values() for name in found)
    rows: list[dict[str, object]] = [
        {"kernel": name, **{call: found.get(name, "never ran") for call, found in grids.items()}} for name in kernels
    ]
    return [*rows, {"kernel": "the answer", **outcomes}]


def _plain_name(kernel: str) -> str:
    """C++ writes it after its length, and before its template's arguments."""
    plain = re.search(r"L?\d+([a-z][a-z_\d]+)I", kernel.rpartition("00L")[2])
    return plain[1] if plain else kernel[:40]
