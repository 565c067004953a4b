import sys
from pathlib import Path

import numpy as np
import pytest

from blas_calls import call_blas, open_blas

MISTAKES = ["the report's second call", "symmetry", "gemv with too small a leading dimension"]
LIBRARY, HANDLE = "the library, called correctly", "one handle for two GPUs"
PRINTED = [
    ["1", "1 and 2", "1 and 2", "173,880 and 347,760", "0"],
    ["2", "-1,640 and -1,680", "41 and 82", "-90,101,600 and -92,299,200", "-20,637,760,000"],
]


def test_the_cpu_blas_gives_the_reports_numbers_and_is_not_blamed(run_case):
    run = run_case("blas-layout")
    assert run.status == 0
    assert run.verdicts("device") == {**dict.fromkeys(MISTAKES, "reproduced"), HANDLE: "skipped", LIBRARY: "clean"}
    assert run.table("The two calls", "device") == PRINTED
    assert run.edge("symmetry") == (0, 1)
    orders = dict(run.table("other orders", "device"))
    assert orders["second, first"] == "WRONG, right"
    assert orders["first, first, first"] == "right, right, right"
    assert run.table("Four mistakes", "device")[3][1] == "wrong leading dimension for L: 80 in place of 83"
    alone = run.reproduce()
    assert (alone.returncode, alone.stderr) == (1, "")
    assert "C = Rᵀ·L" in alone.stdout


def test_rocblas_calls_and_a_handle_shared_by_two_gpus(run_case, pretend_gpu, pretend_blas):
    run = run_case("blas-layout", "allow_gpu_reset=true", python=pretend_gpu(pretend_blas(), arch="gfx906", gpus=2))
    assert run.status == 0
    assert run.verdicts("device") == {**dict.fromkeys([*MISTAKES, HANDLE], "reproduced"), LIBRARY: "clean"}
    assert run.table("The two calls", "device") == PRINTED
    assert "rocBLAS returned status 4" in run.finding(MISTAKES[2])["reason"]
    assert "6,400 zero" in run.finding(HANDLE)["reason"]


def test_two_gpus_are_not_misused_until_that_is_allowed(run_case, pretend_gpu, pretend_blas):
    run = run_case("blas-layout", python=pretend_gpu(pretend_blas(), arch="gfx906", gpus=2))
    assert run.finding(HANDLE)["verdict"] == "skipped"
    assert "-p allow_gpu_reset=true" in run.finding(HANDLE)["reason"]


@pytest.mark.parametrize(
    ("name", "library", "runtime", "flags"),
    [
        ("rocBLAS", "site/_rocm_sdk_libraries/bin/rocblas.dll", "site/_rocm_sdk_core/bin/amdhip64_7.dll", []),
        ("rocBLAS", "sdk/bin/rocblas.dll", "sdk/bin/amdhip64_7.dll", []),
        ("cuBLAS", "site/torch/lib/cublas64_12.dll", "site/torch/lib/cudart64_12.dll", ["-DCUDA"]),
    ],
)
def test_the_libraries_of_windows(compile_library, tmp_path, monkeypatch, name, library, runtime, flags):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("HIP_PATH", str(tmp_path / "sdk"))
    assert open_blas("cuda:0") is None
    source = Path(__file__).with_name("pretend_blas.c").read_text()
    for path, more in ((library, ["-DDLL"]), (runtime, [])):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        compile_library(path, source, *flags, *more)
    (tmp_path / runtime).with_name("amdhip64_6.dll").write_text("another release's runtime")
    assert square_of_three(open_blas("cuda:0")) == (name, 9)


def test_numpys_blas_on_windows(tmp_path, monkeypatch):
    bundled = list(Path(np.__file__).parents[1].glob("numpy.libs/*openblas*"))
    if not bundled:
        pytest.skip("this NumPy brings no OpenBLAS")
    (tmp_path / "numpy.libs").mkdir()
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert open_blas("cpu") is None
    (tmp_path / "numpy.libs/libscipy_openblas64_-c16e4918.dll").symlink_to(bundled[0])
    assert square_of_three(open_blas("cpu")) == ("CPU BLAS", 9)


def square_of_three(blas):
    three, result = np.full((1, 1), 3.0), np.zeros((1, 1))
    call_blas(blas, "dgemm", "N", "N", 1, 1, 1, 1.0, three, 1, three, 1, 0.0, result, 1)
    return blas.name, result[0, 0]


def test_a_library_that_is_really_wrong_is_blamed_and_no_mixup_is_named(run_case, pretend_gpu, pretend_blas):
    run = run_case("blas-layout", python=pretend_gpu(pretend_blas("-DCUDA", "-DSKEW"), arch=None))
    assert run.status == 1
    assert run.finding(LIBRARY)["verdict"] == "reproduced"
    assert run.finding(MISTAKES[0])["verdict"] == "inconclusive"
    assert "cuBLAS returned status 7" in run.finding(MISTAKES[2])["reason"]
    assert "this run has one" in run.finding(HANDLE)["reason"]
