"""What the emulator saw of a probe's launches, as the rows of a chapter's tables."""

import re
from collections.abc import Callable, Mapping

from casebook.stack import Outcome

_TIMES = "\N{NO-BREAK SPACE}x\N{NO-BREAK SPACE}"
_RESULTS = {"ok": "✓\N{NO-BREAK SPACE}right", "wrong": "✗\N{NO-BREAK SPACE}wrong"}


def short_name(kernel: str) -> str:
    """A product kernel's name is hundreds of letters long. It starts with layouts and types, and MT is the tile."""
    if parts := re.match(r"((?:[A-Za-z]+_){4}).*?(MT(\d+)x(\d+))", kernel):
        return f"{parts[1]}…{parts[2]}…, tile {parts[3]}x{parts[4]}"
    return kernel if len(kernel) <= 40 else kernel[:40] + "…"


def launch_rows(outcomes: Mapping[str, Outcome], describe: Callable[[str], str]) -> list[dict[str, str]]:
    return [
        {
            "call": call,
            "kernel": describe(kernel.name),
            "grid (x, y, z)": _TIMES.join(f"{size:,}" for size in kernel.grid),
            "result": _RESULTS.get(outcome.status, outcome.reason),
        }
        for call, outcome in outcomes.items()
        if outcome.activity and (kernel := outcome.activity.tallest)
    ]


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


def id_read_rows(outcome: Outcome) -> list[dict[str, str]]:
    kernel = outcome.activity and outcome.activity.tallest
    return [{"instruction": text, "what it reads": _what_it_reads(text)} for text in kernel.id_reads] if kernel else []


def _what_it_reads(instruction: str) -> str:
    if "ttmp9" in instruction:
        return "x, all 32 bits"
    if instruction.startswith("s_and") and "0xffff" in instruction:
        return "y, the low 16 bits of ttmp7"
    if instruction.startswith("s_lshr") and instruction.endswith(", 16"):
        return "z, the high 16 bits of ttmp7"
    return "all of ttmp7, which is y where z is 0"
