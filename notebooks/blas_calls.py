"""Calls the device's own BLAS through ctypes: rocBLAS (on a card or the emulator), cuBLAS, or NumPy's on a CPU.

Nothing is rearranged on the way, so the caller meets BLAS's conventions as they are.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import importlib
import mmap
import os
import platform
import re
import sys
from ctypes.util import find_library
from types import SimpleNamespace
from typing import Any

from casebook.worker.emulators import own_emulator

_HOST_TO_DEVICE = 1
_DEVICE_TO_HOST = 2


def open_blas(device: str) -> Any:
    """The library for "cpu" or "cuda:N", with a handle made on that GPU. None where there is no such library."""
    if device == "cpu":
        return _open_cpu_blas()
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")  # its wheel may bring libraries that no search path has
    on_windows = platform.system() == "Windows"
    finders = [_windows_library] if on_windows else [_loaded_library, _installed_library]
    for find in [own_emulator().library] if own_emulator() else finders:
        if (library := find("rocblas")) is not None:
            # On Linux, a look-up in rocBLAS also searches the HIP runtime that it was linked to.
            runtime = _windows_hip(library._name) if on_windows else library
            blas = SimpleNamespace(name="rocBLAS", runtime=runtime, prefix="hip", operations={"N": 111, "T": 112})
            blas.symbol, create = "rocblas_{}", library.rocblas_create_handle
            break
        if (library := find("cublas")) is not None and (runtime := find("cudart")) is not None:
            blas = SimpleNamespace(name="cuBLAS", runtime=runtime, prefix="cuda", operations={"N": 0, "T": 1})
            blas.symbol, create = "cublas{}_v2", library.cublasCreate_v2
            break
    else:
        return None
    blas.library, blas.handle = library, ctypes.c_void_p()
    select_gpu(blas, int(device.partition(":")[2] or 0))
    if status := create(ctypes.byref(blas.handle)):
        raise RuntimeError(f"{blas.name} could not make a handle: status {status}")
    return blas


def select_gpu(blas: Any, index: int) -> None:
    """Put later arrays on this GPU. The handle stays as it was made."""
    _runtime_call(blas, "SetDevice", index)


def call_blas(blas: Any, routine: str, *arguments: Any) -> int:
    """Call a routine such as "dgemm" with BLAS's own arguments, and return its status (always 0 on a CPU).

    An array is passed as its address. On a GPU, all the memory that it is a view of goes there and comes back.
    """
    number = ctypes.c_float if routine[0] == "s" else ctypes.c_double
    if blas.handle is None:
        _call_fortran(blas, routine, number, arguments)
        return 0
    copies: dict[int, tuple[Any, Any]] = {}
    passed: list[Any] = []
    try:
        for value in arguments:
            if isinstance(value, (str, int)):
                passed.append(blas.operations[value] if isinstance(value, str) else value)
            elif isinstance(value, float):
                passed.append(ctypes.byref(number(value)))
            else:
                passed.append(_on_gpu(blas, value, copies))
        name = blas.symbol.format(routine.capitalize() if blas.name == "cuBLAS" else routine)
        emulator = own_emulator()
        with emulator.using([]) if emulator else contextlib.nullcontext():  # it raises what the emulator lacked
            status = blas.library[name](blas.handle, *passed)
        if emulator and not status:
            emulator.activity.ran_on_amd(routine[1:], blas.name)
        _runtime_call(blas, "DeviceSynchronize")
        for owner, copy in copies.values():
            _runtime_call(blas, "Memcpy", _address(owner), copy, ctypes.c_size_t(owner.nbytes), _DEVICE_TO_HOST)
        return int(status)
    finally:
        for _, copy in copies.values():
            blas.runtime[blas.prefix + "Free"](copy)


def _address(array: Any) -> Any:
    return ctypes.c_void_p(array.ctypes.data)


def _on_gpu(blas: Any, array: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    owner = array if array.base is None else array.base
    if id(owner) not in copies:
        copy, size = ctypes.c_void_p(), ctypes.c_size_t(owner.nbytes)
        _runtime_call(blas, "Malloc", ctypes.byref(copy), size)
        copies[id(owner)] = owner, copy
        _runtime_call(blas, "Memcpy", copy, _address(owner), size, _HOST_TO_DEVICE)
    return ctypes.c_void_p(copies[id(owner)][1].value + array.ctypes.data - owner.ctypes.data)


def _runtime_call(blas: Any, name: str, *arguments: Any) -> None:
    if status := blas.runtime[blas.prefix + name](*arguments):
        explain = blas.runtime[blas.prefix + "GetErrorString"]
        explain.restype = ctypes.c_char_p
        raise RuntimeError(f"{blas.prefix}{name} failed: {explain(status).decode()}")


def _call_fortran(blas: Any, routine: str, number: Any, arguments: Any) -> None:
    """Fortran takes everything by address, and then the length of each string."""
    passed: list[Any] = []
    for value in arguments:
        if isinstance(value, (int, float)):
            passed.append(ctypes.byref(blas.integer(value) if isinstance(value, int) else number(value)))
        else:
            passed.append(value.encode() if isinstance(value, str) else _address(value))
    lengths = [ctypes.c_size_t(1) for value in arguments if isinstance(value, str)]
    try:
        blas.library[blas.symbol.format(routine)](*passed, *lengths)
    except SystemError as refusal:  # an older NumPy takes over BLAS's complaint, and raises it
        print(refusal.__cause__, file=sys.stderr, flush=True)


def _open_cpu_blas() -> Any:
    from numpy.linalg import _umath_linalg

    if platform.system() == "Windows":
        libraries = [ctypes.CDLL(path) for path in _in_site("numpy.libs/*openblas*.dll", "numpy/.libs/*openblas*.dll")]
    else:  # a look-up in NumPy's module also searches the BLAS that it was linked to
        libraries = [ctypes.CDLL(_umath_linalg.__file__), _installed_library("blas")]
    for library in libraries:
        for symbol in ("scipy_{}_64_", "{}_64_", "scipy_{}_", "{}_"):
            if hasattr(library, symbol.format("dgemm")):
                integer = ctypes.c_int64 if "64" in symbol else ctypes.c_int32
                return SimpleNamespace(name="CPU BLAS", library=library, symbol=symbol, integer=integer, handle=None)
    return None


def _loaded_library(name: str) -> Any:
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        if found := re.search(rf" (/.*/lib{name}(-\w+)?\.so[.\d]*)$", maps.read(), re.M):
            return ctypes.CDLL(found[1])
    return None


def _installed_library(name: str) -> Any:
    root, file = os.environ.get("ROCM_PATH", "/opt/rocm"), f"lib{name}.so"
    in_wheels = _in_site(f"_rocm_sdk_*/lib/{file}*", f"nvidia/*/lib/{file}*")
    for path in (*in_wheels, file, f"{root}/lib/{file}", f"{root}/{name}/lib/{file}", find_library(name)):
        with contextlib.suppress(OSError):
            if path:
                return ctypes.CDLL(path)
    return None


def _in_site(*patterns: str) -> list[str]:
    wanted = [os.path.join(glob.escape(entry), pattern) for entry in sys.path for pattern in patterns]
    return [os.path.abspath(path) for pattern in wanted for path in glob.glob(pattern)]


def _windows_files(pattern: str) -> list[str]:
    """In AMD's wheels, in torch's, or in the HIP SDK."""
    sdk = os.environ.get("HIP_PATH")
    in_sdk = glob.glob(os.path.join(glob.escape(sdk), "bin", pattern)) if sdk else []
    return [*_in_site(f"_rocm_sdk_*/bin/{pattern}", f"torch/lib/{pattern}"), *in_sdk]


def _windows_library(name: str) -> Any:
    for path in _windows_files("rocblas.dll" if name == "rocblas" else f"{name}64_*.dll"):
        with contextlib.suppress(OSError):
            if name == "rocblas":
                _windows_hip(path)  # a wheel keeps it in another folder, where the loader would not look
            return ctypes.CDLL(path)
    return None


def _windows_hip(rocblas: str) -> Any:
    """The runtime that this rocBLAS imports by name. A machine may have several, such as the driver's own."""
    with open(rocblas, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        names = re.findall(rb"amdhip64(?:_\d+)?\.dll", contents)
    name = names[0].decode() if names else "amdhip64.dll"
    return ctypes.CDLL(next(iter(_windows_files(name)), name))
