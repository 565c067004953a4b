"""A file of faults that a team knows of and lives with, so that they no longer close the gate."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from casebook.cases import first_complaint
from casebook.cases.text_files import read_toml
from casebook.problems import CasebookError


class Acceptance(BaseModel):
    """One accepted fault. It covers a regression that matches every pattern that it gives."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    reason: str = Field(default="accepted", min_length=1)
    kind: str | None = None
    case: str | None = None
    check: str | None = None
    op: str | None = None
    layer: str | None = None
    location: str | None = None

    @property
    def patterns(self) -> dict[str, str]:
        return self.model_dump(exclude={"reason"}, exclude_none=True)

    def covers(self, regression: Mapping[str, object]) -> bool:
        return all(
            isinstance(value := regression.get(key), str) and (value == pattern or fnmatchcase(value, pattern))
            for key, pattern in self.patterns.items()
        )


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    accept: list[Acceptance] = []


def read_acceptances(path: Path | None) -> list[Acceptance]:
    if path is None:
        return []
    if not path.is_file():
        raise CasebookError(f'There is no file of accepted faults "{path}".')
    keys = ", ".join(name for name in Acceptance.model_fields if name != "reason")
    hint = f"Write each as [[accept]], with a reason and at least one of: {keys}."
    try:
        acceptances = _File.model_validate(read_toml(path)).accept
    except ValidationError as error:
        raise CasebookError(f"{path}: {first_complaint(error)}. {hint}") from None
    if not all(acceptance.patterns for acceptance in acceptances):
        raise CasebookError(f"{path} has an entry that would accept everything. {hint}")
    return acceptances


def reason_to_accept(regression: Mapping[str, object], acceptances: list[Acceptance]) -> str | None:
    return next((acceptance.reason for acceptance in acceptances if acceptance.covers(regression)), None)
