"""What a run's findings come to, by one rule on every stack."""

import json
import subprocess
import sys

import junitparser
import pytest

from casebook.cases import find_case
from casebook.faults.ledger import Ledger
from casebook.gate.comparison import compare
from casebook.runner.batch import run_entries
from casebook.runs.records import Finding
from casebook.runs.store import load_run, save_case

STACKS = {
    "cpu": {"vendor": "cpu", "arch": None, "rocm": None},
    "card": {"rocm": "9.9.9"},
    "emulated": {"emulate": "gfx1100"},
}
SHORT = {"verdict": "inconclusive", "cause": "out of reach", "measurements": {"passed": True}}
CLEAN, FAULT, SKIPPED = {"verdict": "clean"}, {"verdict": "reproduced"}, {"verdict": "skipped"}
MLP = "mlp-large-batch"


@pytest.fixture
def run_with(make_run, tmp_path):
    """A stored run with these `{case: [the fields of each finding]}`."""

    def make(cases, **stack):
        run = load_run(make_run(tmp_path, dict.fromkeys(cases, "clean"), **stack))
        for case, checks in cases.items():
            usual = {"case": case, "evidence": run.stack.evidence, "reason": "why"}
            findings = [Finding(**usual | {"check": f"check {number}"} | it) for number, it in enumerate(checks)]
            save_case(run.folder, run.cases[case].model_copy(update={"findings": findings}), {"cells": []})
        return load_run(run.folder)

    return make


def status_of(run, named=True):
    return Ledger(run_entries([find_case(name) for name in run.cases], run, named)).exit_status


def stopped_by(cause):
    return {"verdict": "inconclusive", "cause": cause}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    ("checks", "status"),
    [
        ([CLEAN, CLEAN, SHORT, SHORT], 0),
        ([SHORT, CLEAN], 2),
        ([SKIPPED, CLEAN, {**FAULT, "evidence": "artifact"}], 2),
        ([{**FAULT, "evidence": "model"}], 2),
        ([], 2),
        ([CLEAN, stopped_by("error")], 1),
        ([stopped_by("hang")], 1),
        ([CLEAN, stopped_by("unconfirmed")], 2),
        ([CLEAN, stopped_by("exception")], 2),
        ([CLEAN, {**stopped_by("crash"), "blames_stack": False}], 0),
    ],
)
def test_a_named_case_needs_its_main_verdict(run_with, stack, checks, status):
    assert status_of(run_with({MLP: checks}, **STACKS[stack])) == status


@pytest.mark.parametrize(("arch", "status"), [("gfx1100", 0), ("gfx1201", 2)])
def test_the_whole_book_needs_the_main_verdict_of_each_case_that_it_lists_for_the_card(run_with, arch, status):
    run = run_with({MLP: [SKIPPED], "hello-torch": [CLEAN]}, arch=arch, rocm="7.2.4")
    assert status_of(run, named=False) == status


@pytest.mark.parametrize(
    ("case", "checks", "stack", "status"),
    [
        ("bitsandbytes-library", [{**FAULT, "evidence": "artifact"}, SKIPPED], STACKS["cpu"], 0),
        ("bitsandbytes-library", [{**SKIPPED, "evidence": "artifact"}, SKIPPED], STACKS["cpu"], 2),
        ("bitsandbytes-library", [{**FAULT, "evidence": "artifact"}, SKIPPED], STACKS["card"], 2),
        ("conv2d-windows", [SHORT], {"system": "Linux"}, 0),
        ("conv2d-windows", [SHORT], {"system": "Windows"}, 2),
        ("fp16-average-pool", [SKIPPED, {**CLEAN, "check": "the mean, by MIOpen"}], STACKS["card"], 0),
        ("fp16-average-pool", [CLEAN, {**SKIPPED, "check": "the mean, by MIOpen"}], STACKS["card"], 2),
    ],
)
def test_a_case_says_what_it_needs_and_which_check_is_its_main_one(run_with, case, checks, stack, status):
    assert status_of(run_with({case: checks}, **stack)) == status


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("at rows = 4: crashed: killed by SIGABRT", "crash"),
        ("error: RuntimeError: HIP error: invalid device function", "error"),
        ("error: KeyError: 'x'", "exception"),
        ("timed out: no answer in 120 s", "time-out"),
        ("the link to the stack was lost (its Python went away)", "lost link"),
        ("the notebook stopped: error: x", "stopped"),
        ("right, but the known fault needs more rows", "out of reach"),
    ],
)
def test_an_older_run_gets_its_cause_and_is_written_as_it_was(reason, cause):
    finding = Finding(case="one", check="rows", evidence="device", verdict="inconclusive", reason=reason)
    assert finding.cause == cause and "cause" not in finding.model_dump()


@pytest.mark.parametrize(
    ("old", "new", "status", "result"),
    [
        (SHORT, SHORT, 0, junitparser.Skipped),
        (FAULT, FAULT, 0, junitparser.Skipped),
        (FAULT, SHORT, 2, junitparser.Error),
        (SHORT, FAULT, 1, junitparser.Failure),
        (SKIPPED, stopped_by("unconfirmed"), 2, junitparser.Error),
    ],
)
def test_compare_passes_only_a_check_that_the_new_stack_passed(run_with, old, new, status, result):
    found = compare(run_with({MLP: [CLEAN, old]}), run_with({MLP: [CLEAN, new]}), [], allow_differences=False)
    [suite] = junitparser.JUnitXml.fromstring(found.as_report().as_junit())
    assert {case.name: [type(it) for it in case.result] for case in suite} == {"check 0": [], "check 1": [result]}
    assert (found.ledger.exit_status, found.changes[1].on_both) == (status, old == new == FAULT)


def test_checks_that_are_inconclusive_on_both_sides_clear_nothing(run_with):
    found = compare(run_with({MLP: [SHORT]}), run_with({MLP: [SHORT]}), [], allow_differences=True)
    assert (found.ledger.exit_status, [change.status for change in found.changes]) == (2, ["not_compared"])


def test_a_failure_of_our_own_does_not_blame_the_stack():
    code = "import casebook.cases as it; it.all_cases = lambda: 1 / 0; from casebook.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "list"], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_a_devices_error_in_a_check_is_a_fault(casebook, python_with, tmp_path):
    raises = "import torch\ndef fail(*_, **__): raise RuntimeError('HIP error: invalid argument')\n"
    python = python_with(raises + "torch.nn.functional.layer_norm = torch.layer_norm = fail")
    done = casebook("run", "layer-norm-gradients", "--python", python, "--json", cwd=tmp_path)
    main = next(it for it in json.loads(done.stdout)["findings"] if it["evidence"] == "device")
    assert (done.returncode, main["verdict"], main["cause"]) == (1, "inconclusive", "error")
