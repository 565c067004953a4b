"""AMD's TensorFlow beside ROCm's wheels. A real shared library stands for theirs, so that the loader is the judge."""

import _ctypes
import shlex
import shutil
import sys

import pytest

from casebook.doctor.machine_diagnosis import diagnose_machine
from casebook.stack import Stack

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not hasattr(_ctypes, "__file__"), reason="needs a .so")

TENSORFLOW = """
import ctypes
try:
    ctypes.CDLL("libhipsparse.so.4")
except OSError as error:
    raise ImportError(str(error))
"""
BITCODE = "_rocm_sdk_core/lib/llvm/amdgcn/bitcode"


@pytest.fixture
def python(tmp_path):
    for folder in ("_rocm_sdk_libraries/lib", BITCODE, "tensorflow_rocm-2.21.0.dist-info"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "tensorflow_rocm-2.21.0.dist-info/METADATA").write_text("Name: tensorflow_rocm\nVersion: 2.21.0\n")
    shutil.copy(_ctypes.__file__, tmp_path / "_rocm_sdk_libraries/lib/libhipsparse.so.4")
    (tmp_path / "tensorflow.py").write_text(TENSORFLOW)
    return shlex.join(["env", "-i", f"PYTHONPATH={tmp_path}", sys.executable, "-S"])


def settings_after_import():
    import os

    __import__("tensorflow")
    return [os.environ.get(name) for name in ("HIP_DEVICE_LIB_PATH", "TF_FORCE_GPU_ALLOW_GROWTH")]


@pytest.mark.parametrize("preload", [(), ("tensorflow",), ("torch",)])
def test_it_finds_its_libraries_and_bitcode_and_spares_the_memory(python, tmp_path, preload):
    with Stack(python, preload=preload) as stack:
        assert stack.probe(settings_after_import).value == [str(tmp_path / BITCODE), "true"]


def test_the_doctor_sees_what_the_users_own_program_would(python, tmp_path):
    report = diagnose_machine(python, [], root=str(tmp_path))
    assert "library-not-found" in [problem.id for problem in report.problems]
