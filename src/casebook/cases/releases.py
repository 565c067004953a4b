"""Version numbers, as nightlies, vendors and bug reports write them."""

import re
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version


@cache
def release_of(text: str | None) -> Version | None:
    """The leading numbers of a version, which is all that nightlies and vendor builds have in common."""
    numbers = re.match(r"\d{1,9}(\.\d{1,9})*", text or "")
    return Version(numbers[0]) if numbers else None


@cache
def release_name(rocm: str | None) -> str:
    """One spelling for a release, so 6.4.0 for 6.4. A nightly keeps its own name."""
    version = release_of(rocm)
    if version and str(version) == rocm and len(version.release) < 3:
        return ".".join(map(str, (*version.release, 0, 0)[:3]))
    return rocm or ""


def release_order(rocm: str) -> tuple[Version, str]:
    return release_of(rocm) or Version("0"), rocm


@cache
def is_within(version: str | None, versions: str) -> bool:
    release = release_of(version)
    return release is not None and release in SpecifierSet(versions)
