"""The files in a wheel, a zip, a Debian package or a tarball, read without unpacking it to disk."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import zstandard
from debian.arfile import ArError, ArFile, ArMember

from casebook.targets.reader import Damaged, Reader

# zipfile raises the last two for a password and for a method that it lacks.
FAILURES = (
    zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstandard.ZstdError, gzip.BadGzipFile,
    EOFError, UnicodeDecodeError, RuntimeError, NotImplementedError,
)  # fmt: skip


def zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Reader:
    return Reader(archive.open(member), member.file_size, on_disk=False)


def tar_members(path: Path) -> Iterator[tuple[str, Reader]]:
    with path.open("rb") as file:
        tarball: Any = _debian_data(file) if path.suffix == ".deb" else file
        with tarfile.open(fileobj=_unpacked(tarball, tarball.name), mode="r|", bufsize=1 << 18) as archive:
            for member in archive:
                if member.isfile() and (data := archive.extractfile(member)):
                    yield member.name.removeprefix("./"), Reader(data, member.size, on_disk=False)


def _unpacked(file: IO[bytes], name: str) -> Any:
    if name.endswith("xz"):
        return lzma.LZMAFile(file)
    if name.endswith("gz"):
        return gzip.GzipFile(fileobj=file)
    return zstandard.ZstdDecompressor().stream_reader(file) if name.endswith("zst") else file


def _debian_data(file: BinaryIO) -> ArMember:
    """The tarball of a .deb's files."""
    try:
        return next(member for member in ArFile(fileobj=file) if member.name.startswith("data.tar"))
    except (ArError, OSError, ValueError, StopIteration):
        raise Damaged("is cut short, or is not a Debian package") from None
