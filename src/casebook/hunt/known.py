"""Says whether the book already has a chapter on a fault."""

import math
from itertools import combinations

from casebook.cases import Case
from casebook.cases.error_index import case_with_message
from casebook.runs.known_faults import case_with_signature, caveat
from casebook.runs.records import StackFacts
from casebook.watching.faults import Fault, KnownCase


def known_case(fault: Fault, cases: list[Case], stack: StackFacts) -> KnownCase | None:
    recipe = fault.recipe
    case = case_with_signature(cases, [recipe["family"]], recipe["dtype"], _edges(fault)) if recipe else None
    if not case and fault.said:
        case = case_with_message(fault.said, cases)
    if not case:
        return None
    return KnownCase(case.name, case.title, case.workaround, caveat(case, stack))


def _edges(fault: Fault) -> list[tuple[int, int]]:
    """Along one axis or the product of several, as a kernel counts the rows of a whole batch."""
    edges = [(edge.last_good, edge.first_bad) for edge in fault.edges]
    edges += [(edge.product.last_good, edge.product.first_bad) for edge in fault.edges if edge.product]
    groups = [group for count in range(1, len(edges) + 1) for group in combinations(edges, count)]
    sizes = [math.prod(bad for _, bad in group) for group in groups]
    return [(max(size // bad * good for good, bad in group), size) for group, size in zip(groups, sizes, strict=True)]
