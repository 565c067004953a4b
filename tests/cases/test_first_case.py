"""The full-HD case, at a small size, on stacks made faulty from outside."""

import json
import subprocess
import sys

import pytest

FAULTY = """
import os, torch

honest = torch.nn.functional.linear

def linear(rows, weight, bias=None):
    output = honest(rows, weight, bias)
    if output.dtype == torch.float32 and tuple(weight.shape) == {shape} and len(output) > {edge}:
        tail = output.detach()[{edge}:]
        {damage}
    return output

torch.nn.functional.linear = linear
"""


@pytest.fixture
def run_case(casebook, tmp_path):
    def run(*arguments):
        sizes = ["-p", "width=64", "-p", "height=36", "--device", "cpu"]
        done = casebook("run", "mlp-large-batch", *sizes, "--results", tmp_path / "runs", "--json", *arguments)
        findings = json.loads(done.stdout)["findings"]
        return done.returncode, {f["evidence"]: f for f in findings if f["check"] == "rows of a matrix product"}

    return run


@pytest.mark.parametrize(
    ("shape", "edge", "damage", "layer"),
    [
        ((256, 3), 1531, "tail.zero_()", 1),
        ((256, 256), 97, "tail.normal_()", 2),
        ((3, 256), 2303, "tail.mul_(1.01)", 5),
        ((256, 256), 777, "os.kill(os.getpid(), 9)", 2),
    ],
)
@pytest.mark.slow
def test_a_faulty_stack_gets_its_exact_edge(run_case, python_with, shape, edge, damage, layer):
    status, found = run_case("--python", python_with(FAULTY.format(shape=shape, edge=edge, damage=damage)))
    assert (status, found["device"]["verdict"]) == (1, "reproduced")
    assert found["device"]["boundary"] == {"axis": "rows", "last_good": edge, "first_bad": edge + 1}
    assert found["device"]["measurements"]["operator"].startswith(f"layer {layer},")


def test_a_healthy_stack_is_quiet_and_the_reproducer_tells_the_two_apart(run_case, python_with, tmp_path):
    status, found = run_case()
    assert status == 2
    assert (list(found), found["device"]["verdict"]) == (["device"], "inconclusive")
    assert "524,288" in found["device"]["reason"]  # too small to reach the fault, so not clean

    notebook = json.loads(next(tmp_path.glob("runs/*/cases/*.ipynb")).read_text())
    exhibits = [out.get("metadata", {}).get("casebook", {}) for c in notebook["cells"] for out in c.get("outputs", [])]
    [source] = [exhibit["source"] for exhibit in exhibits if "source" in exhibit]
    assert "casebook." not in source
    (script := tmp_path / "reproduce.py").write_text(source)
    faulty = python_with(FAULTY.format(shape=(3, 256), edge=2000, damage="tail.zero_()"))
    assert subprocess.run([sys.executable, script, "cpu"]).returncode == 0
    assert subprocess.run(f"{faulty} {script} cpu", shell=True).returncode == 1
