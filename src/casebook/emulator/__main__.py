"""python -m casebook.emulator GFX ROCM [PYTHON'S ARGUMENTS]: a Python whose torch has an emulated AMD card."""

import os
import sys

from casebook.emulator.launcher import emulated_python
from casebook.problems import CasebookError

try:
    if len(sys.argv) < 3:
        raise CasebookError("Name a target and a ROCm, as in: python -m casebook.emulator gfx1201 7.2.4 script.py")
    python = emulated_python(sys.argv[1], sys.argv[2])
except CasebookError as error:
    print(f"casebook: {error}", file=sys.stderr)
    sys.exit(2)
os.execv(python, [str(python), *sys.argv[3:]])
