"""check-upgrade on stacks made faulty from outside."""

import json
import sys

import junitparser
import pytest

SCRIPT = """\
import sys, torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 2)

    def forward(self, images):
        features = self.stem(images)
        return self.head(features.mean((2, 3)))

model = Model()
for _ in range(int(sys.argv[1])):
    model(torch.randn(2, 3, 8, 8)).sum().backward()
"""
FAULTY = """
import os, time, torch
sound, kept = torch.nn.functional.conv2d, []
def conv2d(*args):
    result = sound(*args)
    {}
    return result
torch.nn.functional.conv2d = conv2d
"""
WRONG = FAULTY.format("result = result * 1.05")


@pytest.fixture
def check(casebook, python_with, tmp_path):
    def run(new, *flags, old="", script=SCRIPT):
        (tmp_path / "train.py").write_text(script)
        stacks = ["--old", python_with(old), "--new", python_with(new), "--device", "cpu"]
        done = casebook("check-upgrade", "train.py", *stacks, "--json", *flags, "--", "4", cwd=tmp_path)
        assert "Traceback" not in done.stderr
        return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr

    return run


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("wrong", "result = result * 1.05"),
        ("crash", "os.abort()"),
        ("crash", "raise RuntimeError('no kernel')"),
        ("slower", "time.sleep(0.05)"),
        ("memory", "kept.append(torch.ones(10_000_000))"),
    ],
)
def test_each_kind_is_named_with_its_operator_layer_and_line(check, kind, damage):
    status, answer = check(FAULTY.format(damage))
    [found] = [it for it in answer["regressions"] if it["kind"] == kind]
    assert (status, "conv" in found["op"], found["layer"], found["location"]) == (1, True, "stem", "train.py:10")


def test_a_devices_error_is_a_crash_though_the_script_catches_it(check):
    script = SCRIPT.replace("    model(torch", "    with contextlib.suppress(RuntimeError): model(torch")
    raises = FAULTY.format("raise RuntimeError('HIP error: invalid configuration argument')")
    status, answer = check(raises, script=f"import contextlib\n{script}")
    assert (status, [it["kind"] for it in answer["regressions"] if "conv" in it["op"]][0]) == (1, "crash")


@pytest.mark.slow
def test_compiled_graphs_in_threads_are_judged_and_timed_and_the_rest_is_named(check):
    backend = """
import time, torch
from torch._dynamo.backends.common import aot_autograd

def forward(graph, _):
    return lambda *inputs: [result * {} for result in graph(*inputs)]
def backward(graph, _):
    return lambda *inputs: (time.sleep({}), graph(*inputs))[1]
backend = aot_autograd(fw_compiler=forward, bw_compiler=backward)
torch._dynamo.register_backend(lambda graph, inputs: backend(graph, inputs), name="mine")
"""
    script = """
import _thread, threading, torch
wave = torch.compile(lambda x: x.sin(), backend="mine")
for _ in range(4):
    thread = threading.Thread(target=lambda: wave(torch.ones(3, requires_grad=True)).sum().backward())
    thread.start(), thread.join()
_thread.start_new_thread(int, ())
"""
    status, answer = check(backend.format(1.05, 0.05), old=backend.format(1, 0), script=script)
    found = {(it["kind"], it["op"], it["location"]) for it in answer["regressions"]}
    assert status == 1 and found == {
        ("wrong", "torch.compile(sin)", "train.py:3"),
        ("slower", "torch.compile(sin).backward", "train.py:3"),
    }
    assert all(words in " ".join(answer["unchecked"]) for words in ("takes to compile", "The cost of a thread"))


def test_other_rounding_is_no_alarm_and_what_was_not_checked_is_said(check):
    status, answer = check("import torch; torch.backends.mkldnn.enabled = False")
    assert (status, answer["regressions"]) == (0, [])
    assert any("randn" in line for line in answer["unchecked"])


@pytest.mark.slow
def test_a_fault_of_both_stacks_is_shown_and_is_no_regression(check):
    status, answer = check(WRONG, old=WRONG)
    assert (status, [fault["kind"] for fault in answer["on_both"]]) == (0, ["wrong"])


@pytest.mark.slow
def test_an_accepted_fault_opens_the_gate_and_stays_in_the_reports(check, tmp_path):
    (tmp_path / "known.toml").write_text('[[accept]]\nop = "*conv2d"\nlayer = "stem"\nreason = "ticket 7"')
    status, answer = check(WRONG, "--accept", "known.toml", "--markdown", "gate.md", "--junit", "gate.xml")
    assert (status, answer["regressions"], answer["accepted"][0]["reason"]) == (0, [], "ticket 7")
    assert "| known fault | `wrong` |" in (tmp_path / "gate.md").read_text()
    [suite] = junitparser.JUnitXml.fromfile(str(tmp_path / "gate.xml"))
    assert suite.failures == 0 < suite.skipped < suite.tests


@pytest.mark.slow
def test_a_hang_is_a_crash_in_its_operator(check):
    status, answer = check(FAULTY.format("time.sleep(600)"), "--timeout", "8")
    assert (status, [(it["kind"], it["layer"]) for it in answer["regressions"]]) == (1, [("crash", "stem")])


@pytest.mark.parametrize("script", ["raise ValueError('mine')", "import os; os.mkdir('output')", "print(1)"])
def test_a_script_that_gives_no_baseline_clears_nothing(check, script):
    status, answer = check("", script=script)
    assert status == 2
    assert "old stack" in answer if isinstance(answer, str) else "no torch operator" in answer["problems"][0]


def test_a_new_stack_that_has_lost_its_gpu_is_refused(casebook, quick_python, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    stacks = ["--old", quick_python(GPUS="gfx1100"), "--new", sys.executable]
    done = casebook("check-upgrade", "train.py", *stacks, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "the new one is a CPU" in done.stderr) == (2, True)
