"""A call that went wrong in a watched script, as the watch saw it."""

from dataclasses import dataclass, field
from typing import Literal

from casebook.runs.causes import Failure
from casebook.worker.oracle.judgement import Judgement
from casebook.worker.replay.graph import Graph
from casebook.worker.replay.recipe import Recipe
from casebook.worker.watch.messages import CollectiveCall, Place

FaultKind = Literal["wrong result", "lost precision", "crash", "error"]
_VERBS: dict[FaultKind, str] = {
    "wrong result": "gives a wrong result",
    "lost precision": "loses precision",
    "crash": "kills the process",
    "error": "fails with a device error",
}


@dataclass(frozen=True)
class Alarm:
    name: str
    kind: FaultKind
    summary: str
    place: Place
    recipe: Recipe | None = None  # for compiled code, it is of the graph's inputs
    judgement: Judgement = field(default_factory=lambda: Judgement())  # of a call that returned
    said: str = ""  # an error's full text, or what a dying process printed
    values: str = "random"  # what shows it: "random", "constant" or "saved"
    saved: str | None = None  # the script's tensors, on the stack's machine, unless they are large and not needed
    replaced_by_script: bool = False  # the call is of a function that the script put in the place of torch's
    graph: Graph | None = None
    collective: CollectiveCall | None = None
    ranks: tuple[int, ...] = ()  # under torchrun, those that met it

    @property
    def failure(self) -> Failure:
        return "wrong result" if self.kind == "lost precision" else self.kind

    @property
    def returns(self) -> bool:
        """Whether the call returns, so that there is something to compare."""
        return self.failure == "wrong result"

    @property
    def call(self) -> Recipe | CollectiveCall | None:
        """The operator's call or the collective, either of which has its shapes, type and device."""
        return self.recipe or self.collective

    @property
    def headline(self) -> str:
        return f"{self.name} {_VERBS[self.kind]}" + (f" in {self.call['dtype']}" if self.call else "")

    def values_for(self, uses_saved: bool) -> str:
        """Which values a written call gets. Without the script's own tensors, random ones stand in for them."""
        return "saved" if uses_saved else self.values.replace("saved", "random")
