"""What a hunt finds."""

import math
from dataclasses import dataclass, field
from typing import Literal

from casebook.search import Rate, machine_terms
from casebook.worker.oracle.judgement import Judgement
from casebook.worker.replay.graph import Graph
from casebook.worker.replay.recipe import Recipe, TensorSpec, Variation, size_of_dim, specs_of
from casebook.worker.watch.messages import CollectiveCall, Place

FLOATS = ("float32", "float16", "bfloat16", "float64")
FaultKind = Literal["wrong result", "lost precision", "crash", "error"]


def _with_terms(size: int) -> str:
    terms = machine_terms(size)
    return f"{size:,}" + (f" ({', '.join(terms)})" if terms else "")


@dataclass(frozen=True)
class Product:
    """An edge that lies where several axes multiply to one number, whatever each of them is."""

    axes: list[str]
    last_good: int
    first_bad: int

    def describe(self) -> str:
        line = f"{' x '.join(self.axes)}: right at {_with_terms(self.last_good)} elements, fails at {self.first_bad:,}"
        power = 2 ** (self.first_bad.bit_length() - 1)
        return line + (f", so the limit may be {_with_terms(power)}" if self.last_good < power < self.first_bad else "")


@dataclass(frozen=True)
class Island:
    """Sizes that fail, with a larger one that is right."""

    axis: str
    first_bad: int
    last_bad: int
    right_again: int
    fails_again: int | None  # a still larger size that fails, as where only whole tiles are right

    def describe(self) -> str:
        if self.fails_again:
            return f"{self.axis}: no threshold: right again at {self.right_again:,}, fails at {self.fails_again:,}"
        span = f"from {self.first_bad:,} to {self.last_bad:,}"
        return f"{self.axis}: an island: fails {span}, right again at {self.right_again:,}"


@dataclass(frozen=True)
class AxisEdge:
    axis: str
    last_good: int
    first_bad: int
    others: dict[str, int]  # the sizes of the other axes, at which it was found
    exact: bool  # the two are neighbours, and each did the same again in a fresh process
    smallest_valid: int = 1
    fails_up_to: int | None = None  # for a threshold, the largest size tried; none past the edge was right
    product: Product | None = None

    def describe(self, gradual: bool) -> str:
        if gradual:
            between = f"{self.last_good:,} and {self.first_bad:,}"
            return f"{self.axis}: the error grows by degrees, and passes the limit between {between}"
        if self.product:
            return f"{self.product.describe()}; in your call, from {self.axis} = {self.first_bad:,}"
        line = f"{self.axis}: right at {_with_terms(self.last_good)}, fails at {self.first_bad:,}"
        line += f" and at each larger size tried, up to {self.fails_up_to:,}" if self.fails_up_to else ""
        return line + ("" if self.exact else " (not confirmed)")


@dataclass(frozen=True)
class Experiment:
    """The script's call with one thing changed."""

    change: str
    result: Literal["right", "fails", "cannot run"]
    variation: Variation
    advice: str = ""  # what a user would do, if it is right


@dataclass(frozen=True)
class KnownCase:
    name: str
    title: str
    workaround: str
    caveat: str


@dataclass
class Fault:
    name: str
    kind: FaultKind
    summary: str
    place: Place
    recipe: Recipe | None = None
    values: str = "random"  # what shows it: "random", "constant" or "saved"
    saved: str | None = None  # the script's tensors, on the stack's machine, unless they are large and not needed
    replaced_by_script: bool = False  # the call is of a function that the script put in the place of torch's
    spoils: bool = False  # it left NaN or huge numbers, on which later calls may go wrong
    said: str = ""  # an error's full text, or what a dying process printed
    graph: Graph | None = None  # for a fault in compiled code; `recipe` is then of the graph's inputs
    collective: CollectiveCall | None = None  # for a fault in a collective, which has no `recipe`
    ranks: list[int] = field(default_factory=list)  # under torchrun, those that met it

    replayed: bool | None = None  # whether it fails alone; None if that was not tried
    shrunk: bool = False
    rate: Rate | None = None  # where the same inputs fail only now and then
    tries: int = 1
    sizes: dict[str, int] = field(default_factory=dict)  # the smallest that still fail
    verdict: Judgement = field(default_factory=lambda: Judgement())  # at those sizes, or else on the script's own call
    edges: list[AxisEdge] = field(default_factory=list)
    islands: list[Island] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)
    also: list["Fault"] = field(default_factory=list)  # later alarms that this one explains
    explained: bool = False  # it is in an earlier fault's `also`
    remarks: list[str] = field(default_factory=list)

    files: dict[str, str] = field(default_factory=dict)  # "reproducer", "report", "notebook" and "tensors"
    proof: str = ""  # what the reproducer printed as it failed; empty if it did not fail
    known_case: KnownCase | None = None
    libraries: list[str] = field(default_factory=list)  # those that the book's emulator gave it to
    doubt: str = ""  # why it does not count, on an emulator

    @property
    def returns(self) -> bool:
        """Whether the call returns, so that there is something to compare."""
        return self.kind in ("wrong result", "lost precision")

    @property
    def call(self) -> Recipe | CollectiveCall | None:
        """Either has its shapes, type and device."""
        return self.recipe or self.collective

    @property
    def headline(self) -> str:
        verbs = {"wrong result": "gives a wrong result", "lost precision": "loses precision"}
        verb = (verbs | {"crash": "kills the process", "error": "fails with a device error"})[self.kind]
        return f"{self.name} {verb}" + (f" in {self.call['dtype']}" if self.call else "")

    @property
    def main_edge(self) -> AxisEdge | None:
        return next(iter(self.edges), None)

    @property
    def edge_lines(self) -> list[str]:
        """An edge may hold only once the axes before it have been reduced."""
        lines = [edge.describe(self.kind == "lost precision") for edge in self.edges]
        lines = [f"then {line}" if index else line for index, line in enumerate(lines)]
        return lines + [island.describe() for island in self.islands]

    @property
    def workarounds(self) -> list[str]:
        return [test.advice for test in self.experiments if test.result == "right" and test.advice]


def spell_sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{axis} = {size:,}" for axis, size in sizes.items())


def dim_in_output(fault: Fault, axis: str) -> int:
    """Where an axis that the work can be cut along lies in the wrong output. Negative if it is summed away."""
    assert fault.recipe
    places, index = fault.recipe["cuts"][axis], fault.verdict.get("output", "").rstrip("]").partition("[")[2]
    return int(places[min(int(index or 0), len(places) - 1)])


def tensor_specs(recipe: Recipe) -> list[TensorSpec]:
    return [spec for entry in recipe["arguments"] for spec in specs_of(entry) if spec]


def largest_tensor(recipe: Recipe, sizes: dict[str, int]) -> int:
    """Roughly, in elements. A product's result may be larger than any of its inputs."""
    shapes = [spec["dims"] for spec in tensor_specs(recipe)]
    shapes.append([axis for axis, places in recipe["cuts"].items() if places[0] >= 0])
    return max(math.prod(size_of_dim(dim, sizes) for dim in dims) for dims in shapes)
