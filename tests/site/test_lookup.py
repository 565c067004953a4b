"""The site's look-up and the doctor give the same answers, and a stack's page reads as prose. No book is built."""

import html
import json
import shutil
import tomllib
from dataclasses import asdict

import pytest
from playwright.sync_api import sync_playwright

from casebook.cases import all_cases
from casebook.cases.error_index import entries
from casebook.doctor.advice import fitted, question_for
from casebook.doctor.circumstances import Circumstances, Context
from casebook.doctor.matcher import explain
from casebook.doctor.pasted_text import Paste
from casebook.project import ROOT
from casebook.runs.outputs import StoredCell
from casebook.runs.store import load_runs
from casebook.site.lookup import errors_script
from casebook.site.renderer import Renderer
from casebook.site.tables import Tables


def test_the_site_answers_every_paste_as_the_doctor_does():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    cases = all_cases()
    index = entries(cases)
    logs = [one["log"] for one in tomllib.loads((ROOT / "tests/doctor/logs.toml").read_text()).values()]
    pastes = [*logs, *(f"\x1b[31m{log}\x1b[0m".replace("\n", "\r\n> ") for log in logs), "\n".join(logs)]
    pastes += [html.escape(log).replace(" ", "&nbsp;") for log in logs]
    pastes += [" ".join([string.replace("…", "7"), *entry.also]) for entry in index for string in entry.strings]
    pastes += ["bitsandbytes", "bitsandbytes native", "miopenStatusBadParm"]
    asked = [(paste, Context()) for paste in pastes]
    contexts = [Context(("vllm", "windows"), "gfx942"), Context(("worked-before", "other"), "gfx1151")]
    asked += [(log, context) for log in logs for context in contexts]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        page.add_script_tag(content=errors_script(cases))
        page.add_script_tag(path=ROOT / "book/_static/diagnose.js")
        answers = page.evaluate(
            """all => JSON.stringify(all.map(one => casebookDiagnose(...one)).map(({matches, question}) => [
                matches.map(m => [m.id, m.line, m.meaning + m.fix, m.more, m.cases, m.symptoms.map(s => s.id),
                    m.survived]),
                question]))""",
            [[paste, asdict(context)] for paste, context in asked],
        )
    for (paste, context), (matches, question) in zip(asked, json.loads(answers), strict=True):
        shown = Circumstances(text := Paste(paste), context)
        found = [(match, fitted(match.entry, shown)) for match in explain(text, index, shown)]
        symptoms = [[it.entry.id for it in match.symptoms] for match, _ in found]
        answered = [[it.id, match.line, it.meaning + it.fix, it.more, it.cases] for match, it in found]
        assert [match[:5] for match in matches] == answered, paste
        assert [match[5] for match in matches] == symptoms, paste
        assert [match[6] for match in matches] == [it.survived for _, it in found], paste
        wanted = question_for(found[0][0].entry, shown) if found and not found[0][1].harmless else None
        assert question == (wanted and asdict(wanted)), paste


def test_a_stacks_page_has_titles_and_tables_and_no_empty_heading(make_run, tmp_path):
    make_run(tmp_path, {"mlp-large-batch": "reproduced"})
    evidence = Tables(all_cases(), load_runs([tmp_path])[0])
    [stack], render = evidence.stacks, Renderer(tmp_path)
    page = render.html("stack.page", stack, evidence.cases, [])
    assert f"<h2>{evidence.cases['mlp-large-batch'].title}</h2>" in page
    assert '<th scope="col">What it found</th>' in page

    cells = [StoredCell(False, f"## {title}", []) for title in ("Empty", "Full")] + [StoredCell(True, "", ["shown"])]
    page = render.html("stack.outputs_page", stack, stack.results["mlp-large-batch"], cells)
    assert "<h2>Full</h2>" in page and "Empty" not in page
