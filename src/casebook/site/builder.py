"""Lays the book's sources out in a scratch folder, has Jupyter Book build them, and moves the site into place."""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.text import Text

from casebook.cases import all_cases, read_text
from casebook.problems import CasebookError
from casebook.runs.records import json_schema
from casebook.runs.store import load_runs
from casebook.runs.table import as_csv, as_json, findings_table
from casebook.site import lookup
from casebook.site.chapters import chapter_page, find_lead
from casebook.site.delivery import check_destination, deliver
from casebook.site.distribution import download_section, write_wheel
from casebook.site.doctor_pages import error_index, gpu_table
from casebook.site.glossary import explain_terms
from casebook.site.outline import read_outline
from casebook.site.renderer import Renderer
from casebook.site.stack_pages import STENCIL, STENCIL_SOURCE, write_stack_pages
from casebook.site.tables import Tables
from casebook.terminal import progress

# A line such as `% computed: tables.measured` in a page stands for that macro.
_TABLES = "amd_status|cases|controls|downloads|emulated|examined|filters|measured|reported|stacks"
_COMPUTED = re.compile(rf"^% computed: (tables\.(?:{_TABLES}))\r?$", re.M)
_DOWNLOAD = "% computed: download"


def build_book(results: list[Path], out: Path) -> list[str]:
    """Build the book into `out`. Returns a line for each run, or part of one, that was left out."""
    if not all(map(importlib.util.find_spec, ("jupyter_book", "hatchling"))):
        raise CasebookError(
            'Building needs Jupyter Book. Install the casebook again with its extra: pip install ".[book]"'
        )
    check_destination(out)
    runs, complaints = load_runs(results)
    outline = read_outline()
    cases = sorted(all_cases(), key=lambda case: (case.kind == "lesson", outline.position(f"notebooks/{case.name}")))
    outline.append(cases)
    evidence = Tables(cases, runs)
    progress(f"Building the book: {len(cases)} notebooks, {len(runs)} runs, {len(evidence.stacks)} stacks")

    with tempfile.TemporaryDirectory(prefix="casebook-build-") as scratch:
        source = Path(scratch).resolve()
        render = Renderer(source / "_build" / "html")
        outline.copy_pages(source)
        for name, text in _pages(source, evidence, render).items():
            (source / name).parent.mkdir(exist_ok=True)
            (source / name).write_text(text, encoding="utf-8")
        download = download_section(write_wheel(render.site / "downloads"), outline.settings)
        for page in source.glob("book/*/*.md"):
            page.write_text(read_text(page).replace(_DOWNLOAD, download), encoding="utf-8")
        outline.write(source)
        _run_jupyter_book(source)
        explain_terms(render.site, [f"notebooks/{case.name}.html" for case in cases] + ["book/index.html"])
        write_stack_pages(evidence, render)
        rows = findings_table(evidence.results, cases)
        render.store("downloads/findings.csv", as_csv(rows))
        render.store("downloads/findings.json", as_json(rows))
        render.store("downloads/run.schema.json", json.dumps(json_schema(), indent=1))
        render.store("_static/errors-data.js", lookup.errors_script(cases))
        render.store("_static/picker-data.js", lookup.picker_script(evidence))
        deliver(render.site, out)
    return list(dict.fromkeys(complaints + evidence.complaints))


def _pages(source: Path, evidence: Tables, render: Renderer) -> dict[str, str]:
    cases = list(evidence.cases.values())
    leads = [(case, find_lead(case, evidence)) for case in cases]
    pages = {f"notebooks/{case.name}.md": chapter_page(case, lead, evidence, render) for case, lead in leads}
    gallery = [(case, lead) for case, lead in leads if case.kind != "lesson"]

    def computed(line: re.Match[str]) -> str:
        macro, data = ("chapter.gallery", gallery) if line[1] == "tables.cases" else (line[1], evidence)
        return render.block(macro, data)

    pages |= {"book/errors.md": error_index(cases), "book/guide/gpus.md": gpu_table(), f"{STENCIL}.md": STENCIL_SOURCE}
    for path in source.glob("book/*.md"):
        text = _COMPUTED.sub(computed, read_text(path))
        pages.setdefault(f"book/{path.name}", text)
    return pages


def _run_jupyter_book(source: Path) -> None:
    start = "from jupyter_book.cli.main import main; main()"
    command = [sys.executable, "-c", start, "build", "--warningiserror", "--keep-going", "--quiet", str(source)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=source)
    if done.returncode:
        lines = Text.from_ansi(done.stderr).plain.replace(f"{source}/", "").strip().splitlines()
        warnings = [line for line in lines if re.search("WARNING|ERROR|CRITICAL", line)] or lines[-1:]
        raise CasebookError(f"The book does not build cleanly: {'; '.join(warnings[:10])}")
