"""The ledger's entries for what a watch left unchecked."""

import math
from dataclasses import dataclass
from fnmatch import fnmatch

from casebook.cases import Case
from casebook.faults.known import affects
from casebook.faults.ledger import Entry
from casebook.hunt.watch.listener import UnjudgedCall, Watched
from casebook.runs.records import StackFacts
from casebook.worker.oracle.judgement import UnjudgedCause
from casebook.worker.replay.recipe import Recipe
from casebook.worker.watch.messages import Tally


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
    cause: UnjudgedCause

    def describe(self) -> str:
        call = f"{self.op} in {self.dtype}" + (f" at {self.location}" if self.location else "")
        why = "the CPU ran it in place of AMD's kernels" if self.cause == "on the CPU" else "it could not be judged"
        return f"The known case {self.case} affects this stack, and {call} has its sizes, but {why}. {self.workaround}"


def untested_cases(unjudged: list[UnjudgedCall], cases: list[Case], stack: StackFacts) -> list[UntestedCase]:
    """The known cases that an unjudged call would meet. Calls after a fault in their operator do not count."""
    on_gpu = [call for call in unjudged if call.recipe["device"] != "cpu" and call.cause != "after a fault"]
    found = []
    for case in cases if stack.vendor == "amd" else ():
        call = next((call for call in on_gpu if _meets(call.recipe, case)), None)
        if call and affects(case, stack):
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


def gaps_in(watched: Watched, untested: list[UntestedCase], stack: StackFacts) -> list[Entry]:
    """An entry for each gap. Those that count keep a hunt, and `check-upgrade`, from saying that all is well."""
    tally, problems = watched.tally, {}
    if lacks := tally.get("lacks"):
        problems["the emulator can run it"] = (
            f"The emulator lacks {', '.join(lacks)}, so it cannot vouch for this script."
        )
    problems |= {f"the known case {case.case}": case.describe() for case in untested}
    if watched.ending != "finished":
        problems["it runs to its end"] = watched.account
    elif idle := _why_nothing_was_checked(tally, stack):
        problems["its operators are checked"] = idle
    gaps = [Entry("the script", name, reason=reason) for name, reason in problems.items()]
    for row in tally["unchecked"]:
        reason = f"The values of {row['op']}: {row['reason']}."
        gaps.append(Entry(row["op"], "its values", reason=reason, counts=row["cause"] == "check failed"))
    return gaps


def _why_nothing_was_checked(tally: Tally, stack: StackFacts) -> str:
    if not tally["calls"]:
        unseen = ", ".join(row["op"] for row in tally["unchecked"])
        return "The script ran no torch operator." + f" The watch cannot see into {unseen}." * bool(unseen)
    if "operators" in tally and not tally["operators"]["on_amd"]:
        return "None of the script's operators ran on AMD's kernels, so the emulator says nothing of it."
    if not tally["checked"]:
        return "None of the script's operators could be checked."
    if stack.vendor != "cpu" and not (stack.emulator or tally.get("used_gpu")):
        return "The script never used the GPU. Pass --device cpu if you mean to test the CPU."
    return ""


def coverage(tally: Tally) -> str:
    """How much was judged, of how much that could be."""
    judged, judgeable = tally["distinct_checked"], tally["distinct_checkable"]
    line = f"judged {judged:,} of the {judgeable:,} distinct calls that could be judged"
    if "collectives" in tally:
        line += f", and {tally['collectives_checked']:,} of {tally['collectives']:,} collectives"
    return line


def same_kernel_names(tally: Tally) -> str:
    """The operators that were compared only with their own kernel in float64, as a list for a sentence."""
    return ", ".join(dict.fromkeys(name.split(".")[1] for name in tally.get("same_kernel", [])))
