"""Runs gathered by stack, and what they show of each case on each AMD target."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from casebook.cases import Case
from casebook.cases.history import ROCM, ReleaseHistory
from casebook.cases.standing import Basis, Observation
from casebook.problems import CasebookError
from casebook.runs.displacement import left_standing, says_more
from casebook.runs.records import EMULATED, CaseRecord, Finding, Header, StackFacts, add_up
from casebook.runs.shipped import usual_results
from casebook.runs.store import Run, load_run, read_json, stack_slug

Observations = dict[tuple[str, str], list[Observation]]  # by case and target


@dataclass(frozen=True)
class CaseResult:
    """One case on one stack."""

    run: Run
    record: CaseRecord
    stack_id: str
    stale: bool

    def with_only(self, findings: list[Finding]) -> "CaseResult":
        return replace(self, record=self.record.model_copy(update={"findings": findings}))

    @property
    def link(self) -> str:
        return f"../stacks/{self.stack_id}.html#{self.record.case}"

    @property
    def partial(self) -> bool:
        """Clean, but some of its checks were skipped."""
        checks = [found for found in self.record.findings if found.tests_stack]
        return self.record.verdict == "clean" and any(found.verdict == "skipped" for found in checks)

    @property
    def ran_on_amd(self) -> list[str]:
        """The operators that AMD's kernels ran, where the emulator counted them."""
        operators = add_up(found.operators for found in self.record.findings)
        return sorted(operators.on_amd) if operators else []


@dataclass
class KnownStack:
    id: str
    facts: StackFacts
    runs: list[Run] = field(default_factory=list)
    every_result: list[CaseResult] = field(default_factory=list)  # oldest first
    results: dict[str, CaseResult] = field(default_factory=dict)  # the newest of each case, unless an older says more
    others: dict[str, list[CaseResult]] = field(default_factory=dict)  # other runs' verdicts that nothing has replaced

    @property
    def control_label(self) -> str:
        """The label with torch and a date, since two controls can differ only in a package that it leaves out."""
        torch = f", torch {version}" if (version := self.facts.packages.get("torch")) else ""
        return f"{self.facts.label}{torch}, {self.runs[-1].header.started.date()}"

    def add(self, new: CaseResult) -> None:
        """Take in a result that is newer than all so far."""
        case, on_card = new.record.case, self.facts.is_amd_hardware
        self.every_result.append(new)
        old = self.results.setdefault(case, new)
        if old is new:
            return
        if not says_more(old.record, new.record, on_card):
            self.results[case] = new
        earlier = [*self.others.get(case, []), *([old] if self.results[case] is new else [])]
        others = [it.with_only(left_standing(it.record, new.record, on_card)) for it in earlier]
        if self.results[case] is old:
            others.append(new.with_only(left_standing(new.record, old.record, keep_disagreement=True)))
        self.others[case] = [result for result in others if result.record.findings]

    def current_results(self, case: str) -> list[CaseResult]:
        """The result that speaks for this stack, and then what other runs add to it."""
        return [self.results[case], *self.others.get(case, [])]


def gather(cases: list[Case], runs: list[Run]) -> list[KnownStack]:
    """Group runs, which come oldest first, by their stack. The newest stack comes first."""
    by_name = {case.name: case for case in cases}
    stacks: dict[str, KnownStack] = {}
    # A local run and its published copy are one run.
    for run in {(run.header.model_dump_json(), *run.cases): run for run in runs}.values():
        identity = f"{run.header.name} {run.stack.model_dump_json()}".encode()
        name = f"{stack_slug(run.stack)}-{hashlib.sha256(identity).hexdigest()[:8]}"
        stack = stacks[name] = stacks.pop(name, KnownStack(name, run.stack))
        stack.runs.append(run)
        for case, record in run.cases.items():
            stack.add(CaseResult(run, record, name, case in by_name and record.is_stale(by_name[case])))
    return list(stacks.values())[::-1]


def observations_on(stacks: Iterable[KnownStack]) -> Observations:
    stacks = list(stacks)
    found = _from_release_searches(stacks)
    for stack in stacks:
        facts = stack.facts
        # A card that only posed as the target says nothing of the real one.
        if facts.is_control or facts.override or not facts.arch:
            continue
        for case, result in stack.results.items():
            verdict = "reproduced" if _shown_in_its_libraries(result) else result.record.verdict
            # A fault stays a fault, but a pass may come from a check that was later found wanting.
            if verdict == "reproduced" or (verdict == "clean" and not result.partial and not result.stale):
                ran = f" in {', '.join(result.ran_on_amd)}" if verdict == "clean" and result.ran_on_amd else ""
                seen = Observation(
                    basis="emulated" if facts.emulator else "measured",
                    reproduced=verdict == "reproduced",
                    rocm=facts.rocm,
                    packages=facts.packages,
                    summary=f"{facts.label}: {verdict}{ran}.",
                    system=facts.system,
                )
                found[case, facts.arch].append(seen)
    return dict(found)


def _shown_in_its_libraries(result: CaseResult) -> bool:
    """Whether an emulated stack's own ROCm showed the fault with no kernel run, in a check named for its target."""
    facts = result.run.stack
    return bool(facts.emulator) and any(
        (found.evidence, found.verdict) == ("artifact", "reproduced") and facts.arch in found.check.split()
        for found in result.record.findings
    )


def _from_release_searches(stacks: list[KnownStack]) -> Observations:
    """An observation for each release and card that a search had an answer for. Searches of one package are joined."""
    histories: dict[tuple[str, Basis, str, str], ReleaseHistory] = {}
    for stack in (it for it in stacks if not it.facts.is_control and not it.facts.override):
        results = [result for case in stack.results for result in stack.current_results(case)]
        for finding in (found for result in results if not result.stale for found in result.record.findings):
            for history in finding.releases or []:
                basis: Basis = "emulated" if stack.facts.emulator else "measured"
                key = finding.case, basis, history.package, history.arch
                histories[key] = history.joined_with(histories.get(key, history))
    observations: Observations = defaultdict(list)
    for (case, basis, package, arch), history in histories.items():
        for release, failed in history.answers.items():
            rocm, packages = (release, {}) if package == ROCM else (None, {package: release})
            where = f"{EMULATED} ({arch})" if basis == "emulated" else arch
            summary = f"{where}, with {history.title} {release}: {'reproduced' if failed else 'clean'}."
            observations[case, arch].append(Observation(basis, failed, rocm, packages, summary, history=history))
    return observations


def _has_release_search(run: Path) -> bool:
    return any(b'"releases":' in record.read_bytes() for record in run.glob("cases/*.json") if record.is_file())


def read_observations(cases: list[Case], targets: Collection[str], results: list[Path] | None = None) -> Observations:
    """What the book's runs, or those in `results`, show on these targets. A damaged run is left out."""
    runs = []
    with contextlib.suppress(OSError):  # a wheel's runs are unpacked into a cache, which may be read-only
        for folder in (usual_results() if results is None else results) if targets else []:
            for header in sorted(folder.glob("[!.]*/run.json")):
                with contextlib.suppress(CasebookError, OSError, ValueError):
                    if header.parent.is_symlink():
                        continue
                    # The header comes first, as few of the runs are of these targets. An emulator may try others too.
                    stack = Header.model_validate(read_json(header)).stack
                    if stack.arch in targets or (stack.emulator and _has_release_search(header.parent)):
                        runs.append(load_run(header.parent))
    return observations_on(gather(cases, sorted(runs, key=lambda run: run.header.started)))
