"""The real ROCm packages that chapters and tests examine, each pinned by its checksum."""

import tomllib
from pathlib import Path

from casebook.downloads import Download

_PINS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

PACKAGES = {name: Download(**pin) for name, pin in _PINS["packages"].items()}

# Oldest first. Each release has its "wheel", and two files of it: the "header" with its list of GPUs, and a "library".
TENSORFLOW_ROCM = {
    release: {part: Download(pin["url"], **pin[part]) for part in ("wheel", "header", "library")}
    for release, pin in _PINS["tensorflow-rocm"].items()
}
