"""What a chapter shows: sentences, tables and figures, each with its label of evidence."""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from IPython.display import display

from casebook import figures
from casebook.cases.history import ReleaseHistory, describe_histories
from casebook.chapter import launches
from casebook.emulator.cards import CARDS
from casebook.faults.trials import Edge, Map, Repeats, is_wrong
from casebook.figures import diagrams, maps, releases, speeds
from casebook.figures.numbers import number_text, plain_numbers
from casebook.runs import exhibits
from casebook.runs.records import EMULATED, Evidence, Finding, StackFacts
from casebook.stack import Outcome


class ChapterDisplay:
    facts: StackFacts

    def offer(self, files: Mapping[str, str]) -> None:
        """Downloads, for a reader in JupyterLab."""
        for name, text in files.items():
            show_download(name, text, exhibits.NotebookOnly())

    def say(self, text: str, *, evidence: Evidence | None = None) -> None:
        """Show a sentence that was computed, as one with a number in it must be."""
        text, evidence = plain_numbers(text), self._own(evidence)
        show(exhibits.Sentence(text=text, evidence=evidence), _labelled(text, evidence))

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
        show(table, f"{_labelled(caption, evidence)}\n\n{grid}")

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

        It cannot tell whether it shows a failure, so give it a condition, such as `lead=not outcome.ok`. Make the
        figure with `casebook.figures.new_figure`.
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
        show(exhibits.NotebookOnly(), _labelled(caption, evidence))

    def diagram(
        self,
        caption: str,
        *steps: diagrams.DiagramStep,
        right: Sequence[diagrams.DiagramStep] = (),
        wrong: Sequence[diagrams.DiagramStep] = (),
        lead: bool = False,
    ) -> None:
        """Draw a cause: `steps` in order, and then the `right` way beside the `wrong` one.

        A step is a sentence, or a pair of a sentence and a row of cells. ✗ starts a text that is the fault, and ✓ one
        that is right.
        """
        alt = diagrams.describe_cause(steps, right, wrong)
        self.figure(diagrams.draw_cause, steps, right, wrong, caption=caption, alt=alt, lead=lead)

    def show_diff(self, outcome: Outcome, subject: str, *, lead: bool = False) -> None:
        """Show an outcome's "picture", "reference" and "difference" side by side. Only a wrong one can `lead`.

        `diff_pictures` makes those arrays. The outcome's "extent" and "axes" give the true size and the axes' names.
        """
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

    def show_releases(self, histories: Sequence[ReleaseHistory], evidence: Evidence, *, lead: bool = False) -> None:
        """Show where a fault came and went, with a line for each card."""
        cards = CARDS if evidence == "emulated" else {}
        names = [f"{cards[it.arch].name}\n{it.arch}" if it.arch in cards else it.arch for it in histories]
        alt = f"A line for each card. {describe_histories(histories)}."
        caption = f"Each release of {histories[0].title} on {'each' if histories[1:] else 'this'} card."
        lead = lead and any(True in history.fails.values() for history in histories)
        self.figure(releases.draw_releases, histories, names, caption=caption, alt=alt, evidence=evidence, lead=lead)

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
        self, outcomes: Mapping[str, Outcome], caption: str, describe: Callable[[str], str] = figures.short_name
    ) -> None:
        """Show each outcome's largest launch, where the emulator saw one. `describe` shortens a kernel's name."""
        if rows := launches.launch_rows(outcomes, describe):
            self.table(rows, caption, evidence="emulated")

    def show_id_reads(self, outcome: Outcome | Mapping[str, Outcome]) -> None:
        """Show how an emulated gfx12's largest launch read its place in the grid. Of several, the last that did."""
        outcomes = [outcome] if isinstance(outcome, Outcome) else list(outcome.values())
        if rows := next(filter(None, map(launches.id_read_rows, reversed(outcomes))), None):
            caption = "From the kernel's own machine code: every instruction that read the workgroup's position."
            self.table(rows, caption, evidence="emulated")

    def _own(self, evidence: Evidence | None) -> Evidence | None:
        """A notebook says "device" for what its stack did, and that stack may be emulated."""
        return self.facts.evidence if evidence == "device" else evidence


def _without_fault(edge: Edge) -> str:
    obstacle = next((attempt.outcome for attempt in edge.trials.attempts if attempt.failed is None), None)
    if obstacle:
        opening = "No search here" if edge.outcomes[0].status == "skipped" else f"The search along {edge.axis} stopped"
        return f"{opening}: {obstacle.reason.rstrip('.')}."
    first, last = (_cell(edge.search.trials[end].value) for end in (0, -1))
    count = len(edge.search.trials)
    tried = {1: last, 2: f"{first} or at {last}"}.get(count, f"{count} values from {first} to {last}")
    return f"The search along {edge.axis} finds no fault at {tried}."


def show(exhibit: exhibits.Exhibit, markdown: str) -> None:
    metadata = {exhibits.METADATA_KEY: exhibit.model_dump(mode="json")}
    display({"text/markdown": markdown, "text/plain": markdown}, metadata=metadata, raw=True)


def show_finding(finding: Finding) -> None:
    text = _labelled(f"{finding.check}: **{finding.verdict}**. {finding.reason}", finding.evidence)
    show(exhibits.Recorded(finding=finding), "" if finding.is_routine else text)


def show_download(filename: str, text: str, exhibit: exhibits.Exhibit) -> None:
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
            where = " (on the CPU: no AMD kernel ran)" if idle and not value.get("before_any_kernel") else ""
            mark = "?" if value.get("undecided") else "✓" if value.ok else "✗"
            return f"{mark} {value.reason if value.detail or not value.ok else 'right'}{where}"
        return f"skipped: {value.reason}" if value.status == "skipped" else value.reason
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return number_text(value) if isinstance(value, float) else "" if value is None else str(value)
