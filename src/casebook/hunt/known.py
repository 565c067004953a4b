"""Says whether the book already has a chapter on a fault."""

import math
from itertools import combinations

from casebook.cases import Case
from casebook.cases.known_errors import entries, messages_in
from casebook.cases.pasted_text import Text
from casebook.cases.standing import assess
from casebook.runs.known_stacks import read_observations
from casebook.runs.records import StackFacts
from casebook.watching.faults import Fault, KnownCase


def known_case(fault: Fault, cases: list[Case], stack: StackFacts) -> KnownCase | None:
    case = next((case for case in cases if _has_signature(fault, case)), None)
    if not case and fault.said:
        named = [name for entry, _ in messages_in(Text(fault.said), entries(cases)) for name in entry.cases]
        case = next((case for case in cases if case.name in named), None)
    if not case:
        return None
    return KnownCase(case.name, case.title, case.workaround, _caveat(case, stack))


def _caveat(case: Case, stack: StackFacts) -> str:
    arch = stack.arch or ""
    from_runs = read_observations([case], [arch]).get((case.name, arch), [])
    found = assess(case, arch, stack.rocm, stack.packages, from_runs)
    if found.standing != "affected":
        return "That case has no report of this stack, so the cause may differ."
    if found.basis == "emulated" and not stack.emulator:
        return "With these versions, that case is known only from the emulator, so the cause may differ."
    return ""


def _has_signature(fault: Fault, case: Case) -> bool:
    signature, recipe = case.hunt, fault.recipe
    return bool(
        recipe
        and recipe["family"] in signature.operators
        and (not signature.dtypes or recipe["dtype"] in signature.dtypes)
        and (signature.last_good is None or _has_edge(fault, signature.last_good))
    )


def _has_edge(fault: Fault, last_good: int) -> bool:
    """Along one axis or the product of several, as a kernel counts the rows of a whole batch."""
    edges = [(edge.last_good, edge.first_bad) for edge in fault.edges]
    edges += [(edge.product.last_good, edge.product.first_bad) for edge in fault.edges if edge.product]
    for count in range(1, len(edges) + 1):
        for group in combinations(edges, count):
            size = math.prod(bad for _, bad in group)
            if all(size // bad * good <= last_good < size for good, bad in group):
                return True
    return False
