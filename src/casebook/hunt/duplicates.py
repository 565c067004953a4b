"""One bug is one fault. Folds a later alarm into the earlier fault that explains it."""

import re
from dataclasses import replace

from casebook.hunt.trace import Trace
from casebook.worker.oracle.families import is_matrix_product
from casebook.worker.replay.recipe import Recipe


def folded(earlier: Trace, later: Trace) -> Trace | None:
    """The earlier fault with the later alarm listed under it, if it explains that one."""
    if not (earlier.stands and (reason := _reason(earlier, later))):
        return None
    where = f" at {line['location']}" if (line := later.alarm.place["line"]) else ""
    remark = f"{later.alarm.name}{where} is wrong too, {reason}."
    return replace(earlier, also=[*earlier.also, later.alarm], remarks=[*earlier.remarks, remark])


def _reason(earlier: Trace, later: Trace) -> str:
    first, second = earlier.alarm.recipe, later.alarm.recipe
    if not (first and second and earlier.alarm.returns and later.alarm.returns):
        return ""
    if later.alarm.judgement.get("spoilt_inputs") and earlier.alarm.judgement.get("spoils"):
        return "on inputs that already hold NaN or huge numbers, such as this fault leaves"
    if _routine(first) != _routine(second) or first["device"] != second["device"]:
        return ""
    if first["family"] == second["family"] and first["dtype"] == second["dtype"]:
        return "and is another form of the same operator"
    if not (earlier.shrunk and later.shrunk):
        return ""
    if _limits(earlier) & _limits(later):
        return "with the same edge"
    same_cures = earlier.alarm.kind == later.alarm.kind and _cures(earlier) and _cures(earlier) == _cures(later)
    return "with the same workarounds" if same_cures and not (_limits(earlier) or _limits(later)) else ""


def _routine(recipe: Recipe) -> str:
    """What an operator shares with its backward pass, and one matrix product with the others."""
    return "mm" if is_matrix_product(recipe["family"]) else re.sub(r"^_+|_backward\w*|_forward", "", recipe["family"])


def _limits(trace: Trace) -> set[int]:
    """The last good sizes over 2. Next to the smallest sizes, unrelated faults have like edges."""
    limits = {(edge.product or edge).last_good for edge in trace.edges if trace.alarm.kind != "lost precision"}
    return {limit for limit in limits if limit > 2}


def _cures(trace: Trace) -> set[str]:
    return {test.change for test in trace.experiments if test.result == "right" and "sizes" not in test.variation}
