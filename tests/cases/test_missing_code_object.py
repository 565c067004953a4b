import shutil
import struct

import pytest

STARTS = ["starting torch", "starting TensorFlow"]
PUBLISHED = "published libraries without the target"

ABORTING = """
import ctypes, os
for library in {libraries!r}:
    ctypes.CDLL(library)

def abort(*arguments, **options):
    os.write(2, b'guarantee(false && "hipErrorNoBinaryForGpu: Coudn\\'t find binary for current devices!")')
    os.abort()

torch.rand = abort
pretend("tensorflow", config=SimpleNamespace(list_physical_devices=abort))
"""


def source_with_code_for(target):
    name = f"hipv4-amdgcn-amd-amdhsa--{target}".encode()
    bundle = (b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<QQQQ", 1, 127, 1, len(name)) + name).ljust(128, b"\0")
    return f'__attribute__((section(".hip_fatbin"))) const char code[] = {{{",".join(map(str, bundle))}}};'


@pytest.mark.slow
def test_a_healthy_cpu_starts_while_real_packages_and_cmake_show_the_fault(run_case):
    run = run_case("missing-code-object")
    assert run.status == 0
    assert run.finding(STARTS[0])["verdict"] == "clean"
    assert run.finding(STARTS[1])["verdict"] in ("clean", "skipped")
    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
    assert (
        run.finding("CMake's first value wins", "model")["reason"] == "builds with no code for gfx803: dependency first"
    )
    assert [row[1] for row in run.table("ways to rebuild", "model")] == ["yes", "no", "yes", "yes"]
    assert run.reproduce().returncode == 1
    run.need_artifacts()
    reason = run.finding(PUBLISHED, "artifact")["reason"]
    assert reason == "2 of 6 libraries have no code for gfx1100: librocrand.so.1.1, librocsparse.so.0.1"


def test_an_abort_is_caught_and_the_library_is_named(run_case, pretend_gpu, compile_library):
    builds = {"librocrand.so.1": "gfx803", "librocsparse.so.0": "gfx900"}
    libraries = [str(compile_library(name, source_with_code_for(target))) for name, target in builds.items()]
    run = run_case("missing-code-object", python=pretend_gpu(ABORTING.format(libraries=libraries)), offline=True)
    assert run.status == 1
    assert run.verdicts("device") == dict.fromkeys(STARTS, "reproduced")
    assert "librocsparse.so.0" in run.sentences()
    assert "librocrand" not in run.sentences()
    assert run.verdicts("artifact") == {PUBLISHED: "skipped"}
