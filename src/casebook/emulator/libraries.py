"""Gives a program the ROCm libraries that it lacks, and the stand-in for the runtime that it has."""

import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from casebook.emulator import stand_in, toolchain
from casebook.emulator.answers import CardFacts
from casebook.emulator.builds import RELEASES, TITLES, RocmBuild, build_around, find_build
from casebook.emulator.cards import Card
from casebook.emulator.client import Unsupported
from casebook.emulator.code_object import section_of
from casebook.emulator.debian import LIBRARY_FOLDER, Package, Part, emulator_cache, parts_of, pins
from casebook.emulator.process import Asker

# Profilers and monitors, which programs link and seldom call, with how their functions' names start.
_TOOLS = {
    stand_in.PROFILER: "rocprofiler_",
    "libroctracer64": "roctracer_",
    stand_in.MONITOR: "rsmi_",
    "libamd_smi": "amdsmi_",
}
_LAUNCHERS = {"hip_utils": "Triton", "ffi": "the program's own"}  # they load kernels for others
MIOPENS_COMPILER = "CASEBOOK_CLANG"
_OF_ROCM = re.compile(r"lib(roc(?!ksdb)|hip(?!ercontracer)|MIOpen|rccl|amd_?(comgr|smi|hip)|hsa|migraphx)")


def _release_of(soname: str) -> str | None:
    """The release that alone has a ROCm library of this name."""
    found = {part.partition("/")[0] for part, packages in pins().items() if soname in packages[0].libraries}
    return found.pop() if len(found & RELEASES.keys()) == 1 else None


def _is_a_stand_in(file: Path) -> bool:
    return file.is_relative_to(toolchain.compiled_folder().resolve())


def _imports_of(file: Path) -> tuple[list[str], list[str]]:
    """The libraries that a program or a library links, and the functions that it takes from them."""
    try:
        with file.open("rb") as contents:
            elf = ELFFile(contents)
            libraries = [tag.needed for tag in section_of(elf, ".dynamic").iter_tags("DT_NEEDED")]
            return libraries, section_of(elf, ".dynstr").data().decode(errors="replace").split("\0")
    except (OSError, ELFError, AttributeError):
        return [], []


def fetch(*parts: Part) -> None:
    """Unpack what is missing of these, and say first how much that is. Raises Unsupported."""
    if missing := {part: packages for part in parts if (packages := part.missing())}:
        from casebook.downloads import Unavailable

        size = sum(package.size for packages in missing.values() for package in packages)
        names = ", ".join(part.name for part in missing)
        print(
            f"The emulator needs {-(-size // 10**6):,} MB of Debian's packages, once: {names}.",
            file=sys.stderr,
            flush=True,
        )
        try:
            with ThreadPoolExecutor(2) as pool:  # one part unpacks while the next arrives
                list(pool.map(Part.unpack, missing))
        except Unavailable as error:
            raise Unsupported(f"{names}: {error}") from None


def _without_a_driver(brought: Path | None) -> Path:
    """The stand-in for the runtime beneath HIP's, which would talk to a card's driver."""
    pin = parts_of("hsa")["hsa"].pinned[0]
    pinned = pin.libraries[0], {"ROCR_1": pin.functions.split()}
    return stand_in.lacking(*(stand_in.exports_of(brought) if brought else pinned))


def _able_to_compile(build: RocmBuild, library: Path) -> Path:
    """The library itself, or for a MIOpen that runs clang by its path, a copy whose commands name ours instead."""
    if not (build.runs_clang and library.name.startswith("libMIOpen")):
        return library
    copy = toolchain.compiled_folder() / f"libMIOpen.so.{build.parts['miopen'].packages[0].sha256[:12]}"
    if not toolchain.is_sound(copy):
        ours = f'"${MIOPENS_COMPILER}"'.encode()
        paths = re.compile(rb"(/build/[\w/.+-]+|/usr/bin)/clang(\+\+)?-\d+(?=\0)")
        (draft := copy.with_name(f".{os.getpid()}")).write_bytes(
            paths.sub(lambda path: ours.ljust(len(path[0])), library.read_bytes())
        )
        toolchain.put_in_place(draft, copy)
    return copy


class Libraries:
    def __init__(self, card: Card, rocm: str | None) -> None:
        self._card, self._chosen = card, find_build(rocm, card) if rocm else None
        self._real_runtimes: dict[Path, Path] = {}  # by the stand-in for each
        self._for_brought: set[Path] = set()  # the stand-ins for runtimes that came with the program
        self._told: dict[str, dict[str, str]] = {}  # the versions that `facts` gave, by build
        self._checked: set[Part] = set()
        self._turn = threading.RLock()

    def build_of(self, asker: Asker, *wanted: str) -> RocmBuild:
        """The ROCm that fills this process's gaps: --rocm, or else the one of the HIP that it was built for."""
        if self._chosen:
            return self._chosen
        loaded = [self._real_runtimes.get(file, file).name for file in asker.files]
        sonames = [found[0] for name in (*loaded, *wanted) if (found := re.match(r".*?\.so\.\d+", name))]
        sonames.sort(key=lambda name: not name.startswith("libamdhip64"))
        release = next(filter(None, map(_release_of, sonames)), None)
        if release and self._card.target not in RELEASES[release]:
            raise Unsupported(f"a ROCm {release} with kernels for {self._card.target}")
        return find_build(release, self._card)

    def runtime_of(self, asker: Asker) -> Path | None:
        """The stand-in that this process has loaded."""
        return next((file for file in asker.files if file.name == "libamdhip64.so" and _is_a_stand_in(file)), None)

    def has_brought_its_runtime(self, asker: Asker) -> bool:
        return self.runtime_of(asker) in self._for_brought

    def facts(self, asker: Asker) -> CardFacts:
        real = self._real_runtimes.get(self.runtime_of(asker) or Path())
        build = build_around(real) if real and self.has_brought_its_runtime(asker) else self.build_of(asker)
        versions = self._told[build.choice] = build.versions()
        return {
            "target": self._card.target,
            "card": self._card.name,
            "rocm": build.release,
            "choice": build.choice,
            "origin": build.origin,
            "libraries": versions,
        }

    def is_fetched(self, file: Path) -> bool:
        return file.is_relative_to(emulator_cache().resolve())

    def title_of(self, file: Path) -> str:
        """What to call the library or program that holds a kernel, with its version if it was fetched."""
        name = re.sub(r"^lib|\.(so|cpython).*", "", file.name)
        if name in _LAUNCHERS:
            return _LAUNCHERS[name]
        title = TITLES.get(name.lower(), name)
        parts = [part for part in self._checked if file.is_relative_to(part.root.resolve()) or name == "MIOpen"]
        versions = [it.release for part in parts for it in part.packages if f"lib{name}.so" in " ".join(it.libraries)]
        return f"{title} {versions[0]} (Debian)" if versions and self.is_fetched(file) else title

    def for_loader(self, asker: Asker, name: str, needer: str) -> Path | None:
        """The file to load for a name that was not found, or in place of a runtime that was. None leaves it be."""
        file = asker.path(name) if "/" in name else None
        if file and _is_a_stand_in(file):
            return None
        brought = file if file and file.stat().st_size else None  # the empty one is for Triton, which wants a path
        name = Path(name).name
        with self._turn:
            if name.startswith("libhsa-runtime64"):
                return _without_a_driver(brought)
            if name.startswith("libamdhip64") and (runtime := self.runtime_of(asker)):
                return runtime
            if brought and name.startswith(stand_in.MONITOR):
                return stand_in.lacking(*stand_in.exports_of(brought))
            if brought:
                self._for_brought.add((runtime := self._stand_in_for(brought)).resolve())
                return runtime
            is_rocms = bool(_OF_ROCM.match(name.removeprefix(stand_in.REAL)))
            linked, symbols = _imports_of(asker.path(needer)) if is_rocms else ([], [])
            build = self.build_of(asker, name, *linked)
            # A deferred library has only the C functions.
            stem = name.partition(".so")[0].removeprefix("lib")
            in_cpp = any(symbol.startswith(f"_ZN{len(stem)}{stem}") for symbol in symbols)
            if found := self._find(build, name, defer=not (in_cpp or name.startswith(stand_in.REAL))):
                if name.startswith(stand_in.MONITOR):
                    return stand_in.lacking(*stand_in.exports_of(found))
                return self._stand_in_for(found) if name.startswith("libamdhip64") else found
        if not is_rocms:
            return None
        if name in linked and (prefix := _TOOLS.get(name.partition(".so")[0])):
            return stand_in.lacking(name, {"": [it for it in symbols if re.fullmatch(rf"{prefix}\w+", it)]})
        other = _release_of(name)
        advice = f"ROCm {build.release} does not have. Try --rocm {other}" if other else "no ROCm on offer has"
        raise Unsupported(f"{name}, which {advice}")

    def for_bridge(self, asker: Asker, library: str) -> Path:
        """The file of a library that is named as in TITLES, or of the stand-in for "hip"."""
        with self._turn:
            if library == "hip" and (runtime := self.runtime_of(asker)):
                return runtime
            build = self.build_of(asker)
            self._fetch(build, *build.parts_for(library))
            if not (file := build.file(library)):
                raise Unsupported(f"{TITLES[library]}, which it cannot have from this ROCm")
            # MIOpen has other solvers than those that call rocBLAS.
            if gap := self.gap(build, "rocblas" if library == "rocsolver" else library):
                raise Unsupported(gap)
            return self._stand_in_for(file) if library == "hip" else _able_to_compile(build, file)

    def has_kernels(self, asker: Asker, library: str) -> bool:
        with self._turn:
            build = self.build_of(asker)
            self._fetch(build, *build.parts_for(library))
            return not self.gap(build, library)

    def _stand_in_for(self, real: Path) -> Path:
        runtime = stand_in.hip_runtime(real.resolve())
        self._real_runtimes[runtime.resolve()] = real.resolve()
        return runtime

    def _find(self, build: RocmBuild, wanted: str, defer: bool) -> Path | None:
        name = wanted.removeprefix(stand_in.REAL)
        if installed := [folder / name for folder in build.folders if not build.parts and (folder / name).exists()]:
            return installed[0]
        for part in (*build.parts.values(), toolchain.compiler()):
            for package in part.packages:
                # Only ROCm's own may be asked for with no version, as TensorFlow does.
                for soname in package.libraries:
                    if name == soname or (_OF_ROCM.match(name) and soname.startswith(f"{name}.")):
                        return self._supply(build, part, package, soname, defer)
        return None

    def _supply(self, build: RocmBuild, part: Part, package: Package, soname: str, defer: bool) -> Path:
        if defer and package.functions:
            return stand_in.deferred(soname, package.functions.split())
        # A helper such as libsqlite3 comes by itself, since several parts may share it.
        self._fetch(build, part if package == part.packages[0] else part.only(package))
        return _able_to_compile(build, part.root / LIBRARY_FOLDER / soname)

    def _fetch(self, build: RocmBuild, *parts: Part) -> None:
        if unchecked := [part for part in parts if part not in self._checked]:
            fetch(*unchecked)
            if self._told.get(build.choice, build.versions()) != build.versions():
                raise Unsupported(
                    "the version of a library that this run has on record, as Debian dropped it. Run again"
                )
            self._checked.update(unchecked)

    def gap(self, build: RocmBuild, library: str) -> str | None:
        """Without its kernels for a card, a library aborts the process. That is a gap in this build, and no fault."""
        folder = build.kernel_folder(library)
        if folder and not any(folder.rglob(f"*{self._card.target}*")):
            return f"kernels for {self._card.target} in this build of {TITLES.get(library, library)}"
        return None
