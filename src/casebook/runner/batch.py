"""All the runs of one `casebook run`: each plan on each stack, and the ledger of what they checked."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from casebook.cases import Case
from casebook.cases.parameters import Parameters
from casebook.faults.known import affects
from casebook.faults.ledger import Entry, Ledger
from casebook.problems import CasebookError
from casebook.runner.entries import case_entries
from casebook.runner.plans import Plan, run_plans
from casebook.runner.request import RunRequest
from casebook.runs.records import CaseRecord
from casebook.runs.store import Run
from casebook.stack.named import NamedStack


@dataclass(frozen=True)
class SweepRow:
    """One case at one point of a sweep."""

    parameters: Parameters  # those that the sweep varies
    stack: str | None
    case: str
    verdict: str
    reason: str
    run: str


@dataclass(frozen=True)
class Batch:
    request: RunRequest
    stacks: list[NamedStack]
    plans: list[Plan]
    done: list[tuple[Plan, Run]]
    obstacles: list[Entry]  # stacks and jobs that left no result
    left_out: list[str]  # cases that are not declared for the emulator

    @property
    def runs(self) -> list[Run]:
        return [run for _, run in self.done]

    @property
    def not_named(self) -> list[str]:
        return [name for name in self.plans[0].waiting if not any(name in stack.cases for stack in self.stacks)]

    @cached_property
    def ledger(self) -> Ledger:
        entries = [*self.obstacles]
        for stack in self.stacks:
            for plan in self.plans:
                run = next((run for it, run in self.done if it is plan and run.header.name == stack.name), None)
                where = " ".join(filter(None, [stack.name, *plan.point]))
                named = bool(self.request.names or stack.cases)
                own = run_entries(plan.cases_for(stack), run, named, is_explained=bool(self.obstacles))
                entries += [replace(it, subject=f"{it.subject} ({where})") if where else it for it in own]
        return Ledger(entries)

    @property
    def sweep_rows(self) -> list[SweepRow]:
        return [_sweep_row(plan, run, record) for plan, run in self.done for record in run.cases.values()]

    def as_json(self, fault_files: list[Path]) -> dict[str, object]:
        documents = [run.as_json() for run in self.runs]
        findings = [finding for document in documents for finding in document["findings"]]
        is_matrix = self.request.stacks_file or self.request.sweeps or not documents
        return {
            **({"format": 1, "stack": None, "findings": findings, "runs": documents} if is_matrix else documents[0]),
            "problems": self.ledger.problems,
            "left_out": self.left_out,
            "not_named": self.not_named,
            "fault_files": list(map(str, fault_files)),
            **({"sweep": list(map(asdict, self.sweep_rows))} if self.request.sweeps else {}),
            **self.ledger.as_json(),
        }


def _sweep_row(plan: Plan, run: Run, record: CaseRecord) -> SweepRow:
    names = [pair.partition("=")[0] for pair in plan.point]
    varied = {name: record.parameters[name] for name in names if name in record.parameters}
    telling = [it for it in record.findings if it.shows_fault or (it.tests_stack and it.verdict == record.verdict)]
    verdict = record.verdict or "no check of the stack"
    reason = f"{telling[0].check}: {telling[0].reason}" if telling else ""
    return SweepRow(varied, run.header.name, record.case, verdict, reason, str(run.folder))


def run_entries(cases: list[Case], run: Run | None, named: bool, is_explained: bool = False) -> list[Entry]:
    """The entries of a run. A case needs its main verdict if it was named, affects this stack, or no other has one.

    `is_explained` is whether another entry already says why some cases were never run.
    """
    any_verdict = run and any(it.tests_stack and (it.verdict == "clean" or it.shows_fault) for it in run.findings)
    entries = []
    for case in cases:
        if run and case.name in run.cases:
            needs_verdict = named or not any_verdict or affects(case, run.stack)
            entries += case_entries(case, run.cases[case.name], run.stack, needs_verdict)
        else:
            entries.append(
                Entry(case.name, "its main check", reason=f"{case.name} was never run.", counts=not is_explained)
            )
    return entries


def run_batch(request: RunRequest) -> Batch:
    """Runs and stores what was asked for."""
    stacks, plans = request.resolve()
    left_out = sorted({name for stack in stacks for name in plans[0].left_out(stack)})
    if not (stacks := [stack for stack in stacks if plans[0].cases_for(stack)]):
        if request.stacks_file:
            raise CasebookError(f"No stack of {request.stacks_file} lists these cases.")
        raise CasebookError(f"Not declared for the emulator: {', '.join(left_out)}. So it has nothing to run.")
    if request.slurm:
        from casebook.runner.cluster import run_on_slurm

        done, problems = run_on_slurm(stacks, plans)
        return Batch(request, stacks, plans, done, [Entry("Slurm", "a job", reason=it) for it in problems], left_out)
    done, obstacles = [], []
    for stack in stacks:
        try:
            done += zip(plans, run_plans(stack, plans), strict=True)
        except CasebookError as error:
            if not request.stacks_file:
                raise
            # One missing image must not cost the other stacks.
            obstacles.append(Entry(str(stack.name), "it starts", reason=f"{stack.name}: {error}"))
    return Batch(request, stacks, plans, done, obstacles, left_out)
