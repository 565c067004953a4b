"""One bug is one fault. Folds a later alarm into the earlier fault that explains it."""

import re

from casebook.watching.faults import Fault
from casebook.worker.replay.recipe import Recipe

# Each of these hands its work to the same routine of a BLAS library.
_PRODUCT = re.compile(r"(add|b|badd|addb)?mm|_addmm_activation|linear|matmul")


def fold_into_earlier(fault: Fault, faults: list[Fault]) -> bool:
    """Whether one of the `faults` before it explains `fault`. That one then names it."""
    for earlier in faults:
        if earlier is fault:
            break
        if not (earlier.explained or earlier.doubt) and (reason := _reason(earlier, fault)):
            where = f" at {line['location']}" if (line := fault.place["line"]) else ""
            earlier.remarks.append(f"{fault.name}{where} is wrong too, {reason}.")
            earlier.also.append(fault)
            fault.explained = True
            break
    return fault.explained


def _reason(earlier: Fault, later: Fault) -> str:
    if not (earlier.recipe and later.recipe and earlier.returns and later.returns):
        return ""
    if later.verdict.get("spoilt_inputs") and earlier.spoils:
        return "on inputs that already hold NaN or huge numbers, such as this fault leaves"
    if _routine(earlier.recipe) != _routine(later.recipe) or earlier.recipe["device"] != later.recipe["device"]:
        return ""
    if earlier.recipe["family"] == later.recipe["family"] and earlier.recipe["dtype"] == later.recipe["dtype"]:
        return "and is another form of the same operator"
    if not (earlier.shrunk and later.shrunk):
        return ""
    if _limits(earlier) & _limits(later):
        return "with the same edge"
    same_cures = earlier.kind == later.kind and _cures(earlier) and _cures(earlier) == _cures(later)
    return "with the same workarounds" if same_cures and not (_limits(earlier) or _limits(later)) else ""


def _routine(recipe: Recipe) -> str:
    """What an operator shares with its backward pass, and one matrix product with the others."""
    return "mm" if _PRODUCT.fullmatch(recipe["family"]) else re.sub(r"^_+|_backward\w*|_forward", "", recipe["family"])


def _limits(fault: Fault) -> set[int]:
    """Those that hint at a cause. Next to the smallest sizes, unrelated faults have like edges."""
    limits = {(edge.product or edge).last_good for edge in fault.edges if fault.kind != "lost precision"}
    return {limit for limit in limits if limit > 2}


def _cures(fault: Fault) -> set[str]:
    return {test.change for test in fault.experiments if test.result == "right" and "sizes" not in test.variation}
