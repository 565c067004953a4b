"""The stacks on which a chapter can run its probes."""

from dataclasses import replace

from casebook.cases import Case
from casebook.emulator.builds import DEFAULT_RELEASE
from casebook.emulator.debian import parts_of
from casebook.emulator.launcher import prepare, python_command, with_target
from casebook.faults.trials import Edge
from casebook.problems import CasebookError
from casebook.runs.records import StackFacts
from casebook.stack import Inspection, Outcome, Stack
from casebook.stack.relay import SHARED_PRELOAD, BorrowedLink, Ticket
from casebook.worker import slowdown


class ChapterStacks:
    def __init__(self, case: Case, python: str | None, found: Inspection, timeout: float, relay: Ticket | None) -> None:
        self.facts = StackFacts(**found.facts)
        self.device, self.gpus = found.devices[0], found.gpus
        self.emulated = self.facts.emulator is not None
        self._case, self._python, self._timeout, self._relay = case, python, timeout, relay
        self._latest: list[Outcome] = []  # the probes on which a notebook's own conclusion would rest
        self._latest_recorded = False
        self.emulator_libraries = case.emulator.libraries if case.emulator else []

    def stack(self, *preload: str, environment: dict[str, str] | None = None) -> Stack:
        """The stack under test, with these modules imported once for all its workers.

        Its `probe(function, **arguments)` returns an `Outcome`. After any status but "ok" the worker is replaced, which
        takes time. `fresh=True` gives a probe a worker of its own, `timeout=` its own limit, and `on_report=` receives
        what the probe sends with `report`. An outcome that is passed as an argument stands for its value.

        An outcome has `status`, `value`, `get(key)`, `ok`, `finished` (it has a value), `reason`, `stderr`, `seconds`,
        and `says(pattern)`, which searches its error and its prints. If the probe raised, `error_kind` may be "device",
        "library", "memory" or "refusal".

        On the book's emulator, an outcome's `activity` has these:

        - `on_amd`, the calls by operator and library, and `on_cpu`, those that the CPU ran, by operator.
        - `kernels`: up to 64 distinct launches, each with `name`, `grid` in workgroups, `block` and `launches`.
        - `tallest`: the launch with the most workgroups along one axis. On gfx12, its `id_reads` are the instructions
          that read a workgroup's position.
        - `lacks`: what the emulator could not do.
        """
        link = BorrowedLink(self._relay) if self._relay and preload == SHARED_PRELOAD and not environment else None
        return Stack(
            self._python,
            self.device,
            preload=preload,
            environment=environment,
            timeout=self._timeout,
            evidence=self.facts.evidence,
            link=link,
            on_outcome=self._note,
        )

    def may_reset_gpu(self, stack: Stack, allow_gpu_reset: bool) -> Stack:
        """The stack for probes that can crash a GPU, and with it the screen. On a real GPU they wait to be allowed."""
        if allow_gpu_reset or self.device == "cpu" or self.emulated:
            return stack
        return stack.withheld("this may reset the GPU, and close the desktop on it. Pass -p allow_gpu_reset=true")

    def timed_stack(self, *preload: str) -> Stack:
        """The stack for probes that measure time. On an emulator they are skipped before they do any work."""
        stack = self.stack(*preload)
        return stack.withheld(slowdown.NO_TIMING) if self.emulated else stack

    def twin(
        self,
        target: str,
        *,
        rocm: str | None = None,
        modules: tuple[str, ...] = SHARED_PRELOAD,
        environment: dict[str, str] | None = None,
    ) -> Stack | None:
        """The same emulator with another card, or another ROCm, to show beside this one. None on any other stack."""
        if not (command := with_target(self._python or "", target, rocm)):
            return None
        return Stack(
            command, "cuda:0", preload=modules, environment=environment, timeout=self._timeout, evidence="emulated"
        )

    def can_become(self, target: str) -> bool:
        """Whether this is the book's emulator, which can be started as any of its cards."""
        return with_target(self._python or "", target, DEFAULT_RELEASE) is not None

    def launch_bench(self, target: str, large_downloads: bool) -> Stack:
        """The emulator with this card, for probes that list launches. Its outcomes are `artifact` evidence.

        An emulated run lends it its own ROCm. Any other run starts it only with `large_downloads`.

        `list_launches` executes no kernel, so any size will do. MIOpen then times its solvers with made-up times, so
        give it a cache of its own and ignore which solver wins.
        """
        idle = Stack(evidence="artifact").withheld
        try:
            if self.facts.emulator and self.facts.emulator.name == "casebook":
                if not (command := with_target(self._python or "", target)):
                    return idle(f"this emulated stack cannot be started as a {target}")
            elif large_downloads:
                prepare(target, None, self.emulator_libraries)
                command = python_command(target, None)
            else:
                return idle(
                    "AMD's libraries are a large download. Pass -p large_downloads=true, or --emulate " + target
                )
        except CasebookError as error:
            return idle(str(error).rstrip("."))
        return Stack(command, "cuda:0", timeout=self._timeout, evidence="artifact")

    def debian_program(self, group: str, name: str) -> str:
        """The path of a program in a group of Debian's packages that is pinned for the emulator. Raises Unavailable.

        scripts/pin_debian.py pins the groups.
        """
        part = parts_of(group)[group]
        part.unpack()
        return str(next(path for path in part.root.rglob(name) if path.is_file()))

    def workbench(self, *preload: str) -> Stack:
        """The book's own Python, for examining ROCm software without a GPU. Its outcomes are `artifact` evidence."""
        return Stack(preload=preload, timeout=self._timeout, evidence="artifact")

    def probe_both_sides(self, edge: Edge, expected: int) -> dict[str, Outcome]:
        """On the emulator: each side of an edge, and past it on a card of the other generation.

        Where the search found no edge, `expected` stands for the last good size.
        """
        if not (self.emulated and edge.probe_at):
            return {}
        here, tried = self.facts.arch or "", {it.point[edge.axis]: it.outcome for it in edge.trials.attempts}
        past = (edge.last_good or min(expected, max(*tried, 2) - 1)) + 1
        outcomes = {f"{here}, {edge.axis} {n:,}": tried.get(n) or edge.probe_at(n, None) for n in (past - 1, past)}
        # Only the card may change, though torch prefers another library on gfx11.
        used = {library for it in outcomes.values() if it.activity for library in it.activity.libraries}
        environment = {"TORCH_BLAS_PREFER_HIPBLASLT": "1"} if "hipBLASLt" in used else {}
        if twin := self.twin(other := "gfx1100" if here.startswith("gfx12") else "gfx1201", environment=environment):
            with twin:
                outcomes[f"{other}, {edge.axis} {past:,}"] = edge.probe_at(past, twin)
        return outcomes

    def _note(self, outcome: Outcome) -> None:
        if outcome.evidence == self.facts.evidence:
            earlier = [] if self._latest_recorded else self._latest
            kept = outcome if outcome.is_timed else replace(outcome, value=None)
            self._latest, self._latest_recorded = [*earlier, kept], False
