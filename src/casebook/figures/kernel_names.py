"""A kernel's name, short enough for a table."""

import re


def short_name(kernel: str) -> str:
    """A product kernel's name is hundreds of letters long. It starts with layouts and types, and MT is the tile."""
    if parts := re.match(r"((?:[A-Za-z]+_){4}).*?(MT(\d+)x(\d+))", kernel):
        return f"{parts[1]}…{parts[2]}…, tile {parts[3]}x{parts[4]}"
    return kernel if len(kernel) <= 40 else kernel[:40] + "…"
