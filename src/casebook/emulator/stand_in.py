"""Builds the stand-in HIP runtime, under the name and with the symbols of a build's real one."""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from casebook.emulator import toolchain
from casebook.emulator.builds import RocmBuild
from casebook.emulator.code_object import section_of
from casebook.problems import CasebookError

FILE_NAME = "libamdhip64.so"  # hiprtc opens it by this name, to ask for the card
_ONCE_IN_CPP = ("hipExtModuleLaunchKernel",)  # HIP 5 gave these C++ names


def stand_in_folder(build: RocmBuild) -> Path:
    """The stand-in's folder for this build, which comes first on the library path."""
    real = build.file("hip")
    identity = f"{real} {real and int(real.stat().st_mtime)}"
    return toolchain.compiled_folder() / f"hip-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def build_stand_in(build: RocmBuild) -> Path:
    path, real = stand_in_folder(build) / FILE_NAME, build.file("hip")
    if toolchain.is_sound(path) or not real:
        return path
    try:
        soname, versions = _exports(real)
    except (ELFError, AttributeError, StopIteration):
        raise CasebookError(f"{real} is damaged, or is not HIP's runtime. Install that ROCm again.") from None
    known = set(re.findall(r"^\w[\w *]*?\b(_*hip\w+)\(", (toolchain.SOURCES / "hip.h").read_text(), re.M))
    exported = {name for names in versions.values() for name in names}
    aliases = {name: own for own in _ONCE_IN_CPP for name in exported if name.startswith(f"_Z{len(own)}{own}")}
    lacking = sorted(exported - known - aliases.keys())
    source = '#include "hip.h"\n' + "".join(f"LACKING({name})\n" for name in lacking)
    source += "".join(f'extern "C" [[gnu::alias("{own}")]] void {name}();\n' for name, own in aliases.items())
    script = "".join(f"{version} {{ global: {'; '.join(names)}; }};\n" for version, names in versions.items())
    return toolchain.shared_library(path, source, ["-O1"], soname=soname, versions=script)


def hip_version(build: RocmBuild) -> int:
    """The number that hipRuntimeGetVersion gives, read from the name of the real runtime's file."""
    real = build.file("hip")
    major, minor, patch, *_ = [*map(int, re.findall(r"\d+", real.name.partition(".so")[2] if real else "")), 0, 0, 0]
    return (major or 7) * 10_000_000 + minor * 100_000 + patch % 100_000


def _exports(library: Path) -> tuple[str, dict[str, list[str]]]:
    """Its name, and its functions by symbol version."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        soname = next(section_of(elf, ".dynamic").iter_tags("DT_SONAME")).soname
        definitions = section_of(elf, ".gnu.version_d").iter_versions()
        names = {version["vd_ndx"]: next(aliases).name for version, aliases in definitions}
        versions = defaultdict(list)
        for symbol in section_of(elf, ".gnu.version").iter_symbols():
            if symbol["ndx"] in names and re.match(r"(_Z\d+|_*)hip(?!rtc|_\d)", symbol.name):
                versions[names[symbol["ndx"]]].append(symbol.name)
    return soname, versions
