"""What a notebook works with: its stacks, what it shows, and the findings that it records."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from casebook.cases import Case, find_case
from casebook.cases.parameters import STACK_PARAMETERS, check_value, declared_parameters
from casebook.chapter.context import RunContext
from casebook.chapter.display import ChapterDisplay, show, show_download, show_finding
from casebook.chapter.releases import Releases, ReleaseSearch, search_releases
from casebook.chapter.stacks import ChapterStacks
from casebook.chapter.workarounds import try_one
from casebook.faults.reproducer import make_reproducer
from casebook.faults.ruling import Measurements, Ruling, rule_on, rule_on_claim
from casebook.faults.trials import Edge, Repeats, Signature, find_edge, is_wrong
from casebook.figures.numbers import plain_numbers
from casebook.runs import exhibits
from casebook.runs.records import INCIDENTAL, Evidence, Finding, Operators, Verdict, add_up
from casebook.stack import Outcome, Probe, Stack, inspect_stack
from casebook.stack.environments import Pins
from casebook.stack.helper_modules import use_helpers_in
from casebook.stack.named import NamedStack


def open_case(name: str, parameters: Mapping[str, Any]) -> "Chapter":
    """Check the notebook's parameters (pass `globals()`), find its stack and show the answer box."""
    context = RunContext.from_environment()
    case = find_case(context.notebook if context else f"{name}.py" if Path(f"{name}.py").exists() else name)
    use_helpers_in(case.notebook.parent)
    declared = declared_parameters(case)
    for parameter, default in declared.items():
        check_value(case, parameter, parameters.get(parameter, default), default)
    python = context.python if context else _python_named_by(parameters, case)
    found = context.stack if context else inspect_stack(python, parameters.get("device", "auto"))
    chapter = Chapter(case, python, found, parameters.get("timeout", 120), context.relay if context else None)
    chapter.journal = Path(context.journal) if context and context.journal else None
    changed = {name for name, default in declared.items() if parameters.get(name, default) != default}
    is_hurried = parameters.get("timeout", 120) < declared.get("timeout", 120)
    chapter.time_suffices = not is_hurried and changed <= {*INCIDENTAL, *STACK_PARAMETERS, "seed"}
    answers = {"Symptom": case.symptom, "Affected": case.affected, "Fixed in": case.fixed_in}
    answers |= {"Workaround": case.workaround, "This run": chapter.facts.label}
    show(exhibits.NotebookOnly(), "\n>\n".join(f"> **{label}.** {text}" for label, text in answers.items() if text))
    return chapter


def _python_named_by(parameters: Mapping[str, Any], case: Case) -> str | None:
    """The stack's command, in a notebook that Jupyter or papermill runs by itself."""
    stack = NamedStack(name=None, **{name: parameters[name] for name in STACK_PARAMETERS if parameters.get(name)})
    return stack.checked(flag="").prepared_python(case.emulator.libraries if case.emulator else [])


class Chapter(ChapterStacks, ChapterDisplay):
    """What `open_case` returns: it starts stacks, shows results and records findings.

    `facts` describes the stack: its `vendor`, `device`, `arch`, `rocm` and `packages`. `gpus` counts its GPUs, and
    `emulated` says whether they are an emulator's.

    Each call that shows something takes its label of evidence from its outcomes, or from `evidence=`. `lead=True` marks
    the fault's picture. The first such picture counts, but a real one goes before a planted one or a drawing. If the
    chapter's run has none, the next best run's is taken.
    """

    journal: Path | None = None  # a file for a long notebook's progress
    time_suffices = False  # whether the work and its time limit are as the case declares them, so a time-out is a hang

    @property
    def notebook(self) -> Path:
        return self._case.notebook

    def record(
        self,
        check: str,
        result: Outcome | Edge | Repeats,
        *,
        signature: Signature = is_wrong,
        out_of_reach: str = "",
        blames_stack: bool | None = None,
        control: Outcome | None = None,
        **measurements: Any,
    ) -> None:
        """Record the verdict that an outcome, an edge or a repeat earns.

        A failed outcome is first run again in a fresh process. `signature` says whether it is this fault. Any other
        failure is inconclusive, and may still count against the stack. `out_of_reach` says why a pass would prove
        nothing, and makes one inconclusive. `blames_stack=False` marks the caller's mistake. Other keywords are stored
        as measurements.

        On an emulator, each of these is inconclusive:

        - Any result, if the emulator lacked something, the probe timed out, the result rests on a time, or no AMD
          kernel ran. A fault that keeps every kernel from running, as a compiler's does, returns `"before_any_kernel":
          True`.
        - A pass, if none of the case's `[hunt]` operators ran on AMD's kernels, one library stood in for another, the
          case sets `beyond_emulators`, or it comes from `repeat`.
        - A fault, unless a control is right on AMD's kernels. A search's control is its last good value. For a single
          outcome, pass another as `control`.
        - A crash, unless it is a kernel's memory access fault.
        """
        ruling = rule_on(result, signature, [control] if control else [], self._case)
        if ruling.verdict == "clean" and out_of_reach:
            measurements["passed"] = True  # lets `compare` see a later failure at the same sizes
            ruling = ruling.doubted(out_of_reach)
        if ruling.cause == "time-out" and result.evidence == "device" and self.time_suffices:
            ruling = replace(ruling, cause="hang")
        outcomes = [result] if isinstance(result, Outcome) else result.outcomes
        self._record(check, result.evidence, ruling, blames_stack, measurements, outcomes)

    def search(
        self,
        check: str,
        probe: Probe,
        axis: str,
        values: Sequence[Any],
        /,
        *,
        out_of_reach: str = "",
        lead: bool = False,
        **options: Any,
    ) -> Edge:
        """Run `find_edge` with these options, show the search and record it.

        The search scans `values`, bisects the first edge from good to bad, and confirms both sides in fresh processes.
        If a confirmation disagrees, it measures the fault's rate and bisects again with more tries. The options are
        `on` (the stack), `signature`, `scan=False` to start at the two ends, and `repeats`; other keywords go to the
        probe. The edge has `last_good`, `first_bad` and `by_value`.
        """
        edge = find_edge(probe, axis, values, **options)
        self.show_search(edge, lead=lead)
        self.record(check, edge, out_of_reach=out_of_reach)
        return edge

    def releases(
        self,
        package: str,
        listed: Mapping[str, Pins] | Sequence[str],
        *preload: str,
        large_downloads: bool,
        newer: str = "",
        rocm: str | None = None,
    ) -> Releases:
        """The releases of a package, or of "rocm", and one more that the user may name.

        On the emulator, `rocm` takes the place of the stack's own. An empty one is whichever a release was built for.

        `listed` is `{release: {"name==version": [SHA-256, ...]}}`, which scripts/pin_wheels.py fills in. For "rocm" it
        lists the emulator's releases. They wait for `large_downloads`. `newer` is always fetched, unpinned, from pip's
        index or PIP_FIND_LINKS; for ROCm it names an installed one's folder.

        pip installs each release into its own folder in the cache, so the stack must be on this machine. A control run
        tries none, and only the emulator can change its ROCm. The result's `stack(release, card="")` is the stack with
        that release, and its `close()` ends them all.
        """
        return Releases(self, package, listed, preload, newer, rocm, large_downloads)

    def search_releases(
        self,
        check: str,
        probe: Probe,
        releases: Releases,
        /,
        *,
        cards: Sequence[str] = (),
        signature: Signature = is_wrong,
        control: Outcome | None = None,
        lead: bool = False,
        **fixed: Any,
    ) -> ReleaseSearch:
        """Try each release on the stack's card, and on an emulator on `cards` too. Draw that, and record it.

        The result has `outcomes[card][release]`, and `histories` with `came_in` and `fixed_in`. On an emulator, any
        right release is a control for the others.
        """
        found = search_releases(probe, releases, cards, signature, control, self._case, fixed)
        evidence, histories = self.facts.evidence, found.histories
        if histories:
            self.show_releases(histories, evidence, lead=lead)
        operators = _operators_of([outcome for row in found.outcomes.values() for outcome in row.values()])
        self.record_ruling(
            check, evidence, found.ruling, blames_stack=False, operators=operators, releases=histories or None
        )
        return found

    def try_workarounds(
        self, probe: Probe, workarounds: Mapping[str, Mapping[str, Any]], caption: str, /, *, on: Stack, **fixed: Any
    ) -> dict[str, Outcome]:
        """Run `probe` once for each `{name: the arguments that it changes}`, and show and return the outcomes.

        A key of the changes is one of these:

        - A parameter of the probe, with its value.
        - The name of a function of the notebook, with a replacement that does not call it. `functools.partial` can fix
          the replacement's keywords.
        - `"fresh": True`, for a worker of its own, as a changed setting needs.
        - `"before": function`, to call `function(device)` first. If that returns a reason, the workaround is skipped.
        """
        tried = {name: try_one(probe, on, {**fixed, **changes}) for name, changes in workarounds.items()}
        self.table([{"workaround": name, "result": outcome} for name, outcome in tried.items()], caption)
        return _QuietOutcomes(tried)

    def conclude(
        self,
        check: str,
        evidence: Evidence,
        verdict: Verdict,
        reason: str,
        *,
        control: Outcome | None = None,
        **measurements: Any,
    ) -> None:
        """Record a verdict that the notebook worked out itself. On an emulator the latest probes must bear it out.

        Those are the probes since the last finding, and they are held to the rules of `record`.
        """
        evidence = self._own(evidence) or evidence
        outcomes = self._latest if evidence == self.facts.evidence else []
        ruling = rule_on_claim(verdict, reason, evidence, outcomes, [control] if control else [], self._case)
        self._record(check, evidence, ruling, None, measurements, outcomes)

    def reproducer(self, probe: Probe, *calls: dict[str, Any], name: str = "") -> str:
        """Offer `probe` as a stand-alone script that calls it with each set of arguments, and return the script.

        The script exits with 1 on a fault, and with 2 if it lacks a package, memory or a GPU. The argument `cpu` runs
        it on the CPU. It cannot carry `check_operator`.
        """
        filename = f"reproduce_{name or self._case.name}.py".replace("-", "_")
        script = make_reproducer(self._case, filename, probe, list(calls) or [{}])
        show_download(filename, script.source, script)
        return _Quiet(script.source)

    def record_ruling(self, check: str, evidence: Evidence, ruling: Ruling, **fields: Any) -> Finding:
        """Store a ruling as a finding, with these further fields."""
        if evidence in ("device", "emulated"):
            if evidence != self.facts.evidence:
                raise ValueError(f"A run on {self.facts.label} cannot record {evidence} evidence.")
            self._latest_recorded = True
        # NumPy's numbers become Python's, and those that JSON lacks become text.
        numbers = json.dumps(ruling.measurements, default=lambda value: value.tolist())
        finding = Finding(
            case=self._case.name,
            check=check,
            evidence=evidence,
            verdict=ruling.verdict,
            reason=plain_numbers(ruling.reason)[:3000],
            cause=ruling.cause,
            boundary=ruling.boundary,
            measurements=json.loads(numbers, parse_constant=str),
            **fields,
        )
        show_finding(finding)
        return finding

    def _record(
        self,
        check: str,
        evidence: Evidence,
        ruling: Ruling,
        blames_stack: bool | None,
        measurements: Measurements,
        outcomes: list[Outcome],
    ) -> None:
        self.record_ruling(
            check,
            evidence,
            replace(ruling, measurements=ruling.measurements | measurements),
            blames_stack=self._case.kind != "mistake" if blames_stack is None else blames_stack,
            operators=_operators_of(outcomes) if evidence == "emulated" else None,
        )


def _operators_of(outcomes: list[Outcome]) -> Operators | None:
    """Only the bridge counts operators. There are none where a program launches its own kernels, as TensorFlow does."""
    activities = [outcome.activity for outcome in outcomes if outcome.activity]
    is_uncounted = any(it.kernels for it in activities) and not any(it.on_amd for it in activities)
    return None if is_uncounted else add_up(activities)


class _Quiet(str):
    """A string that a notebook does not echo when it ends a cell."""

    def _ipython_display_(self) -> None:
        pass


class _QuietOutcomes(dict[str, Outcome]):
    def _ipython_display_(self) -> None:
        pass
