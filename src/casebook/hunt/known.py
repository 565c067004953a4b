"""Says whether the book already has a chapter on a fault."""

import math
from itertools import combinations

from casebook.cases import Case
from casebook.cases.known_errors import entries, messages_in
from casebook.cases.pasted_text import Text
from casebook.hunt.faults import Fault, KnownCase
from casebook.runs.records import StackFacts


def known_case(fault: Fault, cases: list[Case], stack: StackFacts) -> KnownCase | None:
    case = next((case for case in cases if _is_described_by(fault, case)), None)
    if not case and fault.said:
        named = [name for entry, _ in messages_in(Text(fault.said), entries(cases)) for name in entry.cases]
        case = next((case for case in cases if case.name in named), None)
    if not case:
        return None
    standing = case.standing(stack.arch, stack.rocm, stack.packages)
    caveat = "" if standing == "affected" else "That case has no report of this stack, so the cause may differ."
    return KnownCase(case.name, case.title, case.workaround, caveat)


def _is_described_by(fault: Fault, case: Case) -> bool:
    known, recipe = case.hunt, fault.recipe
    return bool(
        recipe
        and recipe["family"] in known.operators
        and (not known.dtypes or recipe["dtype"] in known.dtypes)
        and (known.last_good is None or _has_edge(fault, known.last_good))
    )


def _has_edge(fault: Fault, last_good: int) -> bool:
    """Along one axis or the product of several, as a kernel counts the rows of a whole batch."""
    edges = [(edge.last_good, edge.first_bad) for edge in fault.edges]
    for count in range(1, len(edges) + 1):
        for group in combinations(edges, count):
            size = math.prod(bad for _, bad in group)
            if all(size // bad * good <= last_good < size for good, bad in group):
                return True
    return False
