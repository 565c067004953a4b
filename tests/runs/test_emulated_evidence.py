"""What an emulated stack may and may not conclude. A stand-in plays the emulator, so that it can misbehave."""

import json
import shutil
import subprocess
import textwrap
from datetime import UTC, datetime
from pathlib import Path

import pytest

from casebook.cases import all_cases, find_case
from casebook.cases.facts import Scope
from casebook.cases.standing import assess
from casebook.gate.changes import caveat, compare_runs, stack_differences
from casebook.problems import CasebookError
from casebook.project import ROOT
from casebook.runner.plans import Plan
from casebook.runner.stacks_file import read_stacks
from casebook.runs.publication import destination, outdated_by
from casebook.runs.records import Header
from casebook.runs.store import load_run, load_runs
from casebook.site.chapters import _featured, chapter_page
from casebook.site.lookup import picker_script
from casebook.site.renderer import Renderer
from casebook.site.tables import Tables
from casebook.stack import Stack, inspect_stack
from casebook.stack.named import NamedStack

STAND_IN = """
import os, sys

class Emulator:
    facts = {"target": "gfx1201", "card": "Radeon RX 9070 XT", "rocm": os.environ.get("RELEASE", "7.2.4"),
             "origin": "Debian", "libraries": {"rocBLAS": os.environ.get("RELEASE", "7.2.4") + "-1"}}
    done, has_bridge = {}, False

    def new_lacks(self):
        return []

    def take_activity(self):
        done, self.done = self.done, {}
        return {"on_amd": {}, "on_cpu": {}, "kernels": [], "lacks": [], **done}

sys.modules["casebook_emulator"] = Emulator()
"""

HEAD = """\
# %% tags=["parameters"]
device = "auto"
python = ""
timeout = 60.0

# %%
from casebook import find_edge, is_wrong_or_crashed, open_case, repeat

case = open_case("rules", globals())
stack = case.stack("torch")


def work(rows=1, amd="addmm", cpu="relu", lacks="", dies="", attempt=0, waits=0):
    import os, sys, time

    if emulator := sys.modules.get("casebook_emulator"):
        kernel = {"name": "Cijk", "grid": [1, rows, 1], "block": [64, 1, 1], "launches": 1}
        emulator.done = {"on_cpu": {cpu: 1}, "lacks": [lacks] if lacks else []}
        emulator.done.update({"on_amd": {amd: {"rocBLAS": 1}}, "kernels": [kernel]} if amd else {})
    if dies:
        print(dies, file=sys.stderr, flush=True)
        os.abort()
    time.sleep(waits)
    return {"ok": rows <= int(os.environ.get("EDGE", 10))}


"""

# Each check: its code, its verdict, and words of its reason.
RULES = {
    "pass": ("case.record(NAME, stack.probe(work))", "clean", ""),
    "pass on the CPU": ("case.record(NAME, stack.probe(work, amd='', cpu='mm'))", "inconclusive", "mm ran on the CPU"),
    "suspect on the CPU": (
        "case.record(NAME, stack.probe(work, amd='convolution', cpu='addmm'))",
        "inconclusive",
        "addmm ran on the CPU",
    ),
    "no suspect": ("case.record(NAME, stack.probe(work, amd='convolution'))", "inconclusive", "suspect operators"),
    "swallowed lack": ("case.record(NAME, stack.probe(work, lacks='v_foo'))", "inconclusive", "lacks v_foo"),
    "lack that looks wrong": (
        "case.record(NAME, stack.probe(work, rows=11, lacks='v_foo'), signature=lambda o: not o.ok, control=right)",
        "inconclusive",
        "lacks v_foo",
    ),
    "fault": ("case.record(NAME, wrong, control=right)", "reproduced", ""),
    "fault alone": ("case.record(NAME, wrong)", "inconclusive", "no control"),
    "wrong control": ("case.record(NAME, wrong, control=wrong)", "inconclusive", "no control"),
    "control on the CPU": ("case.record(NAME, wrong, control=stack.probe(work, amd=''))", "inconclusive", "no control"),
    "control of other work": (
        "case.record(NAME, wrong, control=stack.probe(work, amd='convolution'))",
        "inconclusive",
        "no control",
    ),
    "fault on the CPU": (
        "case.record(NAME, stack.probe(work, rows=11, amd=''), control=right)",
        "inconclusive",
        "no AMD kernel ran",
    ),
    "edge": ("case.record(NAME, find_edge(work, 'rows', range(1, 30), on=stack))", "reproduced", "rows = 11"),
    "no good side": ("case.record(NAME, find_edge(work, 'rows', range(11, 30), on=stack))", "inconclusive", "control"),
    "no edge": ("case.record(NAME, find_edge(work, 'rows', range(1, 9), on=stack))", "clean", ""),
    "stray access": (
        "case.record(NAME, stack.probe(work, dies='Memory access fault by GPU node-1'), **crash)",
        "reproduced",
        "SIGABRT",
    ),
    "other crash": ("case.record(NAME, stack.probe(work, dies='oops'), **crash)", "inconclusive", "emulator itself"),
    "hang": (
        "case.record(NAME, stack.probe(work, waits=9, timeout=0.02), signature=lambda o: not o.ok, control=right)",
        "inconclusive",
        "no answer in 0.2 s",
    ),
    "race": ("case.record(NAME, repeat(work, 3, on=stack))", "inconclusive", "no timing"),
    "own pass": ("stack.probe(work); case.conclude(NAME, 'device', 'clean', 'fine')", "clean", ""),
    "own pass on the CPU": (
        "stack.probe(work, amd=''); case.conclude(NAME, 'device', 'clean', 'fine')",
        "inconclusive",
        "ran on the CPU",
    ),
    "own pass past a lack": (
        "stack.probe(work); stack.probe(work, lacks='v_foo'); case.conclude(NAME, 'device', 'clean', 'fine')",
        "inconclusive",
        "v_foo",
    ),
    "own fault alone": (
        "stack.probe(work); case.conclude(NAME, 'device', 'reproduced', 'x')",
        "inconclusive",
        "control",
    ),
    "own fault": (
        "stack.probe(work); case.conclude(NAME, 'device', 'reproduced', 'x', control=right)",
        "reproduced",
        "",
    ),
}
SET_UP = """
right, wrong = stack.probe(work), stack.probe(work, rows=11)
crash = {"signature": is_wrong_or_crashed, "control": right}
assert case.emulated and right.activity.kernels[0].grid == (1, 1, 1)
case.say("from the stack", evidence="device")
case.record("planted", stack.planted(work).probe(work, rows=11))
"""
SEARCH = "case.record('rows', find_edge(work, 'rows', range(1, 30), on=stack))"


def write_case(folder, code, facts=""):
    (folder / "notebooks").mkdir(exist_ok=True)
    (folder / "notebooks/rules.py").write_text(HEAD + code + "\n")
    (folder / "notebooks/rules.toml").write_text(f'title = "Rules"\n{facts}\nhunt.operators = ["mm", "addmm"]\n')


@pytest.fixture
def stand_in(quick_python, tmp_path):
    (tmp_path / "pretend" / "sitecustomize.py").write_text(STAND_IN)
    return quick_python


def test_each_rule_both_ways(casebook, stand_in, tmp_path):
    checks = "\n".join(code.replace("NAME", repr(name)) for name, (code, _, _) in RULES.items())
    write_case(tmp_path, SET_UP + checks)
    done = casebook("run", "rules", "--python", stand_in(), "--json", cwd=tmp_path)
    run = json.loads(done.stdout)
    assert (done.returncode, run["format"], run["errors"]) == (1, 2, {})
    found = {finding["check"]: finding for finding in run["findings"]}
    planted = found.pop("planted")
    assert (planted["evidence"], planted["verdict"]) == ("model", "reproduced")
    assert {name: found[name]["verdict"] for name in found} == {name: rule[1] for name, rule in RULES.items()}
    assert [name for name, rule in RULES.items() if rule[2] not in found[name]["reason"]] == []
    assert {finding["evidence"] for finding in found.values()} == {"emulated"}
    assert found["pass"]["operators"] == {"on_amd": {"addmm": {"rocBLAS": 1}}, "on_cpu": {"relu": 1}}
    assert found["no good side"]["boundary"] is None and "relu" in run["operators"]["on_cpu"]
    assert run["stack"]["emulator"]["libraries"] == {"rocBLAS": "7.2.4-1"} and "Radeon" not in done.stdout
    assert '"evidence": "device"' not in next(tmp_path.glob("runs/*/cases/rules.ipynb")).read_text()


@pytest.mark.parametrize(
    ("code", "facts", "status", "words"),
    [
        ("case.record('x', stack.probe(work))", "", 0, "1 passed, 0 failed, 0 unchecked"),
        (
            "case.record('x', stack.probe(work))",
            'beyond_emulators = "it is a race"',
            2,
            "0 passed, 0 failed, 1 unchecked",
        ),
        ("case.record('x', stack.probe(work)); 1 / 0", "", 2, "ZeroDivisionError"),
    ],
)
def test_the_summary_and_the_status(casebook, stand_in, tmp_path, code, facts, status, words):
    write_case(tmp_path, code, facts)
    done = casebook("run", "rules", "--python", stand_in(), cwd=tmp_path)
    assert done.returncode == status and words in done.stdout
    assert "AMD's kernels, emulated (gfx1201, Debian's build of ROCm 7.2.4)" in done.stdout
    assert "On AMD's kernels: addmm (rocBLAS).\nNot tested, since the CPU ran them: relu." in done.stdout
    assert "control, not" not in done.stdout


def raise_unsupported():
    raise type("Unsupported", (Exception,), {})("cooperative launches")


def test_a_stack_notices_the_emulator_by_itself(stand_in):
    with Stack(stand_in(), "cuda:0") as stack:
        outcome = stack.probe(raise_unsupported)
    assert (outcome.status, outcome.evidence) == ("unsupported", "emulated") and "cooperative" in outcome.reason
    with Stack(preload=()) as stack:
        outcome = stack.probe(raise_unsupported)
    assert (outcome.status, outcome.evidence, outcome.activity) == ("error", "device", None)
    with pytest.raises(CasebookError, match="no CPU control"):
        inspect_stack(stand_in(), "cpu")


@pytest.mark.parametrize(
    ("variables", "evidence"),
    [
        ({}, "device"),
        ({"HSA_TOOLS_LIB": "/opt/rocm/lib/librocjitsu_dbi_hooks.so"}, "device"),
        ({"HSA_TOOLS_LIB": "/opt/rocm/lib/librocjitsu_hooks.so"}, "emulated"),
        ({"LD_PRELOAD": "/absent/librocjitsu_kmd.so"}, "emulated"),
        ({"ROCJITSU_RUNTIME_DIR": "/run/rocjitsu"}, "emulated"),
        ({"MIRAGE_SESSION": "s1"}, "emulated"),
    ],
)
def test_amds_own_emulator_is_not_a_card(quick_python, variables, evidence):
    facts = inspect_stack(quick_python(GPUS="gfx950", **variables)).facts
    assert ("emulated" if "emulator" in facts else "device") == evidence
    assert (facts["device"] == "Pretend") == (evidence == "device")


def test_rocjitsu_is_seen_though_it_leaves_no_variable(casebook, quick_python, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    library = tmp_path / "librocjitsu.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=b"int x;", check=True)
    (tmp_path / "pretend" / "sitecustomize.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    write_case(tmp_path, SEARCH + "\ncase.record('alone', stack.probe(work, rows=11))")
    done = casebook("run", "rules", "--python", quick_python(GPUS="gfx950", ROCM="7.14"), "--json", cwd=tmp_path)
    run = json.loads(done.stdout)
    assert (done.returncode, run["stack"]["emulator"]["name"]) == (1, "rocjitsu")
    found = [(finding["evidence"], finding["verdict"]) for finding in run["findings"]]
    assert found == [("emulated", "reproduced"), ("emulated", "inconclusive")]


def test_bisect_finds_the_release_and_says_that_it_is_emulated(casebook, stand_in, tmp_path):
    write_case(tmp_path, SEARCH)
    stacks = {"old": stand_in(RELEASE="7.1.1", EDGE=99), "new": stand_in()}
    tables = [f"[stacks.{name}]\npython = {json.dumps(python)}" for name, python in stacks.items()]
    (tmp_path / "stacks.toml").write_text("\n".join(tables))
    done = casebook("bisect", "rules", "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (done.returncode, found["first_changed"]) == (1, "new") and "Both stacks are emulated" in found["caveat"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--rocm 7.2.4", "needs --emulate"),
        ("--emulate gfx1201 --python true", "cannot be emulated"),
        ("--emulate gfx1201 --device cpu", "Give one"),
        ("--emulate gfx1201 -p device=cpu", "Give one"),
        ("--emulate gfx1201 --stacks stacks.toml", "go into its file"),
        ("--emulate gfx1201 --declared-only", "nothing to run"),
        ("--quick", "Add --emulate"),
        ("--emulate gfx9999", "gfx1201"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(casebook, project, options, words):
    done = casebook("run", "one", *options.split(), cwd=project)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and words in done.stderr


def test_a_stacks_file_has_the_same_keys_and_rules(tmp_path):
    def read(keys):
        (tmp_path / "s.toml").write_text("[stacks.a]\n" + textwrap.dedent(keys))
        return read_stacks(tmp_path / "s.toml")[0]

    assert read('emulate = "gfx1201"\nrocm = "7.1.1"').rocm == "7.1.1"
    assert read('emulate = "gfx1201"\npython = "x"').python == "x"
    for keys in ('rocm = "7.1.1"', 'emulate = "gfx1201"\ndevice = "cpu"'):
        with pytest.raises(CasebookError, match="Stack a: "):
            read(keys)


def test_the_emulator_runs_an_undeclared_case_only_by_name(tmp_path):
    write_case(tmp_path, "", 'emulator.libraries = ["rocblas"]')
    cases = [find_case(str(tmp_path / "notebooks/rules.py")), find_case("spinning-core")]
    emulated, every = NamedStack(name=None, emulate="gfx1201"), Plan(cases, {}, tmp_path, named=False)
    assert (every.cases_for(emulated), every.left_out(emulated)) == (cases[:1], ["spinning-core"])
    assert every.cases_for(NamedStack(name=None)) == Plan(cases, {}, tmp_path).cases_for(emulated) == cases
    assert every.cases_for(emulated.model_copy(update={"cases": ["spinning-core"]})) == cases[1:]


@pytest.mark.parametrize(
    ("emulate", "file", "old", "new"),
    [
        ("gfx1201", "cases/one.json", '"emulated"', '"device"'),
        (None, "cases/one.json", '"device"', '"emulated"'),
        ("gfx1201", "run.json", '"format":2', '"format":1'),
        ("gfx1201", "run.json", '"emulator":', '"other":'),
    ],
)
def test_a_run_cannot_mix_a_card_and_the_emulator(make_run, tmp_path, emulate, file, old, new):
    folder = make_run(tmp_path, {"one": "clean"}, emulate=emulate)
    load_run(folder)
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(CasebookError, match="damaged"):
        load_run(folder)


def test_format_1_is_written_as_it_was():
    folder = Path(__file__).parents[1] / "data" / "format-1-run"
    run = load_run(folder)
    assert run.header.model_dump(mode="json") == json.loads((folder / "run.json").read_text())
    assert Header(format=1, started=datetime.now(UTC), stack=run.stack).format == 1
    for published in load_runs([ROOT / "results"])[0]:
        assert destination(published, ROOT / "results") == published.folder


def test_compare_never_takes_an_emulated_pass_for_a_fix(make_run, tmp_path):
    def run(verdict, **stack):
        return load_run(make_run(tmp_path, {"one": verdict}, **stack))

    card, failing = run("reproduced", arch="gfx1201"), run("reproduced", emulate="gfx1201", rocm="7.1.1")
    passing = run("clean", emulate="gfx1201")
    kinds = [compare_runs(*pair)[0].status for pair in [(failing, passing), (passing, failing), (card, passing)]]
    assert kinds == ["fixed", "regressed", "not_compared"]
    assert "new stack is emulated" in caveat(card.stack, passing.stack) and caveat(card.stack, card.stack) is None
    assert stack_differences(card.stack, passing.stack)["rocBLAS"] == [None, "1-1"]


def test_an_emulated_run_replaces_only_its_own_repeat(make_run, tmp_path):
    make_run(tmp_path, {"one": "clean"}, arch="gfx1201", rocm="7.2.4")
    make_run(tmp_path, {"one": "clean"}, emulate="gfx1100")
    make_run(tmp_path, {"one": "clean"}, emulate="gfx1201", rocm="7.1.1")
    make_run(tmp_path, {"one": "reproduced"}, emulate="gfx1201")
    twin = make_run(tmp_path, {"one": "clean"}, emulate="gfx1201")
    new = load_run(make_run(tmp_path / ".new", {"one": "clean"}, emulate="gfx1201"))
    assert [run.folder for run in outdated_by(new, tmp_path)] == [twin]


def test_a_scope_may_have_several_ranges():
    case = find_case("cholesky-race").model_copy(update={"scope": Scope(rocm=["==7.2.4", ">=7.14,<7.15"])})
    standings = [assess(case, "gfx1201", rocm).standing for rocm in ("7.2.4", "7.10", "7.14.1")]
    assert standings == ["affected", "untested", "affected"]


MLP = "mlp-large-batch"


def picked(evidence, arch, rocm):
    picker = json.loads(picker_script(evidence).partition("=")[2].rstrip(";\n"))
    letters = picker["grid"][arch][picker["releases"].index(rocm)]
    return picker["answers"][ord(letters[[case["name"] for case in picker["cases"]].index(MLP)]) - ord("a")]


def test_emulated_runs_have_their_own_rows_and_never_overrule_a_card(make_run, tmp_path):
    make_run(tmp_path, {MLP: "clean"}, arch="gfx1200", rocm="7.2.4")
    make_run(tmp_path, {MLP: "reproduced"}, emulate="gfx1200")
    make_run(tmp_path, {MLP: "reproduced"}, emulate="gfx1151", rocm="9.9.9")
    make_run(tmp_path, {MLP: "clean"}, emulate="gfx1100", rocm="9.9.9")
    make_run(tmp_path, {MLP: "clean"}, emulate="gfx1201", rocm="7.1.1")
    evidence = Tables(all_cases(), load_runs([tmp_path])[0])
    assert [(mark.arch, mark.verdict) for mark in evidence.marks.measured] == [("gfx1200", "clean")]
    assert (len(evidence.marks.emulated), evidence.marks.controls) == (4, [])
    both = "AMD's kernels, emulated (gfx1200, Debian's build of ROCm 7.2.4): reproduced."
    assert picked(evidence, "gfx1200", "7.2.4") == ["not affected", "measured", both]
    assert picked(evidence, "gfx1151", "9.9.9")[:2] == ["affected", "emulated"]
    assert picked(evidence, "gfx1100", "9.9.9")[:2] == ["right when emulated", "emulated"]
    assert picked(evidence, "gfx1100", "9.9.9")[2].endswith("clean in addmm.")
    assert picked(evidence, "gfx1201", "7.1.1")[:2] == ["affected", "inferred"]


def test_a_chapter_is_told_from_the_best_run(make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case, published, local = find_case(MLP), tmp_path.resolve() / "results", tmp_path.resolve() / "runs"
    cpu = {"vendor": "cpu", "rocm": None}
    best_first = [
        (published, "reproduced", {}),
        (local, "reproduced", {"emulate": "gfx1200", "rocm": "7.1.1"}),
        (published, "reproduced", {"emulate": "gfx1201"}),
        (published, "reproduced", {"emulate": "gfx1200"}),
        (published, "reproduced", {"emulate": "gfx1201", "rocm": "7.1.1"}),
        (published, "clean", {"arch": "gfx942"}),
        (local, "clean", cpu),
        (published, "clean", {"emulate": "gfx1100"}),
        (local, "clean", {**cpu, "device": "Other", "parameters": {"width": 960}}),
        (published, "clean", {"vendor": "nvidia", "rocm": None}),
        (local, "inconclusive", {"arch": "gfx90a"}),
        (local, "inconclusive", {**cpu, "device": "Small", "parameters": {"width": 8}}),
    ]
    runs = [load_run(make_run(folder, {MLP: verdict}, **stack)) for folder, verdict, stack in best_first]
    assert [_featured(case, Tables([case], runs[start:]))[0].run for start in range(len(runs))] == runs


def test_a_card_that_poses_as_another_is_labelled_and_kept_apart(make_run, tmp_path):
    case, override = find_case(MLP), "HSA_OVERRIDE_GFX_VERSION=11.0.0"
    make_run(tmp_path, {MLP: "clean"})
    make_run(tmp_path, {MLP: "reproduced"}, override=override)
    evidence = Tables([case], load_runs([tmp_path])[0])
    rows = [(mark.override, mark.verdict) for mark in evidence.marks.measured]
    assert rows == [("", "clean"), (override, "reproduced")]
    assert picked(evidence, "gfx1100", "6.0.0")[:2] == ["not affected", "measured"]
    assert override in Renderer(tmp_path).html("tables.measured", evidence)
    assert override in Renderer(tmp_path).html("tables.history", case, evidence)
    assert override in Renderer(tmp_path).html("stack.page", evidence.stacks[0], evidence.cases, [])


def test_a_chapter_shows_the_parameters_that_ran(make_run, tmp_path):
    case, run = find_case(MLP), load_run(make_run(tmp_path, {MLP: "reproduced"}, parameters={"width": 64}))
    page = chapter_page(case, None, Tables([case], [run]), Renderer(tmp_path))
    assert "\nwidth = 64" in page and "width = 1920" not in page and "\nheight = 1080" in page
