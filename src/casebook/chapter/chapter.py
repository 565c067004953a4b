"""What a notebook works with: its stacks, and one call each to show something or to record a finding."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from IPython.display import display

from casebook import figures
from casebook.cases import Case, find_case
from casebook.cases.parameters import check_value, declared_parameters
from casebook.chapter import launches
from casebook.chapter.context import RunContext
from casebook.chapter.workarounds import try_one
from casebook.emulator.launcher import prepare, python_command, with_target
from casebook.faults.checks import (
    Edge,
    Map,
    Measurements,
    Repeats,
    Ruling,
    Signature,
    failures_among,
    find_edge,
    is_wrong,
    rule_on,
    shows_fault,
)
from casebook.faults.reproducer import make_reproducer
from casebook.faults.safeguards import (
    NO_TIMING,
    doubt_about_fault,
    doubt_about_pass,
    doubt_about_times,
    doubt_about_work,
)
from casebook.figures import diagrams, maps, short_name, speeds
from casebook.figures.numbers import number_text, plain_numbers
from casebook.problems import CasebookError
from casebook.runs import exhibits
from casebook.runs.records import EMULATED, Evidence, Finding, Operators, StackFacts, Verdict, add_up
from casebook.runs.surveyed import Surveyed
from casebook.stack import Inspection, Outcome, Probe, Stack, inspect_stack
from casebook.stack.helper_modules import use_helpers_in
from casebook.stack.relay import SHARED_PRELOAD, BorrowedLink, Ticket
from casebook.worker import slowdown


def open_case(name: str, parameters: Mapping[str, Any]) -> "Chapter":
    """Check the notebook's parameters (pass `globals()`), find its stack and show the answer box."""
    context = RunContext.from_environment()
    case = find_case(context.notebook if context else f"{name}.py" if Path(f"{name}.py").exists() else name)
    use_helpers_in(case.notebook.parent)
    for parameter, default in declared_parameters(case).items():
        check_value(case, parameter, parameters.get(parameter, default), default)
    python = (context and context.python) or parameters.get("python") or None
    found = context.stack if context else inspect_stack(python, parameters.get("device", "auto"))
    chapter = Chapter(case, python, found, parameters.get("timeout", 120), context.relay if context else None)
    chapter.journal = Path(context.journal) if context and context.journal else None
    answers = {"Symptom": case.symptom, "Affected": case.affected, "Fixed in": case.fixed_in}
    answers |= {"Workaround": case.workaround, "This run": chapter.facts.label}
    _show(exhibits.NotebookOnly(), "\n>\n".join(f"> **{label}.** {text}" for label, text in answers.items() if text))
    return chapter


class Chapter:
    def __init__(self, case: Case, python: str | None, found: Inspection, timeout: float, relay: Ticket | None) -> None:
        self.facts = StackFacts(**found.facts)
        self.device, self.gpus = found.devices[0], found.gpus
        self.emulated = self.facts.emulator is not None
        self.notebook = case.notebook
        self.journal: Path | None = None
        self._latest: list[Outcome] = []  # the emulated probes on which a notebook's own conclusion would rest
        self._latest_recorded = False
        self._case, self._python, self._timeout, self._relay = case, python, timeout, relay

    def stack(self, *preload: str, environment: dict[str, str] | None = None) -> Stack:
        """The stack under test, with these modules imported once for all its workers."""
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

    def twin(self, target: str) -> Stack | None:
        """The same emulator and ROCm with another card, to show beside this one. None on any other stack."""
        command = with_target(self._python or "", target)
        return Stack(command, "cuda:0", timeout=self._timeout, evidence="emulated") if command else None

    def launch_bench(self, target: str, large_downloads: bool) -> Stack:
        """The emulator with this card, for probes that list launches. Its outcomes are `artifact` evidence.

        An emulated run lends it its own ROCm. Any other run starts it only with `large_downloads`.
        """
        idle = Stack(evidence="artifact").withheld
        try:
            if self.facts.emulator and self.facts.emulator.name == "casebook":
                if not (command := with_target(self._python or "", target)):
                    return idle(f"this emulated stack cannot be started as a {target}")
            elif large_downloads:
                prepare(target, None, self._case.emulator.libraries if self._case.emulator else [])
                command = python_command(target, None)
            else:
                return idle(
                    "AMD's libraries are a large download. Pass -p large_downloads=true, or --emulate " + target
                )
        except CasebookError as error:
            return idle(str(error).rstrip("."))
        return Stack(command, "cuda:0", timeout=self._timeout, evidence="artifact")

    def workbench(self, *preload: str) -> Stack:
        """The book's own Python, for examining ROCm software without a GPU. Its outcomes are `artifact` evidence."""
        return Stack(preload=preload, timeout=self._timeout, evidence="artifact")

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
        """Record the verdict that a result earns. `out_of_reach` says why a pass would prove nothing, if so.

        On an emulator a fault counts only beside a `control` that is right. A search has its own.
        """
        ruling = rule_on(result, signature) if isinstance(result, Outcome) else result.ruling()
        outcomes = [result] if isinstance(result, Outcome) else result.outcomes
        if result.evidence == "emulated":
            ruling = ruling.doubted(self._doubt(ruling.verdict, result, outcomes, control))
        if ruling.verdict == "clean" and out_of_reach:
            measurements["passed"] = True  # lets `compare` see a later failure at the same sizes
            ruling = ruling.doubted(out_of_reach)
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
        """Run `find_edge` with these options, show the search and record it."""
        edge = find_edge(probe, axis, values, **options)
        self.show_search(edge, lead=lead)
        self.record(check, edge, out_of_reach=out_of_reach)
        return edge

    def try_workarounds(
        self, probe: Probe, workarounds: Mapping[str, Mapping[str, Any]], caption: str, /, *, on: Stack, **fixed: Any
    ) -> dict[str, Outcome]:
        """Run `probe` once for each `{name: the arguments that it changes}`, and show and return the outcomes."""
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
        """Record a verdict that the notebook worked out itself. On an emulator the latest probes must bear it out."""
        ruling, outcomes = Ruling(verdict, reason), self._latest
        if self._own(evidence) == "emulated" and verdict in ("clean", "reproduced"):
            ruling = ruling.doubted(doubt_about_work(verdict == "clean", outcomes, control, self._case))
        self._record(check, self._own(evidence) or evidence, ruling, None, measurements, outcomes)

    def record_pass(self, check: str, ruling: Ruling, surveyed: Surveyed, operators: Operators | None) -> Finding:
        """For the survey, which holds an emulator's results to the rules itself."""
        finding = Finding(
            case=self._case.name,
            check=check,
            evidence=self.facts.evidence,
            verdict=ruling.verdict,
            reason=plain_numbers(ruling.reason)[:3000],
            boundary=ruling.boundary,
            operators=operators,
            survey=surveyed,
        )
        _show_finding(finding)
        return finding

    def offer(self, files: Mapping[str, str]) -> None:
        """Downloads, for a reader in JupyterLab."""
        for name, text in files.items():
            _show_download(name, text, exhibits.NotebookOnly())

    def say(self, text: str, *, evidence: Evidence | None = None) -> None:
        """Show a sentence that was computed, as one with a number in it must be."""
        text, evidence = plain_numbers(text), self._own(evidence)
        _show(exhibits.Sentence(text=text, evidence=evidence), _labelled(text, evidence))

    def table(self, rows: Iterable[Mapping[str, Any]], caption: str, *, evidence: Evidence | None = None) -> None:
        """Show rows of `{column: value}`. An outcome shows as its status and reason."""
        rows, caption = list(rows), plain_numbers(caption)
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[plain_numbers(_cell(row.get(column))) for column in columns] for row in rows]
        evidence = self._own(evidence) or _evidence_of(value for row in rows for value in row.values())
        lines = [columns, ["---"] * len(columns), *cells]
        grid = "\n".join(
            "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in line) + " |" for line in lines
        )
        table = exhibits.Table(caption=caption, columns=columns, rows=cells, evidence=evidence)
        _show(table, f"{_labelled(caption, evidence)}\n\n{grid}")

    def figure(
        self,
        draw: Callable[..., Any],
        *inputs: Any,
        caption: str,
        alt: str = "",
        evidence: Evidence | None = None,
        lead: bool = False,
    ) -> None:
        """Show `draw(*inputs)`. An outcome is passed as its value; if it has none, its reason is shown instead.

        `lead` marks it as the fault's picture. The book opens the chapter with the first such picture.
        """
        caption, alt = plain_numbers(caption), plain_numbers(alt or f"A chart. {caption}")
        evidence = self._own(evidence) or _evidence_of(inputs)
        for outcome in inputs:
            if isinstance(outcome, Outcome) and not outcome.finished:
                self.say(f"No figure here: {outcome.reason}.", evidence=evidence)
                return
        drawn = draw(*(value.value if isinstance(value, Outcome) else value for value in inputs))
        figure = exhibits.Figure(caption=caption, alt=alt, evidence=evidence, lead=bool(lead))
        metadata = {exhibits.METADATA_KEY: figure.model_dump()}
        png = base64.b64encode(figures.as_png(drawn)).decode()
        display({"image/png": png, "text/plain": alt}, metadata=metadata, raw=True)
        _show(exhibits.NotebookOnly(), _labelled(caption, evidence))

    def diagram(
        self,
        caption: str,
        *steps: diagrams.Step,
        right: Sequence[diagrams.Step] = (),
        wrong: Sequence[diagrams.Step] = (),
        lead: bool = False,
    ) -> None:
        """Draw a cause: `steps` in order, and then the `right` way beside the `wrong` one."""
        alt = diagrams.describe_cause(steps, right, wrong)
        self.figure(diagrams.draw_cause, steps, right, wrong, caption=caption, alt=alt, lead=lead)

    def show_diff(self, outcome: Outcome, subject: str, *, lead: bool = False) -> None:
        """Show an outcome's "picture", "reference" and "difference" side by side. Only a wrong one can `lead`."""
        alt = f"Three panels for {subject}: the result, the reference and their difference. {_sentence(outcome.reason)}"
        caption = f"{_sentence(subject)} {_sentence(outcome.reason)}"
        self.figure(figures.draw_diff, outcome, caption=caption, alt=alt, lead=lead and is_wrong(outcome))

    def show_search(self, edge: Edge, *, lead: bool = False) -> None:
        """Show each probe of a search. One that met no fault is a sentence."""
        if not any(trial.failed for trial in edge.search.trials):
            self.say(_without_fault(edge), evidence=edge.evidence)
            return
        found = "" if edge.first_bad is None else f" The first value to fail is {_cell(edge.first_bad)}."
        caption = f"The search along {edge.axis}, in {len(edge.search.trials)} probes.{found}"
        alt = f"A plot of each probe in order. {caption}"
        self.figure(figures.draw_search, edge, caption=caption, alt=alt, lead=lead)

    def show_map(self, found: Map, subject: str, *, lead: bool = False) -> None:
        """Show where a probe is right and where it fails, over two axes. With no failure, it is a sentence."""
        caption, evidence = f"{_sentence(subject)} {found.summary}", _evidence_of(found.outcomes.values())
        if not any(found.failed.values()):
            self.say(caption, evidence=evidence)
            return
        alt = f"A grid of {' by '.join(found.axes)}. {caption}"
        self.figure(maps.draw_map, found, caption=caption, alt=alt, evidence=evidence, lead=lead)

    def show_speeds(self, outcomes: Mapping[str, Outcome], caption: str, axis: str, *, lead: bool = False) -> None:
        """Show each verdict of the slowdown oracle with its interval. `axis` says what the ratio is of."""
        evidence = _evidence_of(outcomes.values())
        if not any(outcome.is_timed for outcome in outcomes.values()):
            self.say(f"Nothing was timed: {next(iter(outcomes.values())).reason}.", evidence=evidence)
            return
        if all(outcome.ok for outcome in outcomes.values()) and all(outcome.is_timed for outcome in outcomes.values()):
            ratios = ", ".join(f"{number_text(it.get('ratio'), 2)} ({label})" for label, it in outcomes.items())
            self.say(f"{caption} Nothing is slow enough to count. The {axis}, is {ratios}.", evidence=evidence)
            return
        alt = f"A ratio and its interval for each row. {' '.join(f'{k}: {v.reason}.' for k, v in outcomes.items())}"
        lead = lead and any(map(is_wrong, outcomes.values()))
        self.figure(speeds.draw_speeds, outcomes, axis, caption=caption, alt=alt, evidence=evidence, lead=lead)

    def show_launches(
        self, outcomes: Mapping[str, Outcome], caption: str, describe: Callable[[str], str] = short_name
    ) -> None:
        """Show each outcome's largest launch, where the emulator saw one. `describe` shortens a kernel's name."""
        if rows := launches.launch_rows(outcomes, describe):
            self.table(rows, caption, evidence="emulated")

    def probe_both_sides(self, edge: Edge, expected: int) -> dict[str, Outcome]:
        """On the emulator: each side of an edge, and past it on a card of the other generation.

        Where the search found no edge, `expected` stands for the last good size.
        """
        if not (self.emulated and edge.probe_at):
            return {}
        here, tried = self.facts.arch or "", dict(zip(edge.values_tried, edge.outcomes, strict=True))
        past = (edge.last_good or min(expected, max(*tried, 2) - 1)) + 1
        outcomes = {f"{here}, {edge.axis} {n:,}": tried.get(n) or edge.probe_at(n, None) for n in (past - 1, past)}
        if twin := self.twin(other := "gfx1100" if here.startswith("gfx12") else "gfx1201"):
            with twin:
                outcomes[f"{other}, {edge.axis} {past:,}"] = edge.probe_at(past, twin)
        return outcomes

    def show_id_reads(self, outcome: Outcome | Mapping[str, Outcome]) -> None:
        """Show how an emulated gfx12's largest launch read its place in the grid. Of several, the last that did."""
        outcomes = [outcome] if isinstance(outcome, Outcome) else list(outcome.values())
        if rows := next(filter(None, map(launches.id_read_rows, reversed(outcomes))), None):
            caption = "From the kernel's own machine code: every instruction that read the workgroup's position."
            self.table(rows, caption, evidence="emulated")

    def reproducer(self, probe: Probe, *calls: dict[str, Any], name: str = "") -> str:
        """Offer `probe` as a stand-alone script that calls it with each set of arguments, and return the script."""
        filename = f"reproduce_{name or self._case.name}.py".replace("-", "_")
        script = make_reproducer(filename, probe, list(calls) or [{}])
        _show_download(filename, script.source, script)
        return _Quiet(script.source)

    def _own(self, evidence: Evidence | None) -> Evidence | None:
        """A notebook says "device" for what its stack did, and that stack may be emulated."""
        return self.facts.evidence if evidence == "device" else evidence

    def _note(self, outcome: Outcome) -> None:
        if outcome.evidence == "emulated":
            earlier = [] if self._latest_recorded else self._latest
            kept = outcome if outcome.is_timed else replace(outcome, value=None)
            self._latest, self._latest_recorded = [*earlier, kept], False

    def _doubt(
        self, verdict: Verdict, result: Outcome | Edge | Repeats, outcomes: list[Outcome], control: Outcome | None
    ) -> str:
        if verdict in ("clean", "reproduced") and (doubt := doubt_about_times(outcomes)):
            return doubt
        if verdict == "clean":
            return doubt_about_pass(outcomes, self._case) or (NO_TIMING if isinstance(result, Repeats) else "")
        if verdict != "reproduced":
            return ""
        controls = [control] if control else []
        if isinstance(result, Outcome):
            return doubt_about_fault(result, controls)
        if isinstance(result, Edge) and result.last_good is not None:
            controls += outcomes
        return doubt_about_fault(failures_among(outcomes, result.signature)[-1], controls)

    def _record(
        self,
        check: str,
        evidence: Evidence,
        ruling: Ruling,
        blames_stack: bool | None,
        measurements: Measurements,
        outcomes: list[Outcome],
    ) -> None:
        if evidence in ("device", "emulated"):
            if evidence != self.facts.evidence:
                raise ValueError(f"A run on {self.facts.label} cannot record {evidence} evidence.")
            self._latest_recorded = True
        # NumPy's numbers become Python's, and those that JSON lacks become text.
        text = json.dumps(ruling.measurements | measurements, default=lambda value: value.tolist())
        finding = Finding(
            case=self._case.name,
            check=check,
            evidence=evidence,
            verdict=ruling.verdict,
            reason=plain_numbers(ruling.reason)[:3000],
            boundary=ruling.boundary,
            measurements=json.loads(text, parse_constant=str),
            blames_stack=self._case.kind != "mistake" if blames_stack is None else blames_stack,
            operators=add_up(outcome.activity for outcome in outcomes) if evidence == "emulated" else None,
        )
        _show_finding(finding)


class _Quiet(str):
    """A string that a notebook does not echo when it ends a cell."""

    def _ipython_display_(self) -> None:
        pass


class _QuietOutcomes(dict[str, Outcome]):
    def _ipython_display_(self) -> None:
        pass


def _without_fault(edge: Edge) -> str:
    obstacle = next((outcome for outcome in edge.outcomes if shows_fault(outcome, edge.signature) is None), None)
    if obstacle:
        opening = "No search here" if edge.outcomes[0].status == "skipped" else f"The search along {edge.axis} stopped"
        return f"{opening}: {obstacle.reason.rstrip('.')}."
    first, last = (_cell(edge.search.trials[end].value) for end in (0, -1))
    count = len(edge.search.trials)
    tried = {1: last, 2: f"{first} or at {last}"}.get(count, f"{count} values from {first} to {last}")
    return f"The search along {edge.axis} finds no fault at {tried}."


def _show(exhibit: exhibits.Exhibit, markdown: str) -> None:
    metadata = {exhibits.METADATA_KEY: exhibit.model_dump(mode="json")}
    display({"text/markdown": markdown, "text/plain": markdown}, metadata=metadata, raw=True)


def _show_finding(finding: Finding) -> None:
    text = _labelled(f"{finding.check}: **{finding.verdict}**. {finding.reason}", finding.evidence)
    _show(exhibits.Recorded(finding=finding), "" if finding.is_routine else text)


def _show_download(filename: str, text: str, exhibit: exhibits.Exhibit) -> None:
    link = f"data:text/plain;base64,{base64.b64encode(text.encode()).decode()}"
    data = {"text/html": f'<a download="{filename}" href="{link}">Download {filename}</a>', "text/plain": filename}
    display(data, metadata={exhibits.METADATA_KEY: exhibit.model_dump()}, raw=True)


def _labelled(text: str, evidence: str | None) -> str:
    label = {"emulated": EMULATED, "model": "planted"}.get(evidence or "", evidence)
    return f"`{label}` {text}" if label else text


def _sentence(text: str) -> str:
    is_name = not text.partition(" ")[0].islower()  # such as rocBLAS
    return (text[:1] if is_name else text[:1].upper()) + text[1:].rstrip(".") + "."


def _evidence_of(values: Iterable[Any]) -> Evidence | None:
    found = {value.evidence for value in values if isinstance(value, Outcome | Edge | Repeats)}
    if len(found) > 1:
        raise ValueError(f"This mixes {' and '.join(sorted(found))} evidence. Show each kind by itself.")
    return found.pop() if found else None


def _cell(value: Any) -> str:
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, Outcome):
        if value.finished:
            idle = value.evidence == "emulated" and value.activity and not value.activity.ran_a_kernel
            where = " (on the CPU: no AMD kernel ran)" if idle else ""
            mark = "?" if value.get("undecided") else "✓" if value.ok else "✗"
            return f"{mark} {value.reason if value.detail or not value.ok else 'right'}{where}"
        return f"skipped: {value.reason}" if value.status == "skipped" else value.reason
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return number_text(value) if isinstance(value, float) else "" if value is None else str(value)
