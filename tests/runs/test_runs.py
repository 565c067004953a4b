"""Stored runs: comparing them, publishing them, and reading those of earlier releases."""

import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from casebook import results
from casebook.project import ROOT
from casebook.runs.known_stacks import gather
from casebook.runs.outputs import Picture, read_cells
from casebook.runs.publication import check_run, outdated_by
from casebook.runs.records import Finding, json_schema
from casebook.runs.store import load_run, load_runs, save_case
from casebook.runs.surveyed import Surveyed
from casebook.search import changes
from casebook.site.renderer import Renderer
from casebook.site.tables import Tables

# Never regenerate this run: it stands for all that users have stored in format 1.
FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1-run"


def test_a_format_1_run_opens_whole():
    run = load_run(FORMAT_1)
    assert (run.stack.vendor, list(run.cases)) == ("cpu", ["demo"])
    assert [(f.evidence, f.verdict) for f in run.findings] == [("device", "clean"), ("model", "reproduced")]
    assert run.findings[1].boundary.first_bad == 501
    outputs = [output for cell in read_cells(run.notebook_path("demo")) for output in cell.outputs]
    kinds = ["picture" if isinstance(output, Picture) else output.kind for output in outputs]
    assert kinds == ["picture", "picture", "picture", "finding", "picture", "finding", "reproducer"]


def test_the_shipped_schema_is_current_and_describes_stored_runs():
    schema = json.loads((ROOT / "results" / "run.schema.json").read_text())
    assert schema == json_schema()
    for path in [*FORMAT_1.rglob("*.json"), *(ROOT / "results").glob("*/**/*.json")]:
        jsonschema.validate(json.loads(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"format": 1}, schema)


def test_every_published_run_is_sound():
    runs, complaints = load_runs([ROOT / "results"])
    assert complaints == []
    assert {"cpu", "nvidia"} <= {run.stack.vendor for run in runs if check_run(run)}


def test_compare_sorts_each_change_and_gates_on_a_regression(casebook, make_run, tmp_path):
    pairs = {
        "fixed": ("reproduced", "clean"),
        "regressed": ("clean", "reproduced"),
        "moved": (("reproduced", 100), ("reproduced", 200)),
        "not-compared": ("clean", "skipped"),
        "unchanged": ("clean", "clean"),
    }
    old = make_run(tmp_path, {case: pair[0] for case, pair in pairs.items()})
    new = make_run(tmp_path, {case: pair[1] for case, pair in pairs.items()}, rocm="7.2.1")
    done = casebook("compare", old, new, "--json")
    changes = json.loads(done.stdout)
    assert done.returncode == 1
    assert all([change["case"] for change in changes[case.replace("-", "_")]] == [case] for case in pairs)
    assert changes["stack_differences"] == {"rocm": ["6.0.0", "7.2.1"]}


@pytest.mark.parametrize(
    ("before", "after", "parameters", "status"),
    [
        ("reproduced", "clean", {}, 0),
        (("reproduced", 100), ("reproduced", 200), {}, 0),
        (("reproduced", 200), ("reproduced", 100), {}, 1),
        ("clean", "inconclusive", {}, 2),
        ("reproduced", "clean", {"width": 2}, 2),
    ],
)
def test_the_exit_status_of_compare(casebook, make_run, tmp_path, before, after, parameters, status):
    old = make_run(tmp_path, {"one": before}, parameters={"width": 1})
    assert casebook("compare", old, make_run(tmp_path, {"one": after}, parameters=parameters)).returncode == status


@given(st.integers(2, 40), st.data())
def test_the_first_change_is_bracketed_by_the_nearest_decided_releases(count, data):
    change = data.draw(st.integers(1, count - 1))
    broken = data.draw(st.sets(st.integers(0, count - 1))) - {0, count - 1}
    decided = [position for position in range(count) if position not in broken]
    found = changes(count, lambda position: None if position in broken else position >= change)
    assert found == [(max(p for p in decided if p < change), min(p for p in decided if p >= change))]


@given(st.integers(3, 40), st.data())
def test_a_fault_that_came_and_went_between_healthy_ends_is_bracketed_on_both_sides(count, data):
    came = data.draw(st.integers(1, count - 2))
    faulty = range(came, data.draw(st.integers(came + 1, count - 1)))
    broken, tried = data.draw(st.sets(st.integers(1, count - 2))), []
    found = changes(count, lambda at: tried.append(at) or (None if at in broken else at in faulty))
    good, bad = [it for it in range(count) if it not in {*broken, *faulty}], sorted({*faulty} - broken)
    sides = bad and [(max(it for it in good if it < came), bad[0]), (bad[-1], min(it for it in good if it > came))]
    assert found == sides and len(tried) == len(set(tried))


def test_a_zip_and_its_folder_are_one_run_even_when_added_at_once(casebook, make_run, tmp_path):
    script = {"output_type": "display_data", "data": {"text/html": "<script>1</script>", "text/plain": "text"}}
    run = make_run(tmp_path / "mine", {"one": "clean"}, outputs=[script])
    (run / "notes.sh").write_text("not part of a run")
    archive = shutil.make_archive(tmp_path / "run", "zip", run.parent)
    with ThreadPoolExecutor() as pool:
        assert [done.returncode for done in pool.map(lambda p: casebook("add", p, cwd=tmp_path), [run, archive])] == [
            0,
            0,
        ]
    [published] = (tmp_path / "results").iterdir()
    assert sorted(path.name for path in published.rglob("*.*")) == ["one.ipynb", "one.json", "run.json"]
    assert "script" not in (published / "cases" / "one.ipynb").read_text()


def test_a_fresh_control_replaces_the_old_one_unless_it_has_fewer_cases(casebook, make_run, tmp_path):
    counts = []
    for cases, vendor in [("ab", "cpu"), ("ab", "cpu"), ("a", "cpu"), ("a", "amd"), ("a", "amd")]:
        casebook("add", make_run(tmp_path / "mine", dict.fromkeys(cases, "clean"), vendor=vendor), cwd=tmp_path)
        counts.append(len(list((tmp_path / "results").iterdir())))
    assert counts == [1, 1, 2, 3, 4]


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def link_out(run):
    (run / "cases/one.ipynb").rename(run.parent / "elsewhere")
    (run / "cases/one.ipynb").symlink_to(run.parent / "elsewhere")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: edit(run / "run.json", '"format":1', '"format":2'), "has format 2"),
        (lambda run: (run / "cases/one.json").write_text('{"case": "on'), "one.json is damaged"),
        (lambda run: edit(run / "cases/one.json", '"one"', '"../../x"'), "one.json is damaged"),
        (lambda run: edit(run / "cases/one.json", "why", "\\ud800"), "one.json is damaged"),
        (lambda run: edit(run / "cases/one.json", "why", "/home/alice/x"), "names a home folder"),
        (lambda run: (run / "cases/one.ipynb").write_text('{"cells": [1]}'), "one.ipynb is damaged"),
        (lambda run: (run / "cases/one.ipynb").write_text(" " * 7_000_000), "larger than"),
        (link_out, "not a plain file"),
    ],
)
def test_a_damaged_run_is_named_and_not_published(casebook, make_run, tmp_path, damage, message):
    damage(run := make_run(tmp_path / "mine", {"one": "clean"}))
    done = casebook("add", run, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines()), (tmp_path / "results").exists()) == (2, 1, False)
    assert message in done.stderr


@pytest.mark.parametrize(("name", "size", "message"), [("../out", 1, "outside"), ("cases/a.json", 10**8, "unpacks")])
def test_a_zip_cannot_write_outside_or_fill_the_disk(casebook, tmp_path, name, size, message):
    with zipfile.ZipFile(tmp_path / "run.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(FORMAT_1 / "run.json", "run.json")
        archive.writestr(name, b" " * size)
    done = casebook("add", "run.zip", cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.zip"]


@pytest.mark.parametrize("vendor", ["amd", "cpu"])
@pytest.mark.parametrize("revised", [False, True])
@pytest.mark.parametrize("verdicts", [("reproduced", "inconclusive"), ("clean", "inconclusive"), ("clean", "skipped")])
def test_a_run_that_decided_nothing_displaces_nothing(make_run, tmp_path, vendor, revised, verdicts):
    old = load_run(make_run(tmp_path / "results", {"one": verdicts[0]}, vendor=vendor))
    new = load_run(make_run(tmp_path / "mine", {"one": verdicts[1]}, vendor=vendor, stale=revised))
    assert outdated_by(new, tmp_path / "results") == []
    assert Tables([], [old, new]).stacks[0].results["one"].run == old


def survey(make_run, folder, cells, **stack):
    """A stored survey with these `{operator: {state: cells}}`."""
    run = load_run(make_run(folder, {SURVEY: "clean"}, parameters={"operators": ",".join(cells)}, **stack))
    findings = [
        Finding(
            case=SURVEY,
            check=f"{operator} forward",
            evidence=run.stack.evidence,
            verdict="reproduced" if "wrong" in states else "clean",
            survey=Surveyed(operator=operator, backward=False, cells=states),
        )
        for operator, states in cells.items()
    ]
    save_case(run.folder, run.cases[SURVEY].model_copy(update={"findings": findings}), {"cells": []})
    return load_run(run.folder)


SURVEY, WRONG, SMALL = "operator-survey", {"right": ["small a"], "wrong": ["2^20 b"]}, {"right": ["small a"]}


@pytest.mark.parametrize("stack", [{"vendor": "cpu"}, {"emulate": "gfx1201"}, {}], ids=["control", "emulated", "card"])
@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ({"mm": WRONG}, {"softmax": SMALL}, {"mm forward": "reproduced", "softmax forward": "clean"}),
        ({"mm": WRONG}, {"softmax": WRONG}, {"mm forward": "reproduced", "softmax forward": "reproduced"}),
        ({"mm": SMALL}, {"softmax": SMALL}, {"mm forward": "clean", "softmax forward": "clean"}),
        ({"mm": WRONG}, {"mm": SMALL}, {"mm forward": "reproduced"}),
    ],
)
def test_a_survey_displaces_only_what_it_tried_again(make_run, tmp_path, stack, first, second, shown):
    old, new = survey(make_run, tmp_path / "results", first, **stack), survey(make_run, tmp_path, second, **stack)
    assert outdated_by(new, tmp_path / "results") == []
    [known] = gather([], [old, new])
    kept = [found for result in (*known.others[SURVEY], known.results[SURVEY]) for found in result.record.findings]
    assert {found.check: found.verdict for found in kept} == shown
    assert known.results[SURVEY].record.verdict == max(shown.values())
    page = Renderer(tmp_path).html("stack.page", known, {}, [])
    assert all(check in page for check in shown)


@pytest.mark.parametrize(("vendor", "verdict", "deleted"), [("cpu", "clean", 1), ("amd", "reproduced", 0)])
def test_a_newer_verdict_on_the_same_check_displaces_all_but_a_cards(make_run, tmp_path, vendor, verdict, deleted):
    old = survey(make_run, tmp_path / "results", {"mm": WRONG}, vendor=vendor)
    new = survey(make_run, tmp_path, {"mm": {"right": ["small a", "2^20 b"]}, "softmax": SMALL}, vendor=vendor)
    assert len(outdated_by(new, tmp_path / "results")) == deleted
    assert gather([], [old, new])[0].results[SURVEY].record.verdict == verdict


def test_a_strangers_secrets_are_not_published(casebook, make_run, tmp_path):
    said = f"https://ada:hunter2@10.1.2.3/a refused hf_{'Zq7' * 11}, under ROCm 6.4.0.1"
    outputs = [{"output_type": "stream", "name": "stdout", "text": [said]}]
    packages = {"nvidia-cublas-cu12": "12.4.5.8"}
    run = make_run(tmp_path / "theirs", {"one": "clean"}, reason=said, outputs=outputs, packages=packages)
    assert [casebook("add", run, cwd=tmp_path).returncode for _ in range(2)] == [0, 0]
    [published] = load_runs([tmp_path / "results"])[0]
    scrubbed = "https://<secret>@<address>/a refused <secret>, under ROCm 6.4.0.1"
    assert (published.findings[0].reason, published.stack.packages) == (scrubbed, packages)
    assert read_cells(published.notebook_path("one"))[0].outputs == [scrubbed]
    assert casebook("add", shutil.copytree(run, tmp_path / "results/by-hand"), cwd=tmp_path).returncode == 2


def test_every_finding_is_a_row_of_a_data_frame(make_run, tmp_path):
    run = make_run(tmp_path, {"one": ("reproduced", 101), "two": "clean"})
    for table in (results(tmp_path), results(str(run))):
        assert table.query("first_bad > 100")[["case", "arch"]].values.tolist() == [["one", "gfx1100"]]
        assert table["started"].dt.year.tolist() == [2026, 2026]
    assert {"device", "emulated", "reported"} <= set(results()["evidence"])


def test_the_data_frame_says_which_findings_a_newer_run_has_replaced(make_run, tmp_path):
    for verdict in ("reproduced", "clean", "inconclusive"):
        make_run(tmp_path, {"one": verdict}, emulate="gfx1100")
    table = results(tmp_path)
    assert table["current"].tolist() == [False, True, False]
    assert table["case_verdict"].dropna().tolist() == ["clean"]
