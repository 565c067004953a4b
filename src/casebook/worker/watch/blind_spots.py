"""Notices the work of a script that passes through no operator of this process, so that it can be named."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import glob
import importlib.machinery
import mmap
import multiprocessing
import os
import re
import sys
from collections import Counter
from typing import Any, Callable

import torch

from casebook.worker.torch_internals import AOT_PACKAGES, TORCH_FOLDER, TORCHSCRIPT_TYPES, is_method_of_cpp_class
from casebook.worker.watch.hooks import after_import, intercepted, why_not_compile
from casebook.worker.watch.messages import UncheckedOperator
from casebook.worker.watch.places import is_installed

_UNSEEN = "its kernels run outside torch's operators"
_OTHER_FRAMEWORKS = ("cupy", "jax", "numba.cuda", "pycuda", "pyopencl", "hip", "onnxruntime", "migraphx", "tensorflow")
_KERNEL_LIBRARIES = (b"libtorch", b"c10.dll", b"amdhip64", b"libcudart")
_HELPER = re.compile(rb"compile_worker|cdll\.LoadLibrary|exec\(input\(\)\)")  # Inductor's, and the hunt's own
_END_BYTES = 2**23  # a library names those that it needs near its start or, once patched, its end


class BlindSpots:
    def __init__(self) -> None:
        self._calls: Counter[tuple[str, str]] = Counter()
        self._is_child, self._child_ran = False, mmap.mmap(-1, 1)  # a forked child shares this memory

    def look_out(self) -> None:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_is_child", True))
        fusions = "its operators are seen, but not the kernels that it fuses them into"
        for script in TORCHSCRIPT_TYPES:
            self._notice(script, "__call__", _torchscript, fusions)
        self._notice(torch.cuda.CUDAGraph, "replay", lambda *_: "a CUDA graph", "its replays run no operator")
        self._notice(importlib.machinery.ExtensionFileLoader, "create_module", _extension, _UNSEEN, counted=False)
        self._notice(ctypes.CDLL, "__init__", _own_library, _UNSEEN, counted=False)
        self._notice(_thread, "start_new_thread", _bare_thread, "only those of the module threading are followed")
        after_import("triton.runtime.jit", lambda jit: self._notice(jit.JITFunction, "run", _triton_kernel, _UNSEEN))
        for name in AOT_PACKAGES:
            after_import(name, self._notice_packages)
        if why := why_not_compile():
            reason = f"it was turned off, as {why}, and plain operators ran in its place"
            self._notice(torch, "compile", lambda *_: "torch.compile", reason, counted=False)

    def is_in_forked_child(self) -> bool:
        """Whether this is a forked child. If so, note that one has run an operator."""
        if self._is_child:
            self._child_ran[0] = 1
        return self._is_child

    def found(self) -> list[UncheckedOperator]:
        """The unseen work so far. Ask often, since a child process shows only while it lives."""
        if self._child_ran[0]:
            self._calls["forked processes, such as a data loader's workers", "they ran operators of their own"] += 0
        if _has_child_with_torch():
            self._calls["child processes", "they load torch, and only the ranks of torchrun are followed"] += 0
        self._calls.update({(name, _UNSEEN): 0 for name in _OTHER_FRAMEWORKS if name in sys.modules})
        return [unseen(op, reason, calls) for (op, reason), calls in list(self._calls.items())]

    def _notice_packages(self, module: Any) -> None:
        model = getattr(module, "AOTICompiledModel", None)
        if model and model.__module__ == module.__name__:
            self._notice(model, "__call__", lambda *_: "a model compiled by AOTInductor", _UNSEEN)

    def _notice(self, holder: Any, method: str, name: Callable[..., str], reason: str, counted: bool = True) -> None:
        """List each call of a method under what `name` makes of its arguments, unless that is empty."""
        if not (original := getattr(holder, method, None)):
            return

        def notice(args: Any, kwargs: Any) -> Any:
            with contextlib.suppress(Exception):
                if op := name(*args):
                    self._calls[op, reason] += counted
            return original(*args, **kwargs)

        setattr(holder, method, intercepted(original, notice))


def unseen(op: str, reason: str, calls: int = 0) -> UncheckedOperator:
    return {"op": op, "cause": "out of sight", "reason": reason, "calls": calls, "opaque": True}


def _torchscript(function: Any, *_: Any) -> str:
    return "" if is_method_of_cpp_class(function) else "TorchScript"


def _triton_kernel(kernel: Any, *_: Any) -> str:
    return f"the Triton kernel {kernel.fn.__name__}"


def _extension(_: Any, spec: Any) -> str:
    is_foreign = not spec.origin.startswith(TORCH_FOLDER) and not spec.name.startswith(("functorch.", "triton."))
    generated = spec.name.rpartition(".")[2] == "kernel" or "torchinductor" in spec.origin  # a compiled graph's
    # The user's own may be handed a tensor's address, whatever it links to.
    is_own = spec.origin.startswith((os.getcwd() + os.sep, sys.path[0] + os.sep)) and not is_installed(spec.origin)
    is_unseen = is_foreign and not generated and (is_own or _has_kernels(spec.origin))
    return f"the extension {spec.name}" if is_unseen else ""


def _own_library(_: Any, path: Any, *rest: Any) -> str:
    """The name of a library that the user's own code loads, which may be handed a tensor's address."""
    return f"the library {os.path.basename(path)}" if _is_called_by_user() and os.path.isfile(path) else ""


def _bare_thread(*_: Any) -> str:
    return "a thread started with _thread" if _is_called_by_user() else ""


def _is_called_by_user() -> bool:
    caller = sys._getframe()
    while caller.f_back and caller.f_globals.get("__name__") in (__name__, intercepted.__module__, "ctypes"):
        caller = caller.f_back
    if caller.f_globals.get("__name__", "").startswith("casebook."):  # the emulator, which a clone does not install
        return False
    return os.path.isabs(caller.f_code.co_filename) and not is_installed(caller.f_code.co_filename)


def _has_kernels(path: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        starts = {0, max(len(library) - _END_BYTES, 0)}
        return any(library.find(name, start, start + _END_BYTES) >= 0 for name in _KERNEL_LIBRARIES for start in starts)


def _has_child_with_torch() -> bool:
    if sys.platform != "linux":
        return bool(multiprocessing.active_children())
    try:  # far cheaper than a search of all the machine's processes
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    own_command = _read("/proc/self/cmdline")
    for process in _descendants():
        command = _read(f"/proc/{process}/cmdline")
        is_another_program = command != own_command and not _HELPER.search(command)
        if is_another_program and b"libtorch" in _read(f"/proc/{process}/maps"):
            return True
    return False


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        if fields := _read(path).rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append(int(path.split("/")[2]))
    family = [os.getpid()]
    for process in family:
        family += children.pop(process, [])
    return family[1:]


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""
