"""Rewrites the emulator's pins from Debian's current indexes: python scripts/pin_debian.py

It downloads every package (about 3.5 GB), because the snapshot archive finds a file by a SHA-1 that no index gives.
"""

import hashlib
import json
import lzma
from functools import cache

import requests
from debian.deb822 import Packages

from casebook.downloads import Download, fetch
from casebook.emulator.debian import PINS, POOL

# Each part is (the suites to look in, its packages). A library's own package comes first.
SHARED = {
    "glibc": ("sid", "libc6"),
    "compiler": (
        "sid",
        "clang-22 lld-22 libclang-cpp22 libllvm22 libclang-common-22-dev libc6-dev linux-libc-dev libgcc-16-dev "
        "libstdc++-16-dev libstdc++6 libgcc-s1 libedit2 libbsd0 libmd0 libtinfo6 libffi8 libxml2-16 libz3-4 libzstd1 "
        "zlib1g libamdhip64-dev/experimental",
    ),
}
MIOPEN_NEEDS = "libamd-comgr3 libamdhip64-dev libboost-atomic1.90.0 libboost-filesystem1.90.0 libbz2-1.0 libsqlite3-0"
RELEASES = {
    "7.2.4": (
        "experimental sid",
        {
            "hip": "libamdhip64-7 libroctx64-4",
            "hipblaslt": "libhipblaslt1",
            "rocblas": "librocblas5",
            "miopen": f"libmiopen1 libmiopen-tests-data libhiprtc7 libhiprtc-builtins7 {MIOPEN_NEEDS}",
            "rocsolver": "librocsolver0 libfmt11",
        },
    ),
    "7.1.1": (
        "sid",
        {
            "hip": "libamdhip64-6 libroctx64-4",
            "hipblaslt": "libhipblaslt1",
            "rocblas": "librocblas4",
            "miopen": (
                f"libmiopen1 libhiprtc6 libhiprtc-builtins6 libllvm21 libclang-common-21-dev libnuma1 {MIOPEN_NEEDS}"
            ),
            "rocsolver": "librocsolver0 libfmt11",
        },
    ),
    "5.5.1": ("trixie", {"hip": "libamdhip64-5", "rocblas": "librocblas0", "rocsolver": "librocsolver0 libfmt10"}),
}


@cache
def index(suite: str) -> dict[str, Packages]:
    packed = requests.get(f"{POOL}dists/{suite}/main/binary-amd64/Packages.xz", timeout=60).content
    paragraphs = Packages.iter_paragraphs(lzma.decompress(packed).decode(), use_apt_pkg=False)
    return {entry["Package"]: entry for entry in paragraphs}


def pin(suites: str, name: str) -> dict[str, str | int]:
    name, _, only = name.partition("/")
    entry = next(index(suite)[name] for suite in (only or suites).split() if name in index(suite))
    size = int(entry["Size"])
    with fetch(Download(POOL + entry["Filename"], entry["SHA256"], size), large_downloads=True).open("rb") as file:
        sha1 = hashlib.file_digest(file, "sha1").hexdigest()
    return {
        "version": entry["Version"],
        "path": entry["Filename"],
        "size": size,
        "sha256": entry["SHA256"],
        "sha1": sha1,
    }


def main() -> None:
    parts = dict(SHARED)
    for release, (suites, own) in RELEASES.items():
        parts |= {f"{release}/{part}": (suites, names) for part, names in own.items()}
    pins = {part: [pin(suites, name) for name in names.split()] for part, (suites, names) in parts.items()}
    PINS.write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    main()
