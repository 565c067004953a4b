"""Where a fault begins along an axis, and the words for that."""

from dataclasses import dataclass

from casebook.search import machine_terms


def _with_terms(size: int, tiles: int | None = None) -> str:
    terms = machine_terms(size, tiles=tiles)
    return f"{size:,}" + (f" ({', '.join(terms)})" if terms else "")


@dataclass(frozen=True)
class Product:
    """An edge that lies where several axes multiply to one number, whatever each of them is."""

    axes: list[str]
    last_good: int
    first_bad: int

    def describe(self, tiles: int | None) -> str:
        good = _with_terms(self.last_good, tiles)
        line = f"{' x '.join(self.axes)}: right at {good} elements, fails at {self.first_bad:,}"
        power = 2 ** (self.first_bad.bit_length() - 1)
        return line + (f", so the limit may be {_with_terms(power)}" if self.last_good < power < self.first_bad else "")


@dataclass(frozen=True)
class Island:
    """Sizes that fail, with a larger one that is right."""

    axis: str
    first_bad: int
    last_bad: int
    right_again: int
    fails_again: int | None  # a still larger size that fails, as where only whole tiles are right

    def describe(self) -> str:
        if self.fails_again:
            return f"{self.axis}: no threshold: right again at {self.right_again:,}, fails at {self.fails_again:,}"
        span = f"from {self.first_bad:,} to {self.last_bad:,}"
        return f"{self.axis}: an island: fails {span}, right again at {self.right_again:,}"


@dataclass(frozen=True)
class AxisEdge:
    axis: str
    last_good: int
    first_bad: int
    others: dict[str, int]  # the sizes of the other axes, at which it was found
    exact: bool  # the two are neighbours, and each did the same again in a fresh process
    smallest_valid: int = 1
    fails_up_to: int | None = None  # for a threshold, the largest size tried; none past the edge was right
    product: Product | None = None
    tiles: int | None = None  # the workgroups of a launch at the last good size, where they fill a grid

    def describe(self, gradual: bool, known_tiles: int | None = None) -> str:
        """The edge in words. `known_tiles` is the number of tiles at which a known case has this edge."""
        tiles = self.tiles or known_tiles
        if gradual:
            between = f"{self.last_good:,} and {self.first_bad:,}"
            return f"{self.axis}: the error grows by degrees, and passes the limit between {between}"
        if self.product:
            return f"{self.product.describe(tiles)}; in your call, from {self.axis} = {self.first_bad:,}"
        line = f"{self.axis}: right at {_with_terms(self.last_good, tiles)}, fails at {self.first_bad:,}"
        line += f" and at each larger size tried, up to {self.fails_up_to:,}" if self.fails_up_to else ""
        return line + ("" if self.exact else " (not confirmed)")
