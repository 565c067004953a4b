"""The plain data that a hunt sends between the stack and the book. It imports no torch, so both sides can use it."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict

from casebook.worker.errors import ErrorKind
from casebook.worker.oracle.judgement import Judgement, UnjudgedCause
from casebook.worker.replay.graph import Graph, Line
from casebook.worker.replay.recipe import Recipe

Measure = Literal["time", "memory"]


class Place(TypedDict):
    line: Line | None
    forward: Line | None  # for a backward operator, the line whose gradient it computes
    layer: str | None  # as `named_modules` has it, or the class of the outermost module


class Site(NamedTuple):
    """Where in the script a call is made, which is the same on every stack. It crosses the link as a list."""

    location: str
    code: str
    layer: str
    backward: bool


class Invocation(TypedDict):
    """What to run, as `python` or `torchrun` would be told."""

    script: str  # its path; for a module, only where the book's machine has it
    module: str | None
    folder: str  # where a module is looked for
    cwd: str
    arguments: list[str]
    launcher: list[str] | None  # torchrun's own options


class TimeLimits(TypedDict):
    seconds: float
    seconds_after_fault: float


class CollectiveCall(TypedDict):
    shapes: list[list[int]]
    dtype: str
    device: str
    backend: str
    ranks: int
    reduction: str  # such as "SUM"; empty if it only moves values


class Reading(TypedDict, total=False):
    """The cost of all the calls of one operator, at one site, with the same shapes."""

    site: Site
    op: str
    calls: int
    first: float  # the seconds of the first call
    seconds: float  # the least of any later call
    pause: float  # the least time since the operator before
    extra: int  # the most bytes that one call needed
    kept: int  # the bytes that all the calls left in use


class Readings(TypedDict, total=False):
    readings: list[Reading]
    steps: int
    stopped: bool  # before the script's end
    gpu: bool
    peak: int  # bytes
    unmeasured: list[str]  # a sentence on each kind of work that the readings miss


class UncheckedOperator(TypedDict):
    op: str
    cause: UnjudgedCause
    reason: str
    calls: int  # zero if they were not counted
    opaque: bool  # it is no single operator, so it may stand for any amount of work


class RoughOperator(TypedDict, total=False):
    op: str
    ratio: float
    summary: str
    location: str
    code: str


class OperatorCounts(TypedDict):
    on_amd: dict[str, dict[str, int]]  # by operator, then by library
    on_cpu: dict[str, int]


class Tally(TypedDict, total=False):
    """How much of a script was judged. These are keys of the hunt's JSON."""

    calls: int
    checked: int
    distinct: int
    distinct_checked: int
    distinct_checkable: int  # those that were judged, or could have been
    checking_seconds: float
    used_gpu: bool
    unchecked: list[UncheckedOperator]
    rough: list[RoughOperator]
    same_kernel: list[str]  # the operators for which float64 on the same kernel was the only reference
    collectives: int  # how many of the calls were
    collectives_checked: int
    # On an emulator:
    operators: OperatorCounts
    lacks: list[str]


class ScriptEnd(TypedDict, total=False):
    skip: str  # why it could not be watched
    exit_status: int
    error: str  # what it raised
    error_kind: ErrorKind
    location: str | None  # the user's line that raised it
    raised_in: int | None  # the group of the call that raised it


class Note(TypedDict, total=False):
    """What the watch tells while the script runs."""

    # The first call of a group, or a fault:
    group: int
    name: str
    fault: Judgement
    place: Place
    recipe: Recipe
    replaced: bool  # whether the script put its own function in the place of torch's
    graph: Graph
    collective: CollectiveCall
    # An error of the device or a library, whether or not the script catches it:
    raised: str
    raised_in: int  # the group of the call; absent where it surfaced outside any operator
    # What shows the fault of that name, and where the script's tensors are if only they do:
    values: str
    saved: str | None
    # Progress:
    tally: Tally
    unjudged: list[tuple[int, UnjudgedCause]]  # at the end, the groups of which no call has a verdict
    output: str
    read: int  # how many bytes of output have been passed on
    stopped: Literal["after a fault", "timed out"]
    # Under torchrun:
    rank: int  # whose note this is
    end: ScriptEnd
    death: int  # the exit status of a rank that told of no end
