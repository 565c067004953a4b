"""The real ROCm packages that chapters and tests examine, each pinned by its checksum."""

import base64
import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomllib

from bitsandbytes_loader import LOADER
from casebook.downloads import Download, fetch

_PINS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

PACKAGES = {name: Download(**pin) for name, pin in _PINS["packages"].items()}

# Oldest first. Each release has its "wheel", and two files of it: the "header" with its list of GPUs, and a "library".
TENSORFLOW_ROCM = {
    release: {part: Download(pin["url"], **pin[part]) for part in ("wheel", "header", "library")}
    for release, pin in _PINS["tensorflow-rocm"].items()
}

# By system, then by release, oldest first. Each is the RECORD of a wheel, for `files_of`.
BITSANDBYTES = {
    system: {release: Download(**pin) for release, pin in releases.items()}
    for system, releases in _PINS["bitsandbytes"].items()
}


def files_of(record: Download) -> dict[str, Download]:
    """Each file that a wheel's RECORD lists, ready to be fetched by itself. Raises Unavailable."""
    files = {}
    for name, checksum, size in csv.reader(fetch(record).read_text(encoding="utf-8").splitlines()):
        if checksum:  # the RECORD has none for itself
            digest = base64.urlsafe_b64decode(checksum.removeprefix("sha256=") + "=")
            files[name] = Download(record.url, digest.hex(), int(size), name)
    return files


def bitsandbytes_wheels() -> dict[str, dict[str, dict[str, object]]]:
    """By system and release: the `sources` of the loader, and the names of the `libraries`. Raises Unavailable."""

    def read(record: Download) -> dict[str, object]:
        files = files_of(record)
        sources = {name: fetch(files[f"bitsandbytes/{name}"]).read_bytes() for name in LOADER}
        libraries = [name.rpartition("/")[2] for name in files if name.startswith("bitsandbytes/libbitsandbytes_")]
        return {"sources": sources, "libraries": libraries}

    with ThreadPoolExecutor(5) as pool:
        return {
            name: dict(zip(pins, pool.map(read, pins.values()), strict=True)) for name, pins in BITSANDBYTES.items()
        }
