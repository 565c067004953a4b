"""Builds what is put into a program: the loader's hook, and the libraries that stand in for real ones."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from casebook.emulator import toolchain
from casebook.emulator.client import Unsupported
from casebook.emulator.code_object import section_of

REAL = "real-"  # a stand-in asks the loader for this and its own name, to get the library that it stands for
MONITOR = "librocm_smi64"
PROFILER = "librocprofiler-sdk"
_ANSWERS = {MONITOR: "hip/monitor.h", PROFILER: "hip/profiler.h"}  # the few calls of each that are not lacking
_AN_ERROR = 0x1000  # HSA_STATUS_ERROR. In the other libraries too, only 0 is success
# Calls that do just what another does here. A name that ends in _spt or WithFlags needs no row.
_SAME = {
    "hipCtxSynchronize": "hipDeviceSynchronize",
    "hipFreeHost": "hipFree",
    "hipGetDevicePropertiesR0000": "hipGetDeviceProperties",
    "hipHccModuleLaunchKernel": "hipExtModuleLaunchKernel",
    "hipHostAlloc": "hipHostMalloc",
    "hipHostFree": "hipFree",
    "hipMemAllocHost": "hipMallocHost",
    "hipMemAllocPitch": "hipMallocPitch",
    "hipMemcpyWithStream": "hipMemcpyAsync",
    "hipModuleLoadDataEx": "hipModuleLoadData",
    "hipModuleLoadFatBinary": "hipModuleLoadData",
}
_NEEDS_THE_THREADS_STREAM = "hipStreamBeginCapture_spt"


class Exports(NamedTuple):
    soname: str
    versions: dict[str, list[str]]  # its functions, by symbol version. Those with none are under ""


def exports(library: BinaryIO) -> Exports:
    elf = ELFFile(library)
    soname = next(section_of(elf, ".dynamic").iter_tags("DT_SONAME")).soname
    table, defined = section_of(elf, ".gnu.version"), section_of(elf, ".gnu.version_d")
    names = {it["vd_ndx"]: next(more).name for it, more in (defined.iter_versions() if defined else ())} | {1: ""}
    versions: dict[str, list[str]] = {name: [] for name in names.values()}
    for number, symbol in enumerate(section_of(elf, ".dynsym").iter_symbols()):
        if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["type"] == "STT_FUNC":
            versions[names.get(table.get_symbol(number)["ndx"], "") if table else ""].append(symbol.name)
    return Exports(soname, versions)


def hook() -> Path:
    return _built("hook.so", '#include "hip/hook.h"\n', ["-ffreestanding", "-fno-stack-protector", "-march=x86-64"])


def hip_runtime(real: Path) -> Path:
    """The stand-in HIP runtime, with the name, the version and the functions of this real one."""
    soname, versions = exports_of(real)
    known = set(re.findall(r"^\w[\w *]*?\b(_*hip\w+)\(", _sources(), re.M))
    lines = ['#include "hip/runtime.h"', '#include "hip/forwarding.h"']
    for number, name in enumerate(sorted(name for names in versions.values() for name in names)):
        plain = re.sub(r"^_Z\d+(hip[A-Za-z]+?Kernel)P.*|_spt$|WithFlags$", r"\1", name)  # HIP 5 had two in C++
        own = _SAME.get(plain, plain)
        if name in known or not re.match(r"(_Z\d+|_*)hip", name):
            continue
        if own in known and name != _NEEDS_THE_THREADS_STREAM:
            lines.append(f'asm(".globl {name}; .set {name}, {own}");')
        elif name.startswith("hiprtc"):  # before HIP 7, the runtime held the compiler too
            lines.append(f'FORWARDED({number}, "{name}", "{soname.replace("amdhip64", "hiprtc")}")')
        else:
            lines.append(f'LACKING({number}, "{name}", lacks("the HIP call {name}"))')
    flags = ["-O1", f"-DRUNTIME_VERSION={hip_version(real, soname)}", f'-DSONAME="{soname}"']
    # hipRTC opens it by this name, to ask for the card.
    return _built("libamdhip64.so", "\n".join(lines), flags, soname, _version_script(versions))


def hip_version(real: Path, soname: str) -> int:
    """The number that hipRuntimeGetVersion gives, read from the name of the real runtime's file."""
    numbers = re.findall(r"\d+", real.name.partition(".so")[2] or soname.partition(".so")[2])
    major, minor, patch, *_ = [*map(int, numbers), 0, 0, 0]
    return (major or 7) * 10_000_000 + minor * 100_000 + patch % 100_000


def lacking(soname: str, versions: dict[str, list[str]]) -> Path:
    """A library that a program may link, but whose calls are lacking, apart from those in _ANSWERS."""
    header = _ANSWERS.get(soname.partition(".so")[0])
    known = re.findall(r"^\w+ (\w+)\(", (toolchain.SOURCES / header).read_text(), re.M) if header else []
    lines = [f'#include "{header}"'] if header else []
    lines += [
        f'LACKING({number}, "{name}", (tell_of_lack("{name} in {soname}"), {_AN_ERROR}))'
        for number, name in enumerate(name for names in versions.values() for name in names)
        if name not in known
    ]
    return _built(soname, "\n".join(['#include "hip/forwarding.h"', *lines]), [], soname, _version_script(versions))


def deferred(soname: str, functions: Iterable[str]) -> Path:
    """A library that fetches and loads the real one when it is first called, and hands each call on."""
    lines = [f'FORWARDED({number}, "{name}", "{REAL}{soname}")' for number, name in enumerate(functions)]
    return _built(f"deferred-{soname}", "\n".join(['#include "hip/forwarding.h"', *lines]), [], soname)


@cache
def exports_of(real: Path) -> Exports:
    try:
        with real.open("rb") as file:
            return exports(file)
    except (ELFError, AttributeError, StopIteration):
        raise Unsupported(f"a sound {real}: it is damaged, or is no shared library. Install it again") from None


def _version_script(versions: dict[str, list[str]]) -> str:
    listed = {version: "".join(f"{name}; " for name in names) for version, names in versions.items() if version}
    return "".join(f"{version} {{ {names and f'global: {names}'}}};\n" for version, names in listed.items())


@cache
def _sources() -> str:
    return "".join(path.read_text() for path in sorted(toolchain.SOURCES.glob("hip/*.h")))


def _built(name: str, source: str, flags: Sequence[str], soname: str = "", versions: str = "") -> Path:
    digest = hashlib.sha256(repr((_sources(), source, flags, versions)).encode()).hexdigest()[:12]
    path = toolchain.compiled_folder() / f"stand-in-{digest}" / name
    return toolchain.shared_library(path, source, flags, soname=soname, versions=versions)
