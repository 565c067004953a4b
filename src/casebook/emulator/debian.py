"""Debian's packages, pinned by hash, and unpacked into the cache with no root."""

import hashlib
import json
import os
import sys
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from casebook.cache import cache_folder

PINS = Path(__file__).with_name("pins.json")  # scripts/pin_debian.py writes it
POOL = "https://deb.debian.org/debian/"
# The pool drops a version once the next one is out. The snapshot archive keeps every file, by its SHA-1.
SNAPSHOT = "https://snapshot.debian.org/file/"
LIBRARY_FOLDER = "usr/lib/x86_64-linux-gnu"


@dataclass(frozen=True)
class Package:
    version: str
    path: str
    size: int
    sha256: str
    sha1: str


@dataclass(frozen=True)
class Part:
    """Packages that are needed together. The parts of one release share a root."""

    name: str
    packages: tuple[Package, ...]
    root: Path

    @property
    def size(self) -> int:
        return sum(package.size for package in self.packages)

    @property
    def is_unpacked(self) -> bool:
        return self._stamp.exists()

    @property
    def _stamp(self) -> Path:
        return self.root / f".unpacked-{self.name}"

    def unpack(self) -> None:
        """Raises downloads.Unavailable. An unpacking that is cut off leaves no stamp, and is done again."""
        if self.is_unpacked:
            return
        from casebook.downloads import Unavailable

        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._stamp.with_name(f".lock-{self.name}")):
                if self.is_unpacked:
                    return
                archives = [_download(package) for package in self.packages]
                print(f"Unpacking {self.name}", file=sys.stderr, flush=True)
                for archive in archives:
                    _extract(archive, self.root)
                self._stamp.touch()
        except OSError as error:
            raise Unavailable(
                f"{self.name} could not be unpacked: {error.strerror} (CASEBOOK_CACHE chooses the cache folder)."
            ) from None
        for archive in archives:
            archive.unlink(missing_ok=True)


def emulator_cache() -> Path:
    return cache_folder().absolute() / "emulator"  # a script may change its folder


@cache
def pins() -> dict[str, tuple[Package, ...]]:
    """By "PART" or "RELEASE/PART"."""
    return {name: tuple(Package(**pin) for pin in part) for name, part in json.loads(PINS.read_bytes()).items()}


def parts_of(group: str) -> dict[str, Part]:
    """`group` is a release, "glibc" or "compiler". New pins get a new root, so that old files never mix with them."""
    own = {name.split("/")[-1]: part for name, part in pins().items() if name.split("/")[0] == group}
    digest = hashlib.sha256("".join(package.sha256 for part in own.values() for package in part).encode())
    root = emulator_cache() / f"{group}-{digest.hexdigest()[:10]}"
    return {name: Part(name, packages, root) for name, packages in own.items()}


def _download(package: Package) -> Path:
    from casebook.downloads import Download, Unavailable, fetch

    reasons = []
    for url in (POOL + package.path, f"{SNAPSHOT}{package.sha1}/{Path(package.path).name}"):
        try:
            return fetch(Download(url, package.sha256, package.size), large_downloads=True)
        except Unavailable as error:
            reasons.append(str(error))
    raise Unavailable(" ".join(reasons))


def _extract(archive: Path, root: Path) -> None:
    from debian.arfile import ArFile

    def inside_root(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        if member.name.startswith("./usr/share/doc/"):
            return None
        if member.issym() and member.linkname.startswith("/"):
            member = member.replace(linkname=os.path.relpath(member.linkname, os.path.dirname(member.name[1:])))
        return tarfile.data_filter(member, folder)

    with archive.open("rb") as file:
        data = next(member for member in ArFile(fileobj=file).getmembers() if member.name.startswith("data.tar"))
        with tarfile.open(fileobj=data, mode="r:*") as contents:  # type: ignore[call-overload]
            contents.extractall(root, members=contents, filter=inside_root)
