"""One build from made-up runs, some of them hostile or damaged."""

import base64
import csv
import io
import json
import re

import pytest
from bs4 import BeautifulSoup
from PIL import Image

from casebook.cases import find_case
from casebook.cases.parameters import read_notebook
from casebook.runs.outputs import StoredCell
from casebook.runs.store import load_run, load_runs
from casebook.site.chapters import _outputs_for
from casebook.site.glossary import mark_terms, read_terms
from casebook.site.renderer import Renderer
from casebook.site.tables import Tables

HOSTILE = '=1+1</td></pre><script>pwned()</script><img src=x onerror="pwned()">\n```\n```{raw} html\n<script>pwned()'
PLANTED_LEAD = {"kind": "figure", "caption": "The fault.", "alt": HOSTILE, "evidence": "model", "lead": True}


def exhibit(data=None, **fields):
    return {"output_type": "display_data", "data": data or {}, "metadata": {"casebook": fields}}


@pytest.fixture(scope="module")
def built(casebook, make_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("book")
    results, png = folder / "runs", io.BytesIO()
    Image.new("RGB", (4, 4)).save(png, "png")
    outputs = [
        {"output_type": "stream", "text": HOSTILE},
        {"output_type": "display_data", "data": {"text/html": HOSTILE, "application/javascript": "pwned()"}},
        exhibit(kind="sentence", text=HOSTILE),
        *({"output_type": "stream", "text": f"{count} calls so far {HOSTILE.split()[0]}\n"} for count in range(40)),
        {"output_type": "error", "ename": "OSError", "evalue": "the disk is full"},
        exhibit(kind="table", caption=HOSTILE, columns=[HOSTILE], rows=[[HOSTILE]]),
        exhibit({"image/png": base64.b64encode(png.getvalue()).decode()}, kind="figure", caption=HOSTILE, alt=HOSTILE),
        exhibit({"image/png": base64.b64encode(png.getvalue()).decode()}, **PLANTED_LEAD),
        {"output_type": "stream", "name": "stderr", "text": "Downloading a wheel"},
        exhibit(kind="reproducer", filename="evil.py", source="pwned()", probe="x", calls="[]"),
    ]
    labels = {"device": HOSTILE, "arch": HOSTILE, "rocm": "1" + HOSTILE, "packages": {"torch": HOSTILE}}
    hostile = make_run(results, {"mlp-large-batch": "reproduced"}, outputs=outputs, reason=HOSTILE, **labels)
    # Its outputs belong to a real cell, so that they reach the chapter too.
    stored = json.loads((hostile / "cases/mlp-large-batch.ipynb").read_text())
    cells = read_notebook(find_case("mlp-large-batch")).cells
    stored["cells"][0]["source"] = next(cell.source for cell in cells if "case.reproducer" in cell.source)
    (hostile / "cases/mlp-large-batch.ipynb").write_text(json.dumps(stored))
    make_run(results, {"mlp-large-batch": "clean", "not-in-the-book": "clean"}, arch="gfx1201", rocm="9.9.9")
    make_run(results, {})
    (make_run(results, {"blas-layout": "clean"}) / "cases/blas-layout.json").write_text("{")
    (make_run(results, {"gfx803-nan": "clean"}) / "cases/gfx803-nan.ipynb").unlink()
    (make_run(results, {}) / "run.json").write_text('{"format": 7}')
    done = casebook("build", "--results", results, "--out", folder / "site")
    assert done.returncode == 0, done.stderr
    return folder / "site", done


def test_damaged_and_newer_runs_are_named_and_do_not_stop_the_build(built):
    site, done = built
    assert all(word in done.stderr for word in ("blas-layout.json is damaged", "has format 7", "gfx803-nan.ipynb"))
    assert str(site / "index.html") in done.stdout


def test_a_strangers_run_is_only_ever_text(built):
    site, _ = built
    pages = {path: path.read_text() for path in site.rglob("*.html")}
    assert [path for path, html in pages.items() if "<script>pwned" in html or "<img src=x" in html] == []
    assert pages[site / "notebooks/mlp-large-batch.html"].count("&lt;script&gt;pwned") >= 10
    assert not list(site.rglob("evil.py"))


def test_a_long_log_is_folded_and_the_error_after_it_is_not(built):
    page = (built[0] / "notebooks/mlp-large-batch.html").read_text()
    [log] = re.findall(r"<details[^>]*><summary>Printed: 0 calls so far.*?</details>", page, re.S)
    assert "and 39 more lines" in log and "39 calls so far" in log
    assert "the disk is full" in page and "the disk is full" not in log


def test_the_faults_picture_opens_its_chapter_and_is_on_the_front_page_with_its_evidence(built):
    chapter, front = ((built[0] / name).read_text() for name in ("notebooks/mlp-large-batch.html", "book/index.html"))
    first = re.search(r"<figure.*?</figure>", chapter, re.S)
    assert chapter.index('class="answer"') < first.start() < chapter.index('<section id="what-was-reported"')
    [card] = [card for card in front.split("<li>") if re.search(r'src="(.*?)"', first[0])[1] in card]
    assert "The fault." in first[0] and "mlp-large-batch.html" in card
    assert all("planted: not a ROCm result" in html and "AMD GPU<" not in html for html in (first[0], card))
    assert "Downloading a wheel" not in chapter


def test_a_chapter_links_a_term_once_and_its_download_says_what_it_needs(built):
    site, _ = built
    assert (site / "notebooks/mlp-large-batch.html").read_text().count("glossary.html#workgroup") == 1
    note = "".join(json.loads((site / "downloads/fp16-average-pool.ipynb").read_text())["cells"][1]["source"])
    assert all(need in note for need in ("`rocm-casebook`", "`onnxruntime`")) and "tensorflow" not in note


@pytest.mark.parametrize(
    ("html", "marked"),
    [
        ("<p>Kernels, a kernel</p>", "[Kernels], a kernel"),
        (
            "<h2>kernel</h2><code>kernel</code><a>kernel</a> Linux kernel, kernel",
            "kernelkernelkernel Linux kernel, [kernel]",
        ),
        ("A stack frame, a stack trace, a stack", "A stack frame, a stack trace, a [stack]"),
        ("gfx1201, then gfx1201", "gfx1201 (e.g. RX 9070 XT), then gfx1201"),
        ("An R9700 (gfx1201), and gfx1201", "An R9700 (gfx1201), and gfx1201"),
        ("gfx900, gfx906, gfx908, gfx90a, gfx942", "gfx900, gfx906, gfx908, gfx90a, gfx942"),
        ("gfx12, gfx9999, gfx1030gfx1100", "gfx12 (e.g. RX 9070 XT), gfx9999, gfx1030gfx1100"),
    ],
)
def test_terms_and_gfx_codes_are_explained_in_prose_only(html, marked):
    terms = read_terms('<section id="kernel"><h2>kernel, stack<a></a></h2><p>A program. More.</p>')
    mark_terms(page := BeautifulSoup(html, "html.parser"), terms)
    linked = re.sub(r'<a class="term"[^>]*title="A program.">(.*?)</a>', r"[\1]", str(page))
    assert re.sub(r"<[^>]*>", "", linked).replace("\xa0", " ") == marked


@pytest.mark.parametrize(
    ("name", "target"), [("gfx803-nan", "gfx803"), ("blas-layout", "gfx906"), ("first-convolution", "gfx1201")]
)
def test_a_chapter_suggests_a_target_that_shows_its_case(built, name, target):
    assert f"--emulate {target}<" in (built[0] / f"notebooks/{name}.html").read_text()


def test_a_callers_mistake_is_shown_on_every_device_and_never_as_a_cards_fault(built, make_run, tmp_path):
    folder = make_run(tmp_path, {"blas-layout": "clean"}, vendor="cpu", rocm=None)
    record = json.loads((path := folder / "cases/blas-layout.json").read_text())
    record["findings"].append(record["findings"][0] | {"verdict": "reproduced", "blames_stack": False})
    path.write_text(json.dumps(record))
    evidence = Tables([find_case("blas-layout")], [load_run(folder)])
    table = Renderer(tmp_path).html("tables.mistake", find_case("blas-layout"), evidence)
    assert re.findall(r'class="verdict (\w+)', table) == ["mistake", "clean"] and "a control" in table

    chapter = (built[0] / "notebooks/blas-layout.html").read_text().partition('id="results-on-every-stack"')[2]
    assert "verdict mistake" in chapter and "verdict reproduced" not in chapter
    assert [mark.mistake for mark in evidence.marks.reported] == [True]


def test_the_downloads_hold_runs_and_reports_and_no_formula(built):
    site, _ = built
    with (site / "downloads/findings.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {"device", "reported"} <= {row["evidence"] for row in rows}
    assert "'" + HOSTILE in [row["reason"] for row in rows]
    assert not [text for row in rows for text in row.values() if text.startswith(("=", "+", "-", "@"))]
    assert HOSTILE in [row["reason"] for row in json.loads((site / "downloads/findings.json").read_text())["findings"]]


def test_a_build_does_not_replace_a_folder_of_other_things(casebook, tmp_path):
    (tmp_path / "thesis.txt").write_text("precious")
    assert casebook("build", "--out", tmp_path).returncode == 2
    assert (tmp_path / "thesis.txt").exists()


def test_a_cell_keeps_a_cards_fault_and_controls_stay_apart(make_run, tmp_path):
    case = find_case("mlp-large-batch")
    make_run(tmp_path, {case.name: "reproduced"}, rocm="6.0.0")
    make_run(tmp_path, {case.name: "clean"}, rocm="6.0.0")
    make_run(tmp_path, {case.name: "reproduced"}, rocm="10.0.0", packages={"torch": "2.12"}, stale=True)
    make_run(tmp_path, {case.name: "clean"}, rocm="10.0.0", packages={"torch": "2.13"})
    make_run(tmp_path, {case.name: "clean"}, vendor="nvidia", rocm=None)
    evidence = Tables([case], load_runs([tmp_path])[0])
    cells = [(mark.rocm, mark.verdict, mark.stale) for mark in evidence.marks.measured]
    assert cells == [("10.0.0", "reproduced", True), ("6.0.0", "reproduced", False)]
    assert len(evidence.marks.controls) == 1


def test_a_span_of_releases_never_covers_one_that_gave_no_answer(make_run, tmp_path):
    case = find_case("triton-past-2-gib")
    path = make_run(tmp_path, {case.name: "skipped"}, emulate="gfx1100") / f"cases/{case.name}.json"
    record = json.loads(path.read_text())
    fails = {"3.4.0": True, "3.5.0": True, "3.6.0": False, "3.7.0": None, "3.10.0": False}
    search = {"check": "releases", "verdict": "reproduced", "blames_stack": False}
    search["releases"] = [{"package": "triton", "arch": "gfx942", "fails": fails}]
    record["findings"].append(record["findings"][0] | search)
    path.write_text(json.dumps(record))
    marks = Tables([case], load_runs([tmp_path])[0]).marks
    assert [(mark.arch, mark.version, mark.verdict) for mark in marks.emulated] == [
        ("gfx1100", "7.2.4", "skipped"),
        ("gfx942", "Triton 3.10.0", "clean"),
        ("gfx942", "Triton 3.7.0", "inconclusive"),
        ("gfx942", "Triton 3.6.0", "clean"),
        ("gfx942", "Triton 3.4.0 to 3.5.0", "reproduced"),
    ]
    assert marks.measured == []


def test_examined_software_is_listed_once_and_fills_no_cell_of_the_stack_that_examined_it(make_run, tmp_path):
    case = find_case("fp32-product-cliff")
    for verdict, stale in [(("reproduced", 4097), False)] * 2 + [("clean", True), ("skipped", False)]:
        path = make_run(tmp_path, {case.name: verdict}, stale=stale) / f"cases/{case.name}.json"
        path.write_text(path.read_text().replace('"device"', '"artifact"'))
    evidence = Tables([case], load_runs([tmp_path])[0])
    assert [(mark.verdict, mark.edge[-7:]) for mark in evidence.marks.examined] == [("reproduced", "≥ 4,097")]
    assert evidence.marks.measured == []


def test_a_run_goes_stale_with_the_cases_revision_or_the_oracles_version_and_not_with_its_code(make_run, tmp_path):
    case = find_case("mlp-large-batch")
    record = load_run(make_run(tmp_path, {case.name: "clean"})).cases[case.name]
    assert not record.model_copy(update={"code": "edited"}).is_stale(case)
    assert record.is_stale(case.model_copy(update={"revision": case.revision + 1}))
    assert record.model_copy(update={"oracle": record.oracle + 1}).is_stale(case)


@pytest.mark.parametrize(
    ("today", "fresh", "shown"),
    [
        (["a()", "b(caption='new')", "c()"], True, ["A", "B", "C"]),
        (["a()", "b(caption='new')", "c()"], False, ["A", None, "C"]),
        (["a()", "# why\nb(caption='old')", "new()", "c()"], False, ["A", "B", None, "C"]),
        (["a()", "c(caption='new')"], True, ["A", None]),
    ],
)
def test_a_cell_edited_in_place_keeps_its_output_unless_the_run_is_stale(today, fresh, shown):
    stored = [StoredCell(True, source, [source[0].upper()]) for source in ("a()", "b(caption='old')", "c()")]
    assert [next(iter(outputs), None) for outputs in _outputs_for(today, stored, fresh)] == shown
