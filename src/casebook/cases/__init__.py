"""A case's declared facts and parameters, and the errors that lead to it."""

from casebook.cases.facts import (
    NAME_PATTERN,
    Case,
    HuntSignature,
    KnownError,
    Limits,
    Link,
    Scope,
    Source,
    UpstreamReport,
    VersionRange,
    all_cases,
    find_case,
    first_complaint,
    load_case,
)
from casebook.cases.releases import release_of
from casebook.cases.standing import Standing
from casebook.cases.text_files import read_text

__all__ = [
    "NAME_PATTERN",
    "Case",
    "HuntSignature",
    "KnownError",
    "Limits",
    "Link",
    "Scope",
    "Source",
    "Standing",
    "UpstreamReport",
    "VersionRange",
    "all_cases",
    "find_case",
    "first_complaint",
    "load_case",
    "read_text",
    "release_of",
]
