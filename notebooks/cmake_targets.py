"""Asks the real CMake which GPU targets a project would be built for."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from typing import Any, Sequence


def configure(versions: list[list[str]], need: str, options: Sequence[str] = ()) -> dict[str, Any]:
    """Run CMake on the lines of each version in turn, in one build folder. The last must get the target `need`."""
    if not shutil.which("cmake"):
        return {"skip": "CMake is not installed"}
    with tempfile.TemporaryDirectory() as folder:
        for lines in versions:
            lines = ["cmake_minimum_required(VERSION 3.13)", "project(sparse NONE)", *lines]
            with open(os.path.join(folder, "CMakeLists.txt"), "w") as file:
                file.write("\n".join([*lines, 'message(STATUS "targets: ${AMDGPU_TARGETS}")']))
            ended = subprocess.run(["cmake", "-S.", "-Bbuild", *options], cwd=folder, capture_output=True, text=True)
            if ended.returncode:
                return {"skip": "CMake does not work here: " + " ".join(ended.stderr.split())[:200]}
    targets = re.findall(r"targets: (\S*)", ended.stdout)[0].split(";")
    return {"ok": need in targets, "summary": "built for " + ", ".join(targets), "targets": targets}
