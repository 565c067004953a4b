"""Where a fault came and went among the releases of one package, as the book measured it on one card."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, computed_field, field_validator

from casebook.cases.releases import release_of, release_order
from casebook.project import NAME_PATTERN

ROCM = "rocm"  # in the place of a package's name
RELEASE_PATTERN = r"^\d[\w.+]{0,40}$"
_STATES = {False: "right in", True: "fails in", None: "no answer in"}


class ReleaseHistory(BaseModel):
    """One card's result with each release of one package."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    package: str = Field(pattern=NAME_PATTERN, description='Its name on PyPI, or "rocm".')
    arch: str = Field(pattern=r"^\w{1,20}$")
    fails: dict[Annotated[str, Field(pattern=RELEASE_PATTERN)], bool | None] = Field(
        description="By release, oldest first. Null where there was no answer."
    )

    @field_validator("fails")
    @classmethod
    def _oldest_first(cls, fails: dict[str, bool | None]) -> dict[str, bool | None]:
        return {release: fails[release] for release in sorted(fails, key=release_order)}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def came_in(self) -> str | None:
        """The first release that fails, if an older one is right."""
        answers = self.answers
        first = next((release for release, failed in answers.items() if failed), None)
        return first if first != next(iter(answers), None) else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fixed_in(self) -> str | None:
        """The first right release after the last that fails."""
        releases, failed = list(self.answers), list(self.answers.values())
        return releases[-failed[::-1].index(True)] if True in failed and not failed[-1] else None

    @property
    def answers(self) -> dict[str, bool]:
        return {release: failed for release, failed in self.fails.items() if failed is not None}

    @property
    def title(self) -> str:
        return title_of(self.package)

    @property
    def course(self) -> str:
        """The results in words, such as "right in 3.4.0, fails in 3.5.0 to 3.6.0, right in 3.7.0"."""
        spans = [(failed, list(releases)) for failed, releases in groupby(self.fails, self.fails.get)]
        return ", ".join(
            f"{_STATES[failed]} {(' and ' if len(span) == 2 else ' to ').join(dict.fromkeys([span[0], span[-1]]))}"
            for failed, span in spans
        )

    def has_fix(self, version: str | None) -> bool:
        """Whether this version is the measured fix, or newer."""
        asked, fixed = release_of(version), release_of(self.fixed_in)
        return bool(asked and fixed and asked >= fixed)

    def joined_with(self, other: "ReleaseHistory") -> "ReleaseHistory":
        """The answers of both. A failure is proof, so it overrules a pass."""
        ours, theirs = self.answers, other.answers
        fails = {release: bool(ours.get(release) or theirs.get(release)) for release in ours | theirs}
        return ReleaseHistory(package=self.package, arch=self.arch, fails=dict(fails))


def title_of(package: str) -> str:
    return {ROCM: "ROCm", "triton": "Triton"}.get(package, package)


def describe_histories(histories: Iterable[ReleaseHistory]) -> str:
    """A clause for each course of one package, with the cards that share it."""
    cards: dict[str, list[str]] = {}
    for history in histories:
        cards.setdefault(history.course, []).append(history.arch)
    return "; ".join(f"{', '.join(archs)}: {course}" for course, archs in cards.items())
