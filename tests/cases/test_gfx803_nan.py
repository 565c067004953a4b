import importlib.util

import pytest

TORCH = "training in torch"
TRAINING, SWEEP, EDGE = "training, repeated", "matrix products between guard bands", "rows of the classifier's product"
needs_tensorflow = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")

# Every second training run gets a product that is NaN.
FLAKY_TENSORFLOW = """
import builtins, os, sys
sound_import = builtins.__import__

def spoil(name, *arguments, **options):
    module = sound_import(name, *arguments, **options)
    if name == "tensorflow" and arguments and (arguments[0] or {{}}).get("__name__") == "casebook.worker.link.server":
        builtins.__import__ = sound_import
        with open({tally!r}, "ab") as tally:
            tally.write(b".")
            odd = tally.tell() % 2
        operations = sys.modules["tensorflow.python.ops.gen_math_ops"]
        sound = operations.mat_mul
        if odd:
            operations.mat_mul = lambda *arguments, **options: sound(*arguments, **options) * float("nan")
    return module

builtins.__import__ = spoil
"""
# In fp32, a Linear layer forgets its last input.
SKEWED_LINEAR = """
import sys, torch
sys.modules["tensorflow"], sound = None, torch.nn.functional.linear

def linear(x, weight, bias):
    return sound(x[:, :-1], weight[:, :-1], bias) if x.dtype == torch.float32 else sound(x, weight, bias)

torch.nn.functional.linear = linear
"""


@needs_tensorflow
@pytest.mark.slow
def test_a_healthy_cpu_is_clean(run_case):
    run = run_case("gfx803-nan", "runs=10")
    assert run.status == 0
    assert run.verdicts("device") == dict.fromkeys([TORCH, TRAINING, SWEEP, EDGE], "clean")
    rate = run.finding(TRAINING)["measurements"]
    assert (rate["failures"], rate["runs"], rate["interval"]) == (0, 10, pytest.approx([0, 0.28], abs=0.005))
    assert run.reproduce(1).returncode == 0


@needs_tensorflow
@pytest.mark.slow
def test_training_that_fails_in_some_runs_gets_its_rate(run_case, python_with, tmp_path):
    run = run_case("gfx803-nan", "runs=6", python=python_with(FLAKY_TENSORFLOW.format(tally=str(tmp_path / "tally"))))
    assert run.status == 1
    rate = run.finding(TRAINING)["measurements"]
    assert (rate["failures"], rate["runs"], rate["interval"]) == (3, 6, pytest.approx([0.19, 0.81], abs=0.005))


def test_guard_bands_catch_a_library_that_sometimes_writes_past_its_output(run_case, pretend_gpu, pretend_blas):
    run = run_case("gfx803-nan", python=pretend_gpu(pretend_blas("-DSTRAY")))
    assert run.status == 1
    assert [run.verdicts("device")[check] for check in (TRAINING, SWEEP, EDGE)] == ["skipped", *["reproduced"] * 2]
    assert "rocBLAS: 33 of 484 shapes failed" in run.finding(SWEEP)["reason"]
    assert run.edge(EDGE) == (20, 21)


@pytest.mark.slow
def test_training_that_drifts_from_float64_is_caught(run_case, python_with):
    run = run_case("gfx803-nan", python=python_with(SKEWED_LINEAR))
    assert run.status == 1
    assert run.verdicts("device") == {TORCH: "reproduced", TRAINING: "skipped", SWEEP: "clean", EDGE: "clean"}
