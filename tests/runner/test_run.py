import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from casebook.cases import all_cases
from casebook.cases.parameters import STACK_PARAMETERS, declared_parameters
from casebook.cli.run_table import print_run
from casebook.runs.exhibits import Recorded
from casebook.runs.outputs import read_cells
from casebook.runs.store import load_run, load_runs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mlp-large-bach"], 'Did you mean "mlp-large-batch"?'),
        (["mlp-large-batch", "-p", "widht=3"], 'mlp-large-batch has no parameter "widht". Did you mean "width"?'),
        (["mlp-large-batch", "-p", "width=wide"], "width must be a whole number"),
        (["mlp-large-batch", "-p", "width=-4"], "width must be at least 2"),
        (["mlp-large-batch", "-p", "dtype=float13"], "one of float32"),
        (["mlp-large-batch", "-p", "width"], "NAME=VALUE"),
        (["one", "--device", "tpu"], 'no device "tpu"'),
        (["one", "--python", "no-such-python"], "cannot be started"),
        (["one", "--python", "false"], "no Python 3.8 or newer answered"),
        (["one", "--python", "'"], "cannot be read"),
        (["one", "--python", ""], "is empty"),
        (["one", "--stacks", "absent.toml"], "no stacks file"),
        (["one", "--stacks", "stacks.toml", "--only", "rocm-10-3"], "Did you mean"),
        (["one", "-p", "emulate=gfx9999"], "gfx9999"),
        (["one", "-p", "rocm=7.2.4"], "needs --emulate"),
        (["one", "--no-such-flag"], "--no-such-flag"),
    ],
)
def test_bad_input_gets_one_line_and_stores_nothing(casebook, project, arguments, message):
    done = casebook("run", *arguments, cwd=project)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr
    assert not list(project.glob("runs/*"))


def test_a_gpu_that_is_not_there_is_refused(casebook, project, quick_python):
    done = casebook("run", "one", "--python", quick_python(), "--device", "cuda:3", cwd=project)
    assert (done.returncode, "sees 0 GPUs" in done.stderr) == (2, True)


def test_list_has_the_books_cases_and_the_folders(casebook, project):
    cases = {case["name"]: case for case in json.loads(casebook("list", "--json", cwd=project).stdout)["cases"]}
    assert (cases["mlp-large-batch"]["parameters"]["width"], cases["one"]["title"]) == (1920, "Tiny")


def test_cases_share_the_gpus_that_are_alike_and_the_run_names_no_machine(casebook, project, quick_python):
    python = quick_python(GPUS="gfx1201 gfx1036 gfx1201", ROCM="7.2.1", EDGE=40, HOME="/srv/people/alice")
    done = casebook("run", "one", "two", "--python", python, "--json", cwd=project)
    run = json.loads(done.stdout)
    assert (done.returncode, run["format"]) == (1, 1)
    assert [run["stack"][key] for key in ("vendor", "arch", "rocm")] == ["amd", "gfx1201", "7.2.1"]
    assert sorted(finding["reason"].split(": ")[1] for finding in run["findings"]) == ["cuda:0 in ~/x", "cuda:2 in ~/x"]
    stored = "".join(path.read_text() for path in project.glob("runs/**/*.*"))
    assert not [private for private in ("alice", str(project), sys.prefix) if private in stored]


def test_a_broken_notebook_is_reported_and_keeps_its_findings(casebook, project, quick_python):
    done = casebook("run", "one", "-p", "note=break", "--python", quick_python(), "--json", cwd=project)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert [finding["verdict"] for finding in json.loads(done.stdout)["findings"]] == ["clean", "inconclusive"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_keeps_its_cases_leaves_no_process_and_resumes(casebook, project, quick_python, stop):
    (hold := project / "hold").touch()
    arguments = ["run", "one", "two", "--python", quick_python(HOLD_two=hold)]
    runner = subprocess.Popen(
        [sys.executable, "-m", "casebook", *arguments],
        cwd=project,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    while not hold.read_text():
        assert runner.poll() is None
        time.sleep(0.1)
    family = psutil.Process(runner.pid).children(recursive=True)
    assert int(hold.read_text()) in [process.pid for process in family]
    runner.send_signal(stop)
    assert "Traceback" not in runner.communicate(timeout=30)[1]
    assert runner.returncode in (130, -signal.SIGKILL)
    assert [p for p in psutil.wait_procs(family, timeout=5)[1] if p.status() != psutil.STATUS_ZOMBIE] == []
    [run], _ = load_runs([project / "runs"])
    assert list(run.cases) == ["one"]

    hold.unlink()
    finished_at = run.notebook_path("one").stat().st_mtime_ns
    casebook(*arguments, "--resume", cwd=project)
    assert run.notebook_path("one").stat().st_mtime_ns == finished_at
    assert [list(run.cases) for run in load_runs([project / "runs"])[0]] == [["one", "two"]]


def write_stacks(path, commands, encoding="utf-8"):
    tables = [f"[stacks.{name}]\r\npython = {json.dumps(command)}\r\n" for name, command in commands.items()]
    path.write_bytes("".join(tables).encode(encoding))


def test_one_broken_stack_does_not_cost_the_others(casebook, project, quick_python):
    write_stacks(project / "s.toml", {"broken": "false", "good": quick_python()}, "utf-16")
    done = casebook("run", "one", "--stacks", "s.toml", "--json", cwd=project)
    matrix = json.loads(done.stdout)
    assert (done.returncode, [run["name"] for run in matrix["runs"]]) == (2, ["good"])
    assert matrix["problems"][0].startswith("broken:")


def test_bisect_finds_the_first_bad_release_and_steps_over_a_broken_one(casebook, project, quick_python):
    commands = {f"r{n}": quick_python(EDGE=50 if n >= 6 else 1000) for n in range(9)} | {"r4": "false"}
    write_stacks(project / "stacks.toml", commands)
    done = casebook("bisect", "one", "--json", cwd=project)
    found = json.loads(done.stdout)
    assert (done.returncode, found["last_same"], found["first_changed"]) == (1, "r5", "r6")
    assert len(found["runs"]) <= 5


@pytest.mark.slow
def test_bisect_finds_a_fault_that_came_and_went(casebook, project, quick_python):
    write_stacks(project / "stacks.toml", {f"r{n}": quick_python(EDGE=50 if n == 1 else 1000) for n in range(4)})
    done = casebook("bisect", "one", "--json", cwd=project)
    found = json.loads(done.stdout)
    assert [done.returncode, *(found[key] for key in ("last_same", "first_changed", "changed_back"))] == [
        1,
        "r0",
        "r1",
        "r2",
    ]


def test_a_notebook_runs_under_plain_papermill(project, quick_python):
    tools = Path(sys.executable).parent
    subprocess.run([tools / "jupytext", "--to", "ipynb", "one.py"], cwd=project / "notebooks", check=True)
    parameters = ["-p", "size", "30", "-p", "python", quick_python(EDGE=20)]
    subprocess.run([tools / "papermill", "notebooks/one.ipynb", "out.ipynb", *parameters], cwd=project, check=True)
    outputs = [output for cell in read_cells(project / "out.ipynb") for output in cell.outputs]
    assert [it.finding.boundary.first_bad for it in outputs if isinstance(it, Recorded)] == [21]


def test_every_notebook_can_name_its_stack():
    assert all(declared_parameters(case).keys() >= set(STACK_PARAMETERS) for case in all_cases())


def test_a_new_case_runs_as_it_is_and_is_never_overwritten(casebook, tmp_path):
    assert casebook("new", "fresh", cwd=tmp_path).returncode == 0
    done = casebook("run", "fresh", "-p", "rows=64", "--device", "cpu", "--json", cwd=tmp_path)
    findings = json.loads(done.stdout)["findings"]
    assert [(f["evidence"], f["verdict"]) for f in findings] == [("device", "clean"), ("model", "reproduced")]
    assert "1 planted reproduced" in done.stderr
    assert [casebook("new", name, cwd=tmp_path).returncode for name in ("fresh", "../out")] == [2, 2]


def test_several_cases_get_a_line_each_with_the_faults_first(make_run, tmp_path, capsys):
    run = load_run(make_run(tmp_path, {"a": "skipped", "b": "clean", "c": "reproduced"}))
    print_run(run, verbose=False)
    lines = [line.split()[:2] for line in capsys.readouterr().out.strip().splitlines()[:3]]
    assert lines == [["c", "FAULT"], ["b", "clean"], ["a", "skipped"]]
    print_run(run, verbose=True)
    assert capsys.readouterr().out.count(" rows ") == 3
