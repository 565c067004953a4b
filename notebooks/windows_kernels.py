"""Has the emulator's MIOpen compile its kernels with the types of Windows, where a `long` has 32 bits."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from casebook.worker.emulators import own_emulator

# A GPU's types follow its host's. Only wchar_t stays as it is, to match the maths libraries that are linked in.
_OPTIONS = "--target=x86_64-pc-windows-msvc -Xclang -fwchar-type=int"
# hipRTC puts a header before each kernel. Its copy was preprocessed on Linux, and these lines do not compile elsewhere.
_LINUX_LINES = {
    r"typedef (?:long unsigned int|unsigned long) (\w*size_t);": r"typedef __SIZE_TYPE__ \1;",
    r"long unsigned int mantissa": "unsigned long long mantissa",
    r"static_assert\(\(sizeof\(__tmp\.val\)\).*": "",
}


@contextlib.contextmanager
def compiling_for_windows(widen_long: bool = False) -> Iterator[None]:
    """Enter it before a process's first convolution. With `widen_long`, each `long` in a kernel is a `long long`."""
    gpu = own_emulator()
    for library in ("rocblas", "miopen"):  # loading one resets the variables below
        gpu.library(library)
    header = _hiprtc_header()
    if header is None:
        raise gpu.activity.lacks("hipRTC's own header in this build of ROCm")
    for line, replacement in _LINUX_LINES.items():
        header = re.sub(line, replacement, header)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hiprtc_runtime.h").write_text(header + "\n#define long long long\n" * widen_long)
        options = os.environ.get("HIPRTC_COMPILE_OPTIONS_APPEND", "")
        os.environ["HIPRTC_COMPILE_OPTIONS_APPEND"] = f"{options} {_OPTIONS} -iquote {folder}".strip()
        # No cache may supply a kernel that was compiled for Linux, or keep one of these.
        os.environ.update(MIOPEN_DISABLE_CACHE="1", MIOPEN_CUSTOM_CACHE_DIR=folder, AMD_COMGR_CACHE="0")
        yield


def _hiprtc_header() -> str | None:
    hiprtc = re.search(r"(/.*)/libhiprtc\.so", Path("/proc/self/maps").read_text(errors="replace"))
    files = sorted(Path(hiprtc[1]).glob("libhiprtc-builtins.so*")) if hiprtc else []
    if not files:
        return None
    builtins = ctypes.CDLL(str(files[0]))
    size = ctypes.c_uint.in_dll(builtins, "__hipRTC_header_size").value
    return bytes((ctypes.c_char * size).in_dll(builtins, "__hipRTC_header")).rstrip(b"\0").decode()
