import os
import subprocess

import pytest

from casebook import CasebookError
from casebook.emulator.starting import emulated_python, prepare


@pytest.fixture(scope="session")
def need_rocm():
    """Fetches libraries. Without a network the test skips, but in CI it fails."""

    def need(*libraries, target="gfx1201", rocm=None):
        try:
            prepare(target, rocm, libraries)
        except CasebookError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

    return need


@pytest.fixture(scope="session")
def emulated(need_rocm):
    """Runs code in an emulated Python."""

    def run(code, target="gfx1201", libraries=(), rocm=None, **options):
        need_rocm(*libraries, target=target, rocm=rocm)
        command = [emulated_python(target, rocm), "-c", code]
        return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)

    return run
