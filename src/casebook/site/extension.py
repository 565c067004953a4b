"""The Sphinx extension. It writes the chapters and computed pages before Sphinx reads, and finishes the site after."""

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from casebook.cases import all_cases, read_text
from casebook.runs.records import json_schema
from casebook.runs.shipped import usual_results
from casebook.runs.store import load_runs
from casebook.runs.table import as_csv, as_json
from casebook.site import lookup
from casebook.site.chapters import chapter_page, find_lead
from casebook.site.delivery import mark_as_built
from casebook.site.distribution import download_section, reply_section, source_address, write_wheel
from casebook.site.doctor_pages import error_index, gpu_table
from casebook.site.glossary import explain_terms
from casebook.site.outline import Outline, read_outline
from casebook.site.renderer import Renderer
from casebook.site.stamped_pages import STENCIL, STENCIL_SOURCE, write_stamped_pages
from casebook.site.tables import Tables
from casebook.terminal import progress

# A line such as `% computed: tables.measured` in a page stands for that macro.
_TABLES = "amd_status|cards|cases|controls|downloads|emulated|examined|filters|measured|reported|stacks"
_COMPUTED = re.compile(rf"^% computed: (tables\.(?:{_TABLES})|download|reply)\r?$", re.M)


def connect(app: Any) -> None:
    app.add_config_value("casebook_results", [], "env")  # folders of runs. Default: the published and the local ones
    app.connect("config-inited", _lay_out, priority=100)


def _lay_out(app: Any, config: Any) -> None:
    """Has Sphinx read a copy of the pages, among which the chapters stand as Markdown."""
    sources, render = Path(app.doctreedir, "casebook-sources"), Renderer(Path(app.outdir))
    with contextlib.chdir(app.srcdir):
        runs, complaints = load_runs([Path(folder) for folder in config.casebook_results] or usual_results())
        outline, evidence = read_outline(), Tables(all_cases(), runs)
        progress(f"Building the book: {len(evidence.cases)} notebooks, {len(runs)} runs, {len(evidence.stacks)} stacks")
        shutil.rmtree(sources, ignore_errors=True)
        outline.place(list(evidence.cases.values()))
        outline.copy_pages(sources)
        _write_pages(sources, outline, evidence, render)
        outline.write(sources)
    app.srcdir = app.confdir = sources
    config.external_toc_path = "_toc.yml"

    def finish(app: Any, error: Exception | None) -> None:
        if not error and app.builder.name == "html":
            _finish_site(evidence, render)
        for complaint in dict.fromkeys(complaints + evidence.complaints):
            progress(f"Left out: {complaint}")

    app.connect("build-finished", finish)


def _write_pages(sources: Path, outline: Outline, evidence: Tables, render: Renderer) -> None:
    cases = list(evidence.cases.values())
    leads = {case.name: find_lead(case, evidence) for case in cases}
    source = source_address(outline.repository)
    sections = {
        "download": download_section(write_wheel(render.site / "downloads"), outline.address, source),
        "reply": reply_section(source),
        "tables.cases": render.block("chapter.gallery", evidence.groups, leads),
    }
    for path in sources.rglob("*.md"):
        text = _COMPUTED.sub(lambda line: sections.get(line[1]) or render.block(line[1], evidence), read_text(path))
        path.write_text(text, encoding="utf-8")
    pages = {"book/errors": error_index(cases), "book/guide/gpus": gpu_table(), STENCIL: STENCIL_SOURCE}
    for case in cases:
        pages[f"notebooks/{case.name}"] = chapter_page(case, leads[case.name], evidence, render, outline.address)
    for name, text in pages.items():
        (sources / name).parent.mkdir(exist_ok=True)
        (sources / f"{name}.md").write_text(text, encoding="utf-8")


def _finish_site(evidence: Tables, render: Renderer) -> None:
    cases = list(evidence.cases.values())
    explain_terms(render.site, [f"notebooks/{case.name}.html" for case in cases] + ["book/index.html"])
    write_stamped_pages(evidence, render)
    render.store("downloads/findings.csv", as_csv(evidence.findings))
    render.store("downloads/findings.json", as_json(evidence.findings))
    render.store("downloads/run.schema.json", json.dumps(json_schema(), indent=1))
    render.store("_static/errors-data.js", lookup.errors_script(cases))
    render.store("_static/picker-data.js", lookup.picker_script(evidence))
    mark_as_built(render.site)
