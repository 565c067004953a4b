import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from casebook.cases import find_case
from casebook.gate.changes import compare_runs
from casebook.problems import CasebookError
from casebook.runner.plans import Plan
from casebook.runs.store import load_run
from casebook.stack.named import NamedStack
from casebook.survey.cells import ELEMENTS, MEASURED_AT, PACES, Cell, lines_of, ranked_cells
from casebook.survey.operators import BY_NAME
from casebook.survey.reproducer import fault_files
from casebook.survey.survey import chosen_operators
from casebook.worker.survey.checking import measure_growth

PLANTED = """
import os, random, torch
from torch.utils._python_dispatch import TorchDispatchMode
class Faulty(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name == "mv" and len(out) > 65536:
            out[65536:] = 0
        if name == "gelu_backward" and len(out) > 65535:
            os.abort()
        if name == "silu" and len(out) > 65000:
            raise RuntimeError("cuFFT error: HIPFFT_EXEC_FAILED")
        if name == "exp" and out.dtype == torch.bfloat16 and not args[0].is_contiguous():
            out *= 1.5
        if name == "tanh" and len(out) > 60000:
            raise RuntimeError("too many rows")
        if name == "sigmoid" and len(out) > 60000 and not os.path.exists(once := os.path.dirname(__file__) + "/once"):
            open(once, "w").close()
            out[-1] = 9
        if name == "relu" and len(out) > 65536:
            out[random.SystemRandom().sample(range(20, 65000), 150)] = 9
        if name == "amax" and args[1] == [0] and len(out) > 65536:
            out[65536:] = 0
        if name == "rsqrt" and len(out) > 100 and out.shape[1] > 600:
            out[100:] = 0
        return out
Faulty().__enter__()
"""
CHOSEN = ["operator-survey", "-p", "operators=mv,gelu,exp,tanh,sigmoid", "-p", "limits=2^16", "-p", "minutes=30"]
CHOSEN += ["-p", "gigabytes=0.1"]


@pytest.fixture(scope="module")
def surveys(casebook, tmp_path_factory):
    """The folder, and the finished command on a healthy stack and then on one with faults."""
    folder = tmp_path_factory.mktemp("survey")
    (folder / "sitecustomize.py").write_text(PLANTED)
    faulty = shlex.join(["env", f"PYTHONPATH={folder}:{os.environ.get('PYTHONPATH', '')}", sys.executable])
    quiet = {"OMP_NUM_THREADS": "1"}
    done = [casebook("run", *CHOSEN, "--json", *stack, cwd=folder, env=quiet) for stack in ([], ["--python", faulty])]
    return folder, faulty, done, [load_run(folder / json.loads(it.stdout)["run"]) for it in done]


def test_a_healthy_stack_raises_no_alarm(surveys):
    _, _, (done, _), (run, _) = surveys
    assert done.returncode == 0
    assert [it.verdict for it in run.findings if it.survey] == ["clean"] * 10


def test_each_fault_is_one_finding_with_its_edge(surveys):
    _, _, (_, done), (_, run) = surveys
    faults = {it.check: (it.boundary.axis, it.boundary.first_bad) for it in run.findings if it.shows_fault}
    assert done.returncode == 1
    assert faults == {
        "mv forward": ("rows", 65537),
        "mv backward": ("inner", 65537),  # the vector's gradient is such a product too
        "gelu backward": ("rows", 65536),
        "exp forward": ("layout", "transposed"),
    }


def test_a_refusal_is_no_fault_and_one_failure_alone_decides_nothing(surveys):
    found = {it.check: it for it in surveys[3][1].findings}
    assert (found["tanh forward"].verdict, found["sigmoid forward"].verdict) == ("clean", "inconclusive")
    assert "2^16 rows=65548 float32 plain" in found["tanh forward"].survey.cells["refused"]
    assert list(found["tanh forward"].survey.refusals.values()) == ["RuntimeError: too many rows"]
    assert found["cells not tried"].verdict == "skipped" and "behind a fault" in found["cells not tried"].reason


def test_a_librarys_error_is_a_fault(casebook, surveys):
    folder, faulty, _, _ = surveys
    chosen = ["operator-survey", "-p", "operators=silu", "-p", "limits=2^16", "--results", "errors"]
    done = casebook("run", *chosen, "--json", "--python", faulty, cwd=folder)
    found = {it["check"]: it for it in json.loads(done.stdout)["findings"]}["silu forward"]
    assert (done.returncode, found["verdict"], found["boundary"]["first_bad"]) == (1, "reproduced", 65001)


def test_a_fault_that_spoils_other_places_each_time_gets_a_reproducer_that_fails(casebook, surveys):
    folder, faulty, _, _ = surveys
    chosen = ["operator-survey", "-p", "operators=relu", "-p", "limits=2^16", "--results", "moving"]
    done = casebook("run", *chosen, "--json", "--python", faulty, cwd=folder)
    run = load_run(folder / json.loads(done.stdout)["run"])
    [found] = [it for it in run.findings if it.shows_fault]
    assert (found.check, found.verdict, found.boundary.first_bad) == ("relu forward", "reproduced", 65537)
    assert found.survey.fault.witness.repeats
    script = run.folder / "faults" / "reproduce_relu_forward.py"
    assert [subprocess.run([*shlex.split(it), script]).returncode for it in (faulty, sys.executable)] == [1, 0]


@pytest.mark.slow
def test_faults_that_need_a_wide_row_or_the_first_axis_are_found_at_drawn_sizes(casebook, surveys):
    folder, faulty, _, _ = surveys
    chosen = ["operator-survey", "-p", "operators=amax,rsqrt", "-p", "limits=odd,2^16", "--results", "drawn"]
    run = load_run(
        folder / json.loads(casebook("run", *chosen, "--json", "--python", faulty, cwd=folder).stdout)["run"]
    )
    found = {it.check: it for it in run.findings if it.shows_fault}
    edges = {check: (it.boundary.axis, it.boundary.first_bad) for check, it in found.items()}
    assert edges == {"amax forward": ("rows", 65537), "rsqrt forward": ("width", 601)}
    assert [it.survey.fault.witness.first_axis for it in found.values()] == [True, False]
    script = run.folder / "faults" / "reproduce_amax_forward.py"
    assert [subprocess.run([*shlex.split(it), script]).returncode for it in (faulty, sys.executable)] == [1, 0]


def test_the_seed_alone_chooses_the_drawn_sizes():
    first, again, other = (lines_of(BY_NAME["conv2d"], seed) for seed in (0, 0, 1))
    assert first == again != other


def test_a_backward_pass_behind_a_faulty_forward_pass_is_not_called_clean(surveys):
    found = {it.check: it for it in surveys[3][1].findings}
    assert (found["exp backward"].verdict, found["tanh backward"].verdict) == ("inconclusive", "clean")
    assert found["exp backward"].cause == "out of reach"
    assert "behind a fault" in found["exp backward"].survey.unreached["small"]


def test_a_reproducer_fails_on_that_stack_alone_and_is_in_the_report(surveys):
    _, faulty, _, (_, run) = surveys
    script = run.folder / "faults" / "reproduce_mv_forward.py"
    assert [subprocess.run([*shlex.split(it), script]).returncode for it in (faulty, sys.executable)] == [1, 0]
    assert script.read_text() in (run.folder / "faults" / "report_mv_forward.md").read_text()


def test_compare_names_the_cells_that_changed(surveys):
    healthy, faulty = surveys[3]
    worse = {it.check: it.detail for it in compare_runs(healthy, faulty) if it.regression}
    assert "2^16 rows=65548 float32 plain (right, then wrong)" in worse["mv forward"]
    assert "(right, then refused)" in worse["tanh forward"]
    assert not {"gelu forward", "sigmoid forward"} & worse.keys()
    assert "mv forward" in {it.check for it in compare_runs(faulty, healthy) if it.status == "fixed"}
    assert not [it for it in compare_runs(faulty, faulty) if it.regression or it.is_gap]


def test_a_fault_becomes_a_chapter_that_runs(casebook, surveys):
    folder, faulty, _, _ = surveys
    assert "Did you mean" in casebook("new", "tall", "--finding", "mv foward", cwd=folder).stderr
    assert casebook("new", "tall", "--finding", "mv forward", cwd=folder).returncode == 0
    done = casebook("run", "tall", "--python", faulty, "--json", cwd=folder)
    run = json.loads(done.stdout)
    assert (run["problems"], [it["verdict"] for it in run["findings"]]) == ([], ["reproduced"] * 2)
    assert run["findings"][1]["boundary"]["first_bad"] == 65537


def test_a_changed_witness_gets_no_script(surveys):
    run = surveys[3][1]
    finding = next(it for it in run.findings if it.check == "mv forward").model_copy(deep=True)
    assert len(fault_files(finding, run.stack)) == 2
    finding.survey.fault.witness.sizes["inner"] += 1
    assert fault_files(finding, run.stack) == {}


@pytest.mark.slow
def test_resume_goes_on_where_the_time_ran_out(casebook, tmp_path):
    def cells_tried():
        arguments = ["-p", "operators=relu", "-p", "limits=odd", "-p", "minutes=0.01", "--resume", "--json"]
        run = json.loads(casebook("run", "operator-survey", *arguments, cwd=tmp_path).stdout)
        return {(it["check"], cell) for it in run["findings"][:2] for cell in it["survey"]["cells"]["right"]}

    first = cells_tried()
    journal = next(Path(tmp_path).glob("runs/*/.progress/*"))
    journal.write_text(journal.read_text() + '\n{"cut off')
    assert {("relu forward", "small float32 plain"), ("relu backward", "small float32 plain")} <= first < cells_tried()


def test_operators_are_chosen_by_name_or_family():
    assert [it.name for it in chosen_operators("sorts, mm")] == ["mm", "sort", "topk", "kthvalue", "median"]
    with pytest.raises(CasebookError, match='Did you mean "layer_norm"'):
        chosen_operators("layernorm")


def test_the_largest_cells_just_pass_their_limits_after_the_smaller_ones():
    gains = {Cell(BY_NAME["relu"], False, axis="rows"): {at: [8.0 if at == "2^16" else 64.0] * 2 for at in MEASURED_AT}}
    ranked = sorted(ranked_cells(BY_NAME["relu"], gains, PACES["gpu"]), key=lambda pair: pair[0])
    line = [
        cell
        for _, cell in ranked
        if (cell.axis, cell.dtype, cell.layout, cell.backward) == ("rows", "float16", "plain", False)
    ]
    for cell in (cell for cell in line if cell.limit in ELEMENTS):
        assert 0 < max(cell.elements) - ELEMENTS[cell.limit] <= 14 * 64
    limits = [cell.limit for cell in line]
    assert limits.index("2^31") < limits.index("2^32")


def test_one_plane_of_a_picture_passes_2_to_the_31_ahead_of_the_other_axes():
    pool = BY_NAME["max_pool2d"]
    lines = {}
    for line in (line for line in lines_of(pool, 0) if not line.drawn):
        variants = [(replace(line, limit=at, length=4).sizes, line.axis) for at in MEASURED_AT]
        lines[line] = dict(zip(MEASURED_AT, measure_growth(pool.call, pool.inputs, variants)["gains"], strict=True))
    ranked = sorted(ranked_cells(pool, lines, PACES["gpu"]), key=lambda pair: pair[0])
    first = next(cell for _, cell in ranked if cell.limit == "2^32" and cell.backward and cell.axis != "batch")
    assert 0 < first.sizes["height"] * first.sizes["width"] - 2**31 <= 14 * first.sizes["width"]


@pytest.mark.slow
def test_the_survey_waits_to_be_named_by_the_command_or_a_stack(casebook, tmp_path, quick_python):
    stacks = {"listing": 'cases = ["operator-survey"]', "other": 'cases = ["hello-tensorflow"]'}
    for name, cases in stacks.items():
        (tmp_path / "stacks.toml").write_text(f"[stacks.a]\npython = {json.dumps(quick_python())}\n{cases}")
        run = json.loads(casebook("run", "--stacks", "stacks.toml", "--json", cwd=tmp_path).stdout)
        ran = "operator-survey" in {finding["case"] for finding in run["findings"]}
        assert (ran, run["not_named"]) == ((True, []) if name == "listing" else (False, ["operator-survey"]))
    plan = Plan([find_case("operator-survey")], {}, tmp_path, waiting=("operator-survey",))
    assert plan.cases_for(NamedStack(name=None)) == []
