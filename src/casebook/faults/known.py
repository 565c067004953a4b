"""Says whether the book already has a chapter on a fault that a tool has found."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from casebook.cases import Case
from casebook.cases.error_index import case_with_message
from casebook.cases.standing import Assessment, assess
from casebook.runs.known_stacks import read_observations
from casebook.runs.records import StackFacts

Edges = Sequence[tuple[int, int]]  # each a count that was right, and one that was not
_TILE_HEIGHTS = [2**power for power in range(10)]


@dataclass(frozen=True)
class KnownCase:
    case: Case
    caveat: str  # why the cause may differ all the same


def known_case(
    cases: list[Case],
    stack: StackFacts,
    operators: Collection[str],
    dtype: str,
    edges: Edges,
    other_sizes: Sequence[int] = (),
    error: str = "",
) -> KnownCase | None:
    """The case with this operator, type and edge, or else with the message of this error.

    A kernel may count the rows of a whole batch, so an edge may be a product of `edges` and `other_sizes`.
    `error` is what a call that did not return said. A case that never prints anything cannot explain that.
    """
    products = [
        (max(size // bad * good for good, bad in group), size)
        for group in _groups(edges, 1)
        for others in _groups(other_sizes, 0)
        if (size := math.prod(bad for _, bad in group) * math.prod(others))
    ]
    matching = [case for case in cases if _has_signature(case, operators, dtype, products)]
    matching = [case for case in matching if not (error and case.silent) or case.messages or case.message_ids]
    # A case with exactly this edge goes before one whose edge moves with its tile.
    case = min(matching, key=lambda case: case.hunt.last_good is None, default=None)
    case = case or (case_with_message(error, cases) if error else None)
    return KnownCase(case, _caveat(case, stack)) if case else None


def _groups(items: Sequence[Any], fewest: int) -> Iterable[tuple[Any, ...]]:
    return (group for count in range(fewest, len(items) + 1) for group in combinations(items, count))


def _has_signature(case: Case, operators: Collection[str], dtype: str, edges: Edges) -> bool:
    signature = case.hunt
    if not set(operators) & set(signature.operators) or dtype not in (signature.dtypes or [dtype]):
        return False
    limits = [signature.tiles * height for height in _TILE_HEIGHTS] if signature.tiles else [signature.last_good]
    return any(limit is None or any(good <= limit < bad for good, bad in edges) for limit in limits)


def _assessment(case: Case, stack: StackFacts) -> Assessment:
    arch = stack.arch or ""
    from_runs = read_observations([case], [arch]).get((case.name, arch), [])
    return assess(case, arch, stack.rocm, stack.packages, from_runs, stack.system)


def affects(case: Case, stack: StackFacts) -> bool:
    """Whether the book lists this case for this stack."""
    return not stack.is_control and _assessment(case, stack).standing == "affected"


def _caveat(case: Case, stack: StackFacts) -> str:
    found = _assessment(case, stack)
    if found.standing != "affected":
        return "That case has no report of this stack, so the cause may differ."
    if found.basis == "emulated" and not stack.emulator:
        return "With these versions, that case is known only from the emulator, so the cause may differ."
    return ""
