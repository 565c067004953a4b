"""Says whether the book has a chapter on a fault, or on a call that the hunt could not judge."""

import math
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import combinations

from casebook.cases import Case
from casebook.cases.error_index import case_with_message
from casebook.cases.standing import assess
from casebook.runs.known_faults import case_with_signature, caveat
from casebook.runs.known_stacks import read_observations
from casebook.runs.records import StackFacts
from casebook.watching.faults import Fault, KnownCase
from casebook.watching.listening import UnjudgedCall
from casebook.worker.oracle.judgement import Cause
from casebook.worker.replay.recipe import Recipe


@dataclass(frozen=True)
class UntestedCase:
    """A fault that the book lists for this stack, and a call of the script that would meet it but has no verdict."""

    case: str
    title: str
    workaround: str
    op: str
    dtype: str
    shapes: list[list[int]]
    location: str | None
    cause: Cause

    def describe(self) -> str:
        call = f"{self.op} in {self.dtype}" + (f" at {self.location}" if self.location else "")
        why = "the CPU ran it in place of AMD's kernels" if self.cause == "on the CPU" else "it could not be judged"
        return f"The known case {self.case} affects this stack, and {call} has its sizes, but {why}. {self.workaround}"


def untested_cases(unjudged: list[UnjudgedCall], cases: list[Case], stack: StackFacts) -> list[UntestedCase]:
    """Each with the first call that meets it. After a fault in an operator, its later calls are not counted."""
    on_gpu = [call for call in unjudged if call.recipe["device"] != "cpu" and call.cause != "after a fault"]
    found = []
    for case in cases if stack.vendor == "amd" else ():
        call = next((call for call in on_gpu if _meets(call.recipe, case)), None)
        if call and _affects(case, stack):
            recipe, line = call.recipe, call.place["line"]
            about_call = recipe["name"], recipe["dtype"], recipe["shapes"], line["location"] if line else None
            found.append(UntestedCase(case.name, case.title, case.workaround, *about_call, call.cause))
    return found


def _meets(recipe: Recipe, case: Case) -> bool:
    signature, dtype = case.hunt, recipe["dtype"]
    if recipe["family"] not in signature.operators or dtype not in (signature.dtypes or [dtype]):
        return False
    first = next(iter(recipe["shapes"]), [])
    sizes = recipe["sizes"] | {"matrices": math.prod(first[:-2]), "order": math.prod(first[-1:])}
    if not signature.sizes:
        return max(sizes.values()) > (signature.last_good or signature.tiles or 0)
    return any(
        math.prod(size for axis, size in sizes.items() if any(fnmatch(axis, it) for it in region.axes)) > region.over
        for region in signature.sizes
        if dtype in (region.dtypes or [dtype])
    )


def _affects(case: Case, stack: StackFacts) -> bool:
    arch = stack.arch or ""
    from_runs = read_observations([case], [arch]).get((case.name, arch), [])
    return assess(case, arch, stack.rocm, stack.packages, from_runs, stack.system).standing == "affected"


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
