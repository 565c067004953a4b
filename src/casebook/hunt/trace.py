"""All that a hunt has learnt of one alarm. Each stage gives a new one, with its own value added."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from casebook.faults.known import KnownCase
from casebook.faults.ruling import Ruling
from casebook.hunt.edges import AxisEdge, Island
from casebook.hunt.experiments import Experiment
from casebook.hunt.replay import Replay
from casebook.hunt.shrinker import Shrunk
from casebook.hunt.watch.alarm import Alarm
from casebook.stack import Outcome
from casebook.worker.oracle.judgement import Judgement


@dataclass(frozen=True)
class Reproduction:
    """The functions of a reproducer, with what they need and what they showed."""

    functions: str
    tensors: bytes | None = None  # the script's own, where made-up ones do not show the fault
    proof: str = ""  # what it printed as it failed


@dataclass(frozen=True)
class Trace:
    alarm: Alarm
    ruling: Ruling
    replay: Replay | None = None
    failure: Outcome | None = None  # the call made alone, if it failed there
    shrunk: Shrunk | None = None
    experiments: Sequence[Experiment] = ()
    script: Reproduction | None = None
    known_case: KnownCase | None = None
    remarks: Sequence[str] = ()
    also: Sequence[Alarm] = ()  # later alarms that this one explains
    files: Mapping[str, str] = field(default_factory=dict)  # "reproducer", "report", "notebook", "facts", "tensors"

    @property
    def stands(self) -> bool:
        return self.ruling.verdict == "reproduced"

    @property
    def sizes(self) -> dict[str, int]:
        """The smallest that are known to fail."""
        return self.shrunk.sizes if self.shrunk else self.alarm.recipe["sizes"] if self.alarm.recipe else {}

    @property
    def judgement(self) -> Judgement:
        """The oracle's, at those sizes."""
        return self.shrunk.judgement if self.shrunk else (self.failure and self.failure.value) or self.alarm.judgement

    @property
    def edges(self) -> list[AxisEdge]:
        return self.shrunk.edges if self.shrunk else []

    @property
    def islands(self) -> list[Island]:
        return self.shrunk.islands if self.shrunk else []

    @property
    def edge_lines(self) -> list[str]:
        """The edges in words, in order, since one may hold only once the axes before it have been reduced."""
        tiles = self.known_case.case.hunt.tiles if self.known_case else None
        lines = [edge.describe(self.alarm.kind == "lost precision", tiles) for edge in self.edges]
        lines = [f"then {line}" if index else line for index, line in enumerate(lines)]
        return lines + [island.describe() for island in self.islands]

    @property
    def workarounds(self) -> list[str]:
        return [test.advice for test in self.experiments if test.result == "right" and test.advice]
