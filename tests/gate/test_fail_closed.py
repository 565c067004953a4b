"""No command exits 0 about what it did not check."""

import json

import junitparser
import pytest

from casebook.runs.store import load_runs

ABORTS = "import os, torch\ntorch.nn.functional.conv2d = torch.conv2d = lambda *_, **__: os.abort()"
NO_TORCH = "import sys; sys.modules['torch'] = None"


def test_a_crash_is_the_stacks_fault_but_not_the_cases(casebook, python_with, tmp_path):
    done = casebook("run", "conv2d-windows", "--python", python_with(ABORTS), "--json", cwd=tmp_path)
    assert done.returncode == 1
    assert "reproduced" not in [
        it["verdict"] for it in json.loads(done.stdout)["findings"] if it["evidence"] == "device"
    ]


def test_a_run_that_skips_every_check_could_not_tell(casebook, python_with, tmp_path):
    done = casebook("run", "layer-norm-gradients", "--python", python_with(NO_TORCH), cwd=tmp_path)
    assert (done.returncode, "the stack has no torch" in done.stderr) == (2, True)


def test_a_script_that_is_no_case_is_not_executed(casebook, tmp_path):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    done = casebook("run", "train.py", cwd=tmp_path)
    assert (done.returncode, "casebook hunt train.py" in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_resume_tests_another_python_that_describes_itself_alike(casebook, project, quick_python):
    runs = [casebook("run", "one", "--resume", "--python", quick_python(EDGE=edge), cwd=project) for edge in (500, 50)]
    assert [done.returncode for done in runs] == [0, 1]
    assert [run.cases["one"].verdict for run in load_runs([project / "runs"])[0]] == ["clean", "reproduced"]


def stacks(project, *commands):
    tables = [f"[stacks.r{number}]\npython = {json.dumps(command)}\n" for number, command in enumerate(commands)]
    (project / "stacks.toml").write_text("".join(tables))


@pytest.mark.parametrize("when", ["in a check", "as torch loads"])
def test_bisect_takes_a_crash_for_the_change(casebook, project, quick_python, when):
    crashing = project / ("notebooks/one.py" if when == "in a check" else "pretend/torch.py")
    before = "    if os.path" if when == "in a check" else "_archs = "
    indent = " " * (len(before) - len(before.lstrip()))
    crashing.write_text(crashing.read_text().replace(before, f"{indent}'CRASH' in os.environ and os.abort()\n{before}"))
    stacks(project, quick_python(), quick_python(), quick_python(CRASH=1))
    done = casebook("bisect", "one", "--json", cwd=project)
    assert (done.returncode, json.loads(done.stdout)["first_changed"]) == (1, "r2")


def test_bisect_cannot_clear_a_newest_stack_that_it_did_not_reach(casebook, project, quick_python):
    stacks(project, quick_python(), quick_python(), "no-such-python")
    done = casebook("bisect", "one", "--json", cwd=project)
    assert (done.returncode, json.loads(done.stdout)["undecided"]) == (2, ["r2"])


@pytest.mark.parametrize(
    ("out_of_reach", "edge", "status", "on_both"), [("too few rows", 500, 2, None), ("", 50, 0, [True])]
)
def test_bisect_says_what_both_ends_have_in_common(
    casebook, project, quick_python, out_of_reach, edge, status, on_both
):
    notebook = project / "notebooks/one.py"
    notebook.write_text(notebook.read_text().replace('"torch")))', f'"torch")), out_of_reach={out_of_reach!r})'))
    stacks(project, quick_python(EDGE=edge), quick_python(EDGE=edge))
    done = casebook("bisect", "one", "--json", cwd=project)
    changes = [change["on_both"] for change in json.loads(done.stdout)["changes"]] if done.stdout else None
    assert (done.returncode, changes) == (status, on_both)


@pytest.mark.slow
def test_bisect_reuses_stored_results_and_never_overwrites_them(casebook, project, quick_python):
    stacks(project, quick_python(), quick_python(EDGE=50))
    for size in (100, 30, 100):
        casebook("bisect", "one", "-p", f"size={size}", cwd=project)
    assert sorted(run.cases["one"].parameters["size"] for run in load_runs([project / "runs"])[0]) == [30, 30, 100, 100]


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("crashed: killed by SIGABRT", 1),
        ("at rows = 4: timed out: no answer in 120 s", 1),
        ("error: RuntimeError: HIP error: invalid device function", 1),
        ("out of memory: the system killed the worker for want of memory", 2),
    ],
)
def test_compare_sees_a_clean_check_that_now_fails_in_another_way(casebook, make_run, tmp_path, reason, status):
    old = make_run(tmp_path, {"one": "clean", "two": "clean"})
    new = make_run(tmp_path, {"one": "inconclusive", "two": "clean"}, reason=reason)
    assert casebook("compare", old, new).returncode == status


@pytest.mark.parametrize(
    ("verdicts", "changed", "words"),
    [
        ({"one": "clean", "two": "clean"}, {"vendor": "cpu"}, "is a CPU"),
        ({"one": "clean", "two": "clean"}, {"emulate": "gfx1201"}, "is an emulator"),
        ({"one": "clean"}, {}, "missing two"),
        ({"one": "clean", "two": "skipped"}, {}, "clean, then skipped"),
    ],
)
def test_compare_needs_both_runs_to_test_the_same(casebook, make_run, tmp_path, verdicts, changed, words):
    runs = make_run(tmp_path, {"one": "clean", "two": "clean"}), make_run(tmp_path, verdicts, **changed)
    done = casebook("compare", *runs)
    assert (done.returncode, words in done.stderr) == (2, True)
    assert casebook("compare", *runs, "--allow-differences").returncode == 0


def test_other_parameters_in_one_case_of_two_keep_the_gate_shut(casebook, make_run, tmp_path):
    old, new = (make_run(tmp_path, {"one": "clean", "two": "clean"}, parameters={"width": 1}) for _ in range(2))
    assert casebook("compare", old, new).returncode == 0
    record = new / "cases/two.json"
    record.write_text(record.read_text().replace('"width": 1', '"width": 2'))
    done = casebook("compare", old, new)
    assert (done.returncode, "another width" in done.stderr) == (2, True)


def test_compare_writes_reports_and_heeds_accepted_faults(casebook, make_run, tmp_path):
    old = make_run(tmp_path, {"one": "clean", "two": "clean", "three": "clean"})
    hostile = "a | b `<img src=x>` @everyone\n\x1b[31m</failure>"
    new = make_run(tmp_path, {"one": "reproduced", "two": "reproduced", "three": "clean"}, reason=hostile)
    (tmp_path / "known.toml").write_text('[[accept]]\ncase = "one"\nreason = "we chunk our batches"')
    flags = ["--accept", "known.toml", "--markdown", "out/gate.md", "--junit", "out/gate.xml"]
    assert casebook("compare", old, new, *flags, cwd=tmp_path).returncode == 1
    [suite] = junitparser.JUnitXml.fromfile(str(tmp_path / "out/gate.xml"))
    assert (suite.tests, suite.failures, suite.skipped) == (3, 1, 1)
    [row] = [line for line in (tmp_path / "out/gate.md").read_text().splitlines() if "**regressed**" in line]
    assert row.endswith("| `a \\| b '<img src=x>' @everyone [31m</failure>` |")

    (tmp_path / "known.toml").write_text('[[accept]]\ncase = "one"\n[[accept]]\ncase = "t*"', encoding="utf-16")
    done = casebook("compare", old, new, *flags, "--json", cwd=tmp_path)
    assert (done.returncode, len(json.loads(done.stdout)["accepted"])) == (0, 2)


@pytest.mark.parametrize("text", ['[[accept]]\nreason = "all"', '[[accept]]\ncsae = "one"', "accept = ["])
def test_a_file_of_accepted_faults_that_says_nothing_clear_is_refused(casebook, make_run, tmp_path, text):
    (tmp_path / "known.toml").write_text(text)
    run = make_run(tmp_path, {"one": "clean"})
    done = casebook("compare", run, run, "--accept", tmp_path / "known.toml")
    assert (done.returncode, "known.toml" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(("name", "alone"), [("librocblas.so.5", True), ("librocblas.so.5", False), ("a.txt", False)])
def test_targets_does_not_vouch_for_a_path_without_gpu_code(casebook, tmp_path, name, alone):
    (tmp_path / name).touch()
    assert casebook("targets", tmp_path / name if alone else tmp_path, "--need", "gfx1100").returncode == 2
