"""Walks a file, an archive or a folder, and takes stock of its GPU code."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from casebook.problems import CasebookError
from casebook.targets import kpack
from casebook.targets.contents import read_contents
from casebook.targets.inventory import GpuFile, Inventory, Unreadable
from casebook.targets.reader import Damaged, Reader
from casebook.targets.target_ids import PROCESSOR, target_in_name

_ZIPS = (".whl", ".zip")
_TARS = (".deb", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.zst")
_PACKAGES = (".whl", ".deb")
_UNREAD_ARCHIVES = (".rpm", ".conda", ".7z", ".bz2", ".sif")
# Most of an environment; not worth opening.
_TEXT = (".py", ".pyc", ".pyi", ".h", ".hpp", ".cuh", ".inc", ".txt", ".json", ".js", ".html", ".cmake")

_TENSILE_INDEX = re.compile(r"TensileLibrary(_lazy)?(_gfx[0-9a-z+-]+)?\.(dat|yaml)(\.zlib)?")
_TENSILE_CODE = re.compile(r"TensileLibrary|Kernels\.so-")
_PER_GPU_FOLDER = re.compile(rf"[/\\]{PROCESSOR}[/\\]")


def scan(path: str | os.PathLike[str]) -> Inventory:
    """The GPU code under `path`. A file that cannot be read is listed as such, and the scan goes on."""
    root = Path(path)
    if not os.fspath(path) or not root.exists():
        raise CasebookError(f'There is no file or folder "{os.fspath(path)}".')
    if not root.is_dir() and not root.is_file():
        raise CasebookError(f"{root} is neither a regular file nor a folder.")
    if root.is_file() and root.name.endswith(_UNREAD_ARCHIVES):
        raise CasebookError(f"{root} is a kind of archive that is not read. Unpack it, and name the folder.")
    scanner = _Scanner(root)
    for file in scanner.walk() if root.is_dir() else [root]:
        with scanner.noting_damage(str(file)):
            scanner.add_path(file)
    scanner.inventory.files.sort(key=lambda file: file.path)
    return scanner.inventory


class _Scanner:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.inventory = Inventory()
        self._kpacks: dict[str, dict[str, frozenset[str]]] = {}

    @contextmanager
    def noting_damage(self, path: str, unpacking: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            self.inventory.unreadable.append(Unreadable(path, str(damage)))
        except unpacking as error:
            self.inventory.unreadable.append(Unreadable(path, f"is cut short or corrupt: {error}"))
        except OSError as error:
            self.inventory.unreadable.append(Unreadable(path, f"cannot be read: {error.strerror or error}"))

    def walk(self) -> Iterator[Path]:
        """Each file once. Links come last, so that a library is listed under its real name."""
        seen: set[str] = set()
        above = set(map(str, self.root.resolve().parents))
        direct, links = [(self.root, str(self.root.resolve()))], list[Path]()
        while direct or links:
            path, real = direct.pop() if direct else (links[-1], os.path.realpath(links.pop()))
            if real in seen or real in above:
                continue
            seen.add(real)
            if os.path.isfile(real):
                yield path
            elif os.path.isdir(real):
                with self.noting_damage(str(path)), os.scandir(path) as entries:
                    for entry in sorted(entries, key=lambda entry: entry.name, reverse=True):
                        if entry.name.endswith(_TEXT) and not entry.is_dir(follow_symlinks=False):
                            self.inventory.examined += 1
                        elif entry.is_symlink():
                            links.append(path / entry.name)
                        else:
                            direct.append((path / entry.name, os.path.join(real, entry.name)))

    def add_path(self, path: Path) -> None:
        # In a folder, zips and tarballs are mostly data sets.
        if path.name.endswith(_ZIPS + _TARS if path == self.root else _PACKAGES):
            self._add_archive(path)
            return
        with path.open("rb", buffering=0) as file:
            self._add(str(path), Reader(file, os.fstat(file.fileno()).st_size, on_disk=True))

    def _add_archive(self, path: Path) -> None:
        import zipfile

        from casebook.targets.archives import FAILURES, tar_members, zip_member

        with self.noting_damage(str(path), FAILURES):
            if path.name.endswith(_TARS):
                for name, reader in tar_members(path):
                    with self.noting_damage(f"{path}/{name}"):
                        self._add(f"{path}/{name}", reader)
                return
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    if member.is_dir() or member.filename.endswith(_TEXT):
                        self.inventory.examined += not member.is_dir()
                        continue
                    with self.noting_damage(f"{path}/{member.filename}", FAILURES):
                        self._add(f"{path}/{member.filename}", zip_member(archive, member))

    def _add(self, path: str, reader: Reader) -> None:
        self.inventory.examined += 1
        name = os.path.basename(path)
        if _TENSILE_INDEX.fullmatch(name):
            if not reader.size:
                raise Damaged("is empty")
            target = target_in_name(name)
            units = Counter([frozenset([target])] if target else [])
            self.inventory.files.append(GpuFile(path, "Tensile index", units, self._group(path, name)))
            return
        contents = read_contents(reader, name)
        if contents.reference:
            self.inventory.files.append(self._split_library(path, contents.reference, reader.on_disk))
        elif contents.units:
            group = path if contents.kind == "library" else self._group(path, name)
            self.inventory.files.append(GpuFile(path, contents.kind, contents.units, group))

    def _group(self, path: str, name: str) -> str:
        if Path(path) == self.root:
            return path
        folder = path[: -len(name)]
        below_root = 0 if self.root == Path() else len(str(self.root))
        if per_gpu := _PER_GPU_FOLDER.search(folder, below_root):
            return folder[: per_gpu.start()]
        if _TENSILE_CODE.match(name):
            return os.path.dirname(path) or "."
        return folder + re.sub(r"gfx\d[0-9a-zX]*(-\d)?(-generic)?([-:_](sramecc|xnack)[+-])*", "gfx*", name)

    def _split_library(self, path: str, reference: kpack.Reference, on_disk: bool) -> GpuFile:
        # As HIP's loader does, the first variable replaces the library's own list, and the second goes ahead of it.
        archives = _paths_in("ROCM_KPACK_PATH") or [*_paths_in("ROCM_KPACK_PATH_PREFIX"), *reference.archives]
        wanted = ", ".join(archives)
        if not on_disk:
            note = f"its GPU code is in {wanted}; install or unpack it to check that"
            return GpuFile(path, "split library", Counter(), path, note, code_elsewhere=True)
        units: dict[str, frozenset[str]] = {}
        claimed: frozenset[str] = frozenset()
        folder = os.path.dirname(os.path.realpath(path))
        for pattern in archives:
            for archive in glob.glob(glob.escape(os.path.join(folder, pattern)).replace(kpack.ANY_GPU, "*")):
                for unit, targets in self._kpack(os.path.realpath(archive)).items():
                    claimed |= targets
                    if unit.partition("#")[0] == reference.library:
                        units[unit] = units.get(unit, frozenset()) | targets
        note = f"loads its GPU code from {wanted}"
        return GpuFile(path, "split library", Counter(units.values()), path, note, claimed=claimed)

    def _kpack(self, path: str) -> dict[str, frozenset[str]]:
        if path not in self._kpacks:
            self._kpacks[path] = {}
            if os.path.isfile(path):
                try:
                    with open(path, "rb") as file:
                        self._kpacks[path] = kpack.read_archive(Reader(file, os.path.getsize(path), on_disk=True))
                except (Damaged, OSError):
                    pass  # HIP skips such an archive too, so the library lacks that GPU.
        return self._kpacks[path]


def _paths_in(variable: str) -> list[str]:
    return [os.path.abspath(path) for path in os.environ.get(variable, "").split(os.pathsep) if path]
