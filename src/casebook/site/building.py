"""Lays the book's sources out in a scratch folder, has Jupyter Book build them, and moves the site into place."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from casebook.cases import all_cases
from casebook.problems import CasebookError
from casebook.project import ROOT
from casebook.runs.records import json_schema
from casebook.runs.store import load_runs
from casebook.site import downloads, lookup
from casebook.site.chapters import chapter_page
from casebook.site.doctor_pages import error_index, gpu_table
from casebook.site.evidence import Evidence
from casebook.site.render import Renderer
from casebook.site.stack_pages import STENCIL, STENCIL_SOURCE, write_stack_pages
from casebook.terminal import progress

# Marks a folder as a built book, which the next build may replace.
_MARK = ".casebook-site"


def build_book(results: list[Path], out: Path) -> list[str]:
    """Returns a line for each run, or part of one, that had to be left out."""
    if not importlib.util.find_spec("jupyter_book"):
        raise CasebookError(
            'Building needs Jupyter Book. Install the casebook again with its extra: pip install ".[book]"'
        )
    if out.exists() and not (out / _MARK).exists() and (out.is_file() or any(out.iterdir())):
        raise CasebookError(
            f"{out} holds something other than a built book, and a build replaces it. Choose another --out."
        )
    runs, complaints = load_runs(results)
    contents = yaml.safe_load((ROOT / "_toc.yml").read_text(encoding="utf-8"))
    listed = [name.removeprefix("notebooks/") for name in _files(contents)]
    cases = sorted(all_cases(), key=lambda case: (case.kind == "lesson", (listed + [case.name]).index(case.name)))
    evidence = Evidence(cases, runs)
    progress(f"Building the book: {len(cases)} notebooks, {len(runs)} runs, {len(evidence.stacks)} stacks")

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".building-") as scratch:
        source = Path(scratch).resolve()
        render = Renderer(source / "_build" / "html")
        shutil.copytree(ROOT / "book", source / "book", copy_function=shutil.copyfile)
        shutil.copyfile(ROOT / "_config.yml", source / "_config.yml")
        case_part = next(part for part in contents["parts"] if part["caption"] == "Cases")
        case_part["chapters"] += [{"file": f"notebooks/{case.name}"} for case in cases if case.name not in listed]
        for name, text in {"_toc.yml": yaml.safe_dump(contents), **_pages(evidence, render, complaints)}.items():
            (source / name).parent.mkdir(exist_ok=True)
            (source / name).write_text(text, encoding="utf-8")
        _run_jupyter_book(source)
        write_stack_pages(evidence, render, complaints)
        rows = downloads.finding_rows(evidence)
        render.store("downloads/findings.csv", downloads.as_csv(rows))
        render.store("downloads/findings.json", downloads.as_json(rows))
        render.store("downloads/run.schema.json", json.dumps(json_schema(), indent=1))
        render.store("_static/errors-data.js", lookup.errors_script(cases))
        render.store("_static/picker-data.js", lookup.picker_script(evidence))
        render.store(_MARK, "")
        if out.exists():
            out.rename(source / "previous")
        render.site.rename(out)
    return list(dict.fromkeys(complaints))


def _files(entry: Any) -> Iterator[str]:
    if "file" in entry:
        yield entry["file"]
    for key in ("parts", "chapters", "sections"):
        for child in entry.get(key, []):
            yield from _files(child)


def _pages(evidence: Evidence, render: Renderer, complaints: list[str]) -> dict[str, str]:
    cases = list(evidence.cases.values())
    pages = {f"notebooks/{case.name}.md": chapter_page(case, evidence, render, complaints) for case in cases}
    pages |= {"book/errors.md": error_index(cases), "book/guide/gpus.md": gpu_table(), f"{STENCIL}.md": STENCIL_SOURCE}
    # A line such as `% computed: tables.measured` in a page stands for that macro.
    for name in ("book/index.md", "book/results.md"):
        text = (ROOT / name).read_text(encoding="utf-8")
        pages[name] = re.sub(r"^% computed: (\S+)$", lambda line: render.block(line[1], evidence), text, flags=re.M)
    return pages


def _run_jupyter_book(source: Path) -> None:
    start = "from jupyter_book.cli.main import main; main()"
    command = [sys.executable, "-c", start, "build", "--warningiserror", "--keep-going", "--quiet", str(source)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=source)
    if done.returncode:
        lines = re.sub(r"\x1b\[[0-9;]*m", "", done.stderr).replace(f"{source}/", "").strip().splitlines()
        warnings = [line for line in lines if re.search("WARNING|ERROR|CRITICAL", line)] or lines[-1:]
        raise CasebookError(f"The book does not build cleanly: {'; '.join(warnings[:10])}")
