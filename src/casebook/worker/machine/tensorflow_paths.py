"""Tells AMD's TensorFlow where ROCm is, which it does not find by itself. book/guide/tensorflow.md has the sources."""

from __future__ import annotations

import os
import sys
from importlib import metadata
from pathlib import Path

_LIBRARIES = ("_rocm_sdk_core/lib", "_rocm_sdk_core/lib/rocm_sysdeps/lib", "_rocm_sdk_libraries/lib")
_SYSTEM_ROCM = "/opt/rocm"
_BITCODE = "_rocm_sdk_core/lib/llvm/amdgcn/bitcode"


def missing_paths() -> dict[str, str]:
    """The environment variables to set. Whatever the user has set stands."""
    if not any(metadata.distributions(name="tensorflow_rocm")):
        return {}
    variables = {}
    searched = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    if unsearched := [folder for folder in _in_wheels(*_LIBRARIES) if folder not in searched]:
        variables["LD_LIBRARY_PATH"] = os.pathsep.join([*unsearched, *searched])
    if not {"HIP_DEVICE_LIB_PATH", "ROCM_PATH"} & os.environ.keys():  # XLA looks for its bitcode through these
        if bitcode := _in_wheels(_BITCODE):
            variables["HIP_DEVICE_LIB_PATH"] = bitcode[0]
        elif Path(_SYSTEM_ROCM, "amdgcn/bitcode").is_dir():
            variables["ROCM_PATH"] = _SYSTEM_ROCM
    return variables


def _in_wheels(*folders: str) -> list[str]:
    return [path for site in sys.path for folder in folders if os.path.isdir(path := os.path.join(site, folder))]
