"""The plain data that a hunt sends between the stack and the book. It imports no torch, so both sides can use it."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict

from casebook.worker.errors import ErrorKind

VerdictKind = Literal["right", "rough", "lost precision", "wrong result"]
Witness = Literal["decomposition", "finite differences", "definition"]
FAULTS = ("wrong result", "lost precision")
# Why a call has no verdict, or only part of one.
Cause = Literal[
    "random",
    "no one answer",
    "no reference",
    "raised",
    "on the CPU",  # which stood in for AMD's kernels, on the emulator
    "out of sight",  # it passes through no operator of the watched process
    "in part",  # it was judged, but not all of it
    "no memory",
    "emulator lacks",
    "after a fault",
    "check failed",
]
# A call with any other cause could have been judged.
BEYOND_JUDGING: tuple[Cause, ...] = ("random", "no one answer", "no reference", "raised", "on the CPU", "out of sight")


class Verdict(TypedDict, total=False):
    """On the worst output of one call."""

    kind: VerdictKind
    summary: str
    output: str  # the expression that names it, such as "result[1]"
    worst_ratio: float  # the largest error over its bound
    error: float  # the largest error as a share of the right value
    astray: float  # the share of values that are far from the reference, even if their bound allows it
    same_kernel: bool  # the reference ran the kernel that it judged, in float64
    witness: Witness  # what showed that kernel to be wrong in float64 too, and made the reference in its place
    spoilt_inputs: bool  # where values are wrong: an input held NaN, infinity or a huge number
    spoils: bool  # where values are wrong: it left such numbers itself
    plain_is_right: bool  # for a compiled graph that is wrong: it is right when it is not compiled
    # Where values are wrong: the worst few as (place, right value, bound), and the bound as torch.isclose takes it.
    spots: list[tuple[list[int], float, float]]
    rtol: float
    atol: float
    # If pictures were asked for:
    picture: list[list[float]]
    reference: list[list[float]]
    difference: list[list[float]]
    error_over_bound: list[list[float]]
    extent: list[int]
    # From a replay:
    ok: bool
    skip: str
    seed: int
    failures: int
    runs: int


class Strides(TypedDict):
    strides: list[str]  # expressions of the axes
    offset: int


class TensorSpec(TypedDict):
    dims: list[str]  # an axis, an expression or a number for each
    dtype: str
    on_device: bool
    expanded: list[int]  # the dims whose stride is zero
    layout: Literal["channels_last", "transposed"] | Strides | None
    values: dict[str, float]  # "low", "high" and "common"; for real numbers also "mean" and "deviation"
    limit: str | None  # the axis that its indices point into


class Argument(TypedDict, total=False):
    """It has one of `tensor`, `tensors` and `code`."""

    name: str
    variable: str
    keyword: bool
    tensor: TensorSpec
    tensors: list[TensorSpec | None]
    code: str
    made: str  # the code for a tensor whose values must fit the sizes, as offsets must
    wide: str  # the code for the float64 reference, where that differs


class ForwardCall(TypedDict):
    """The line that makes those arguments of a backward operator which must fit each other."""

    makes: list[str]
    line: str


class Recipe(TypedDict):
    """How to make a call again at any size."""

    name: str
    family: str
    sizes: dict[str, int]
    cuts: dict[str, list[int]]  # as in `Axes`
    dtype: str
    device: str
    shapes: list[list[int]]
    arguments: list[Argument]
    forward: ForwardCall | None
    written: list[str]
    formula: str | None  # the function in `formulas` that stands in for its float64 form
    settings: list[str]  # lines of Python
    inference: bool


class Variation(TypedDict, total=False):
    """What a replay changes in a recipe."""

    sizes: dict[str, int]
    dtype: str
    values: str
    layout: str
    settings: list[str]
    device: str
    portable: bool


class Line(TypedDict):
    location: str
    code: str


class Place(TypedDict):
    line: Line | None
    forward: Line | None  # for a backward operator, the line whose gradient it computes
    layer: str | None  # as `named_modules` has it, or the class of the outermost module


class Site(NamedTuple):
    """The same on every stack. It crosses the link as a list."""

    location: str
    code: str
    layer: str
    backward: bool


class Step(TypedDict):
    """One node of a compiled graph."""

    name: str  # of the variable that it sets
    op: str
    code: str
    uses: list[str]
    line: Line | None
    layer: str | None


class Ambience(TypedDict):
    """What a compiled graph was called under."""

    grad: bool
    autocast: dict[str, str]  # a type for each kind of device


class Graph(TypedDict):
    """What `torch.compile` captured, as Python."""

    inputs: list[str]
    steps: list[Step]
    outputs: list[str]
    parts: list[str]  # the lines of the functions that steps hand to checkpointing, `cond` and the like
    options: dict[str, str]  # for torch.compile, each as code
    ambience: Ambience
    backward: bool  # whether the fault is in its gradients


class NarrowedGraph(TypedDict, total=False):
    """The fewest steps of a graph that were found to fail when they are compiled alone."""

    skip: str
    graph: Graph
    recipe: Recipe  # of its inputs
    verdict: Verdict
    needs_gradient: list[bool]  # for each input
    tensors: bytes  # its inputs, if random ones do not show the fault
    tried: dict[str, bool]  # whether it is right with each other backend
    is_smallest: bool  # whether the search came to its end


class Program(TypedDict):
    """What to run, as `python` or `torchrun` would be told."""

    script: str  # its path; for a module, only where the book's machine has it
    module: str | None
    folder: str  # where a module is looked for
    cwd: str
    arguments: list[str]
    launcher: list[str] | None  # torchrun's own options


class Limits(TypedDict):
    seconds: float
    seconds_after_fault: float


class CollectiveCall(TypedDict):
    shapes: list[list[int]]
    dtype: str
    device: str
    backend: str
    ranks: int
    reduction: str  # such as "SUM"; empty if it only moves values


Measure = Literal["time", "memory"]


class Reading(TypedDict, total=False):
    """Of all the calls of one operator, at one site, with the same shapes."""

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
    cause: Cause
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
    """These are keys of the hunt's JSON."""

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
    fault: Verdict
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
    unjudged: list[tuple[int, Cause]]  # at the end, the groups of which no call has a verdict
    output: str
    read: int  # how many bytes of output have been passed on
    stopped: Literal["after a fault", "timed out"]
    # Under torchrun:
    rank: int  # whose note this is
    end: ScriptEnd
    death: int  # the exit status of a rank that told of no end
