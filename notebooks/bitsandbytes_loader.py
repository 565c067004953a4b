"""Runs the code with which a release of bitsandbytes chooses its library, as if on a machine with an AMD card."""

from __future__ import annotations

import importlib
import os
import re
import sys
import tempfile
from logging import ERROR, getLogger
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

LOADER = ("consts.py", "cuda_specs.py", "cextension.py")


def ask_loader(
    sources: dict[str, bytes], libraries: list[str], system: str, hip: str, environment: dict[str, str] | None = None
) -> dict[str, Any]:
    """`sources` has the files of LOADER, and `libraries` names the wheel's. No library is really loaded.

    The verdict has `loads`, the name of the library that was chosen, or None.
    """
    log, logger = BufferingHandler(100), getLogger("bitsandbytes.cextension")
    with tempfile.TemporaryDirectory() as folder, mock.patch("ctypes.cdll.LoadLibrary") as load:
        package = Path(folder, "bitsandbytes")
        package.mkdir()
        for name, contents in {**dict.fromkeys(["__init__.py", *libraries], b""), **sources}.items():
            (package / name).write_bytes(contents)
        # With no PATH, the loader cannot ask this machine's own rocminfo.
        variables = mock.patch.dict(os.environ, {"PATH": folder, **(environment or {})}, clear=True)
        modules = mock.patch.dict(sys.modules, torch=_rocm_torch(hip))
        path, handlers = (
            mock.patch.object(sys, "path", [folder, *sys.path]),
            mock.patch.object(logger, "handlers", [log]),
        )
        with variables, modules, path, handlers, mock.patch("platform.system", return_value=system):
            importlib.import_module("bitsandbytes.cextension")
    errors = [record.getMessage() for record in log.buffer if record.levelno >= ERROR]
    if errors or not load.called:
        return {"ok": False, "summary": " ".join(errors).replace(f"{package}{os.sep}", ""), "loads": None}
    chosen = Path(load.call_args[0][0]).name
    return {"ok": True, "summary": f"it loads {chosen}", "loads": chosen}


def import_and_listen() -> tuple[str, str, list[str]]:
    """Import the stack's own bitsandbytes. Returns its version, its loader's error or "", and its loader's notes."""
    log = BufferingHandler(100)
    getLogger("bitsandbytes.cextension").addHandler(log)
    version = importlib.import_module("bitsandbytes").__version__
    said = [record.getMessage() for record in log.buffer]
    error = next((line for line in said if "library load error" in line), "")
    notes = [line.partition(". Set")[0] for line in said if line.startswith("No prebuilt binary")]
    return version, re.sub(r"(\w:\\|/).*[\\/]", "", error), notes  # without the folder, which may name the user


def _rocm_torch(hip: str) -> Any:
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1, device=int)
    cuda.get_device_capability = lambda _: (11, 0)
    return SimpleNamespace(version=SimpleNamespace(hip=hip, cuda=None), cuda=cuda, _C=SimpleNamespace(_has_xpu=False))
