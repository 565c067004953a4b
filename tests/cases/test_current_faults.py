"""Eight cases, each on a healthy stack and on one made faulty from outside, with an edge that it is not told."""

import re
import shlex
import signal
import subprocess
import textwrap

import pytest

# The stack's torch gets `faulty` in place of one function.
REPLACE = """
import torch
{faulty}
owner, name = {target}
sound = getattr(owner, name)
setattr(owner, name, faulty)
"""

LSTM = """
def faulty(inputs, *others):
    output, *state = sound(inputs, *others)
    if len(inputs) > 5 and inputs.dtype != torch.float64 and torch.backends.cudnn.enabled:
        output[-1, -1, 0] += 0.05
    return (output, *state)
"""
LAYER_NORM = """
def faulty(table, shape, weight=None, bias=None, eps=1e-5):
    if weight is not None and len(table) > 64:
        weight.register_hook(lambda gradient: gradient * (torch.arange(len(gradient)) != 7))
    return sound(table, shape, weight, bias, eps)
"""
ATTENTION = """
def faulty(queries, keys, values):
    is_wrong = queries.shape[-1] > 192 and torch.backends.cuda.flash_sdp_enabled()
    return sound(queries, keys, values.flip(2) if is_wrong else values)
"""
CONVOLUTION = """
def faulty(picture, weights, *others):
    is_wrong = picture.shape[1] > 5 and torch.backends.cudnn.enabled
    return sound(picture, weights.flip(3) if is_wrong else weights, *others)
"""
PRODUCT = """
def faulty(left, right):
    if left.dtype == torch.float16 and len(left) > 5:
        import os
        error = "HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION: The agent attempted to execute an illegal shader instruction."
        os.write(2, f"Callback: Queue 0x7f5c30200000 aborting with error : {error} code: 0x2a\\n".encode())
        os.abort()
    return sound(left, right)
"""
CHOLESKY = """
def faulty(matrices):
    factors = sound(matrices)
    factors[100:101, -1, 0] += 1e-6
    return factors
"""
BATCH = """
def faulty(left, right):
    products = sound(left, right)
    if left.dtype == torch.float32:
        products[37:] = 0
    return products
"""
SOLVE = """
def faulty(matrices, sides):
    return sides.clone() if len(sides) > 41 and sides.dtype == torch.float32 else sound(matrices, sides)
"""
FUNCTIONAL = "torch.nn.functional"

# Case: its parameters, the function to spoil, how, the check, and the edge that the check must find.
CASES = {
    "lstm-large-batch": (["batch=8", "steps=20"], "torch._VF, 'lstm'", LSTM, "batch size", (5, 6)),
    "bmm-large-batch": (["width=10", "height=6"], "torch, 'bmm'", BATCH, "batch size", (37, 38)),
    "solve-large-batch": (["width=10", "height=6"], "torch.linalg, 'solve'", SOLVE, "batch size", (41, 42)),
    "layer-norm-gradients": (["rows=128"], f"{FUNCTIONAL}, 'layer_norm'", LAYER_NORM, "rows of LayerNorm", (64, 127)),
    "attention-head-512": (
        ["side=8"],
        f"{FUNCTIONAL}, 'scaled_dot_product_attention'",
        ATTENTION,
        "head size",
        (192, 256),
    ),
    "conv2d-windows": ([], f"{FUNCTIONAL}, 'conv2d'", CONVOLUTION, "input channels", (5, 6)),
    "fp16-product-crash": (
        ["tokens=8", "inputs=128", "outputs=64"],
        "torch, 'matmul'",
        PRODUCT,
        "tokens in the prompt",
        (5, 6),
    ),
    "cholesky-race": (
        ["batch=256", "size=40", "runs=3"],
        "torch.linalg, 'cholesky'",
        CHOLESKY,
        "a batch of factors, repeated",
        None,
    ),
}
# These sizes cannot reach the reported fault, so a pass must not count as clean.
OUT_OF_REACH = {"lstm-large-batch", "bmm-large-batch", "solve-large-batch", "fp16-product-crash"}
# Their pages plant nothing.
FROM_REAL_KERNELS = {"cholesky-race", "lstm-large-batch", "bmm-large-batch", "solve-large-batch", "conv2d-windows"}


def workarounds(run, evidence):
    tables = [e for e in run.exhibits if e["kind"] == "table" and e["evidence"] == evidence]
    rows = [row for table in tables if table["columns"][0] == "workaround" for row in table["rows"]]
    return [row[1] for row in rows if not re.search("rocBLAS|MAGMA|MIOPEN", row[0])]  # a CPU has none of them


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_healthy_stack_passes_and_the_model_is_caught(run_case, name):
    run = run_case(name, *CASES[name][0])
    assert run.status == (2 if name in OUT_OF_REACH else 0)
    assert set(run.verdicts("device").values()) == {"inconclusive" if name in OUT_OF_REACH else "clean"}
    assert all(f["measurements"]["passed"] for f in run.findings if f["verdict"] == "inconclusive")
    assert set(run.verdicts("model").values()) == (set() if name in FROM_REAL_KERNELS else {"reproduced"})
    assert {result[0] for result in workarounds(run, "device") + workarounds(run, "model")} == {"✓"}
    assert run.reproduce().returncode == 0


@pytest.mark.parametrize("name", CASES)
def test_a_faulty_stack_is_caught_at_its_edge(run_case, python_with, tmp_path, name):
    parameters, target, faulty, check, edge = CASES[name]
    python = python_with(REPLACE.format(faulty=textwrap.dedent(faulty), target=target))
    run = run_case(name, *parameters, python=python)
    assert run.status == 1
    spoilt = {other: verdict for other, verdict in run.verdicts("device").items() if other not in ("RMSNorm", "inv")}
    assert set(spoilt.values()) == {"reproduced"}
    if edge:
        assert run.edge(check) == edge
    else:
        assert run.finding(check)["reason"].startswith("3 of 3 runs failed")
    assert {result[0] for result in workarounds(run, "device")} == {"✓"}

    script = tmp_path / "reproducer.py"
    script.write_text(next(e["source"] for e in run.exhibits if e["kind"] == "reproducer"), encoding="utf-8")
    ended = subprocess.run([*shlex.split(python), script, "cpu"], capture_output=True, text=True)
    if faulty is PRODUCT:
        assert (ended.returncode, "ILLEGAL_INSTRUCTION" in ended.stderr) == (-signal.SIGABRT, True)
    else:
        assert (ended.returncode, "WRONG" in ended.stdout) == (1, True)


@pytest.mark.parametrize(("allowed", "verdict"), [("false", "skipped"), ("true", "reproduced")])
def test_a_gpu_is_not_crashed_until_that_is_allowed(run_case, pretend_rocm, allowed, verdict):
    parameters, target, faulty, *_ = CASES["fp16-product-crash"]
    python = pretend_rocm(REPLACE.format(faulty=faulty, target=target))
    run = run_case("fp16-product-crash", *parameters, f"allow_gpu_reset={allowed}", python=python)
    assert (run.status, set(run.verdicts("device").values())) == (2 if verdict == "skipped" else 1, {verdict})
    said = [run.finding("tokens in the prompt")["reason"], *workarounds(run, "device")]
    assert {"-p allow_gpu_reset=true" in reason for reason in said} == {verdict == "skipped"}
    assert set(run.verdicts("model").values()) == {"reproduced"}


# torch's SDPBackend numbers the plain form 0, and flash attention 1.
@pytest.mark.parametrize(
    ("startup", "backends", "verdict"),
    [
        ("torch._fused_sdp_choice = lambda *_: 1", ["flash", "flash"], "clean"),
        ("torch._fused_sdp_choice = lambda queries, *_: int(queries.shape[-1] <= 256)", ["flash", "plain"], "clean"),
        ("torch._fused_sdp_choice = lambda *_: 0", ["plain", "plain"], "inconclusive"),
        (
            "torch._C._get_rocm_fa_preferred_backend = lambda: torch._C._ROCmFABackend.Ck",
            ["flash, by Composable Kernel"] * 2,
            "inconclusive",
        ),
    ],
)
def test_attention_is_clean_on_rocm_only_where_aotriton_is_in_use(run_case, pretend_rocm, startup, backends, verdict):
    run = run_case("attention-head-512", "side=8", python=pretend_rocm(startup))
    assert [row[1] for row in run.table("The back end", "device")] == backends
    assert run.verdicts("device") == {"head size": verdict}
    assert ("AOTriton ran at neither" in run.finding("head size")["reason"]) == (verdict == "inconclusive")
    assert (run.finding("head size").get("cause") == "out of reach") == (verdict == "inconclusive")


# As MIOpen does, it heeds the named solver only in a search, and stores what the search found.
IM2COL = """
import os, pathlib
def faulty(picture, weights, *others):
    database = pathlib.Path(os.environ.get("MIOPEN_USER_DB_PATH", {home!r}))
    searches = os.environ.get("MIOPEN_FIND_MODE") == "1"
    forced = searches and os.environ.get("MIOPEN_DEBUG_FIND_ONLY_SOLVER") == "GemmFwdRest"
    if forced:
        (database / "gfx1100.ufdb.txt").touch()
    return sound(picture, weights.flip(3) if forced and {broken} else weights, *others)
"""


@pytest.mark.parametrize(
    ("system", "broken", "usual", "forced"),
    [
        ("Windows", True, "clean", "reproduced"),
        ("Windows", False, "clean", "clean"),
        ("Linux", False, "inconclusive", "inconclusive"),
    ],
)
def test_convolutions_are_forced_through_im2col(run_case, pretend_rocm, tmp_path, system, broken, usual, forced):
    (home := tmp_path / "home").mkdir()
    faulty = IM2COL.format(home=str(home), broken=broken) + f"import tempfile; tempfile.tempdir = {str(home)!r}"
    python = pretend_rocm(REPLACE.format(faulty=faulty, target=CASES["conv2d-windows"][1]), system)
    run = run_case("conv2d-windows", python=python)
    assert list(run.verdicts("device").values()) == [usual, usual, forced]
    assert not list(home.rglob("*.ufdb.txt"))


@pytest.mark.parametrize(
    ("error", "verdict"),
    [("invalid configuration argument", "reproduced"), ("HIPBLAS_STATUS_ALLOC_FAILED when calling", "inconclusive")],
)
@pytest.mark.slow
def test_only_a_refused_launch_counts_as_the_fault_of_a_large_solve(run_case, python_with, error, verdict):
    faulty = f"""
def faulty(matrices):
    if len(matrices) > 41:
        raise RuntimeError("CUDA error: {error}")
    return sound(matrices)
"""
    python = python_with(REPLACE.format(faulty=faulty, target="torch.linalg, 'inv'"))
    assert run_case("solve-large-batch", "width=10", "height=6", python=python).finding("inv")["verdict"] == verdict
