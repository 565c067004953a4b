"""A chapter: today's prose and code, with the outputs of the run that shows the case best."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import islice
from typing import Any

from casebook.cases import Case
from casebook.cases.parameters import Parameters, assignments_in, case_code, code_digest, declared_parameters
from casebook.emulator.builds import DEFAULT_RELEASE, RELEASES
from casebook.faults.reproducer import script_to_offer
from casebook.figures.style import as_png
from casebook.runs.exhibits import Figure, Reproducer
from casebook.runs.known_stacks import CaseResult
from casebook.runs.outputs import Output, Picture, StoredCell
from casebook.runs.pasted import RESULT_START
from casebook.runs.records import INCIDENTAL, CaseRecord
from casebook.runs.store import LOCAL_RUNS
from casebook.site.notebook_download import files_beside, notebook_to_download
from casebook.site.renderer import Renderer, escape_markdown
from casebook.site.stamped_pages import STACKS_WITH_FIGURES
from casebook.site.tables import Tables
from casebook.survey import picture

_USUAL_TARGET = "gfx1201"  # the one that scripts/run emulates
_RUNS_TO_SEARCH = 8  # for the fault's picture


@dataclass(frozen=True)
class Lead:
    """The fault's picture, and the result that it is from."""

    picture: Picture
    result: CaseResult


def find_lead(case: Case, evidence: Tables) -> Lead | None:
    """The fault's picture from the best run that has one. A real picture comes before a planted one."""
    for result, cells in islice(_best_first(case, evidence), _RUNS_TO_SEARCH):
        pictures = [it for cell in cells for it in cell.outputs if isinstance(it, Picture)]
        marked = pictures[:1] if case.kind == "survey" else [it for it in pictures if it.figure.lead]
        if marked and not result.stale:
            return Lead(min(marked, key=lambda it: it.figure.evidence in ("model", None)), result)
    return None


def chapter_page(case: Case, lead: Lead | None, evidence: Tables, render: Renderer, address: str = "") -> str:
    notebook = evidence.notebooks[case.name]
    shown, stored = _featured(case, evidence)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    outputs = iter(_outputs_for(sources, stored, edits_are_cosmetic=bool(shown and not shown.stale)))

    own_code = "\n".join(case_code(case))
    texts = {
        output.filename: script
        for stored_cell in stored
        for output in stored_cell.outputs
        if isinstance(output, Reproducer) and (script := script_to_offer(output, case, own_code))
    }
    scripts = {name: render.store(f"downloads/{case.name}/{name}", text) for name, text in texts.items()}
    answers = _answers(case, evidence)
    blank = notebook_to_download(case, notebook, answers, address)
    downloads = {f"{case.name}.ipynb": render.store(f"downloads/{case.name}.ipynb", blank), **scripts}
    beside = {it.name: render.store(f"downloads/{case.name}/{it.name}", it.read_bytes()) for it in files_beside(case)}

    own = _own_parameters(case, shown.record) if shown else {}
    of_lead = _own_parameters(case, lead.result.record) if lead else {}
    shows_it = shown and shown.run.stack.emulator and shown.record.verdict == "reproduced"
    target = shown.run.stack.arch if shown and shows_it else target_to_emulate(case)
    opening = render.block("chapter.opening", case, shown, lead, downloads, beside, target, own, of_lead, answers)
    parts = [f"# {escape_markdown(case.title.strip())}", opening]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            parts.append(re.sub(r"\A\s*# .*", "", cell.source))
        elif cell.cell_type == "code" and cell.source.strip():
            parts.append(_code(cell, own))
            if matching := next(outputs):
                parts.append(render.block("chapter.outputs", matching, shown and shown.run.stack, scripts))
                if offered := [it.filename for it in matching if isinstance(it, Reproducer) and it.filename in scripts]:
                    takes_device = RESULT_START in texts[offered[0]]
                    parts.append(render.block("chapter.confirmation", case, offered, takes_device, evidence.standings))
    results = "tables.mistake" if case.kind == "mistake" else "tables.history"
    parts += ["## Results on every stack", render.block(results, case, evidence)]
    if case.kind == "survey":
        parts.append(render.block("chapter.surveys", _survey_pictures(case, evidence)))
    if case.sources or case.reports:
        parts += ["## Sources", render.block("chapter.sources", case)]
    return "\n\n".join(filter(None, parts)) + "\n"


def target_to_emulate(case: Case) -> str:
    """A target of the emulator on which the case is known to show, or else the usual one."""
    reported = [report.arch for report in case.reports if report.verdict == "reproduced"]
    known = [arch for arch in [*case.scope.archs, *reported] if arch in RELEASES[DEFAULT_RELEASE]]
    return known[0] if known and _USUAL_TARGET not in known else _USUAL_TARGET


def _survey_pictures(case: Case, evidence: Tables) -> list[tuple[CaseResult, Picture]]:
    pictures = []
    stacks = [stack for stack in evidence.stacks if case.name in stack.results][:STACKS_WITH_FIGURES]
    surveys = [it for stack in stacks for it in stack.current_results(case.name)]
    for result in surveys:
        if passes := [found.survey for found in result.record.findings if found.survey]:
            drawn, caption = picture.draw_survey(passes), picture.describe(passes)
            figure = Figure(caption=caption, alt=picture.ALT + caption, evidence=result.run.stack.evidence)
            pictures.append((result, Picture(figure, as_png(drawn), drawn.canvas.get_width_height())))
    return pictures


def _outputs_for(sources: list[str], stored: list[StoredCell], edits_are_cosmetic: bool) -> list[list[Output]]:
    """What each of today's code cells showed. One that was edited in place keeps that, unless the run is stale."""
    cells = [cell for cell in stored if cell.is_code and cell.source.strip()]
    then, now = [code_digest(cell.source) for cell in cells], [code_digest(source) for source in sources]
    outputs: list[list[Output]] = [[] for _ in sources]
    for change, start, end, first, last in SequenceMatcher(None, then, now, autojunk=False).get_opcodes():
        if change == "equal" or (change == "replace" and edits_are_cosmetic and end - start == last - first):
            outputs[first:last] = [cell.outputs for cell in cells[start:end]]
    return outputs


def _merit(case: Case, result: CaseResult) -> tuple[Any, ...]:
    record, run, stack = result.record, result.run, result.run.stack
    at_fault = record.verdict == "reproduced"
    on_card = stack.is_amd_hardware and record.verdict != "skipped"
    shown_by = {found.evidence for found in record.findings if found.verdict == "reproduced"}
    emulated = bool(stack.emulator) and record.decided
    is_local = run.folder.parent == LOCAL_RUNS.resolve()
    is_usual = is_local and not _own_parameters(case, record).keys() - INCIDENTAL  # a trial with -p must earn its place
    return (
        not result.stale,
        not record.error,
        on_card and at_fault,
        case.kind == "survey" and is_usual,
        emulated and at_fault,
        "emulated" in shown_by,  # even where the stack is not to blame, as with a kernel built for another system
        "artifact" in shown_by,
        record.decided,
        on_card,
        is_usual,
        at_fault,
        emulated,
        emulated and stack.rocm == DEFAULT_RELEASE,
        emulated and stack.arch == target_to_emulate(case),
        len(record.decided_checks),
        is_local,
        (stack.arch, stack.rocm) == (target_to_emulate(case), DEFAULT_RELEASE),
        run.header.started,
    )


def _own_parameters(case: Case, record: CaseRecord) -> Parameters:
    """The parameters that the run gave another value than today's default."""
    defaults = declared_parameters(case)
    return {name: value for name, value in record.parameters.items() if value != defaults.get(name, value)}


def _as_it_ran(source: str, parameters: Parameters) -> str:
    """The parameters cell, with these values in place of its own."""
    lines = source.encode().split(b"\n")
    for name, old in reversed(assignments_in(source)):
        if name in parameters:
            first, last = old.lineno - 1, old.end_lineno or old.lineno
            before, after = lines[first][: old.col_offset], lines[last - 1][old.end_col_offset :]
            lines[first:last] = [before + repr(parameters[name]).encode() + after]
    return b"\n".join(lines).decode()


def _featured(case: Case, evidence: Tables) -> tuple[CaseResult | None, list[StoredCell]]:
    return next(_best_first(case, evidence), (None, []))


def _best_first(case: Case, evidence: Tables) -> Iterator[tuple[CaseResult, list[StoredCell]]]:
    candidates = [stack.results[case.name] for stack in evidence.stacks if case.name in stack.results]
    for result in sorted(candidates, key=partial(_merit, case), reverse=True):
        if cells := evidence.stored_cells(result):
            yield result, cells


def _code(cell: Any, parameters: Parameters) -> str:
    tags = cell.metadata.get("tags", [])
    source = _as_it_ran(cell.source, parameters) if "parameters" in tags else cell.source
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", source))])
    listing = f"{fence}python\n{source}\n{fence}"
    if not {"parameters", "hide-input"} & set(tags):
        return listing
    defined = re.findall(r"^def (\w+)", cell.source, re.M)
    label = "Parameters" if "parameters" in tags else "Code" + (f": {', '.join(defined)}" if defined else "")
    return f"{fence}`{{dropdown}} {escape_markdown(label)}\n:class-container: plumbing\n\n{listing}\n{fence}`"


def _answers(case: Case, evidence: Tables) -> dict[str, str]:
    """The answer box. What a reader came for stands first."""
    is_guide = case.kind in ("lesson", "survey")
    labels = ["Goal", "If it fails", "For"] if is_guide else ["Symptom", "Workaround", "Who is affected"]
    texts = [case.symptom, case.workaround, case.affected, evidence.fixed_in(case, case.fixed_in)]
    return {label: text for label, text in zip([*labels, "Fixed in"], texts, strict=True) if text}
