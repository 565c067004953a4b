"""How each fault stands on each card with each release: the one source of the picker and of the cards' pages."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from packaging.specifiers import SpecifierSet

from casebook.cases import Case
from casebook.cases.releases import release_name, release_of, release_order
from casebook.cases.standing import Assessment, assess, measured_fix
from casebook.current_release import ROCM
from casebook.products import product_table
from casebook.runs.known_stacks import Observations

# A reader may have any of these releases, though no run or report names it.
_RELEASES = """
    6.0.0 6.0.2 6.1.0 6.1.1 6.1.2 6.1.3 6.1.5 6.2.0 6.2.1 6.2.2 6.2.3 6.2.4 6.3.0 6.3.1 6.3.2 6.3.3 6.3.4 6.4.0 6.4.1
    6.4.2 6.4.3 6.4.4 7.0.0 7.0.1 7.0.2 7.1.0 7.1.1 7.2.0 7.2.1 7.2.2 7.2.3 7.2.4 7.12.0 7.13.0 7.14.0 7.14.1 10.0.0
    10.1.0
"""
# In the order in which a reader should meet them.
HEADINGS = {
    "affected": "✗ Affects you, where its conditions hold",
    "open": "! Seen on your GPU, real or emulated, and not known to be fixed in this release",
    "depends": "? Depends on more than your GPU and release",
    "fixed": "✓ Fixed",
    "not affected": "✓ Not seen on your GPU",
    "right when emulated": "✓ Right on the emulator, but untested on a card",
    "untested": "– Not known: no card has tested this pair",
}
_BASES = {
    "measured": "measured on a card",
    "reported": "reported upstream",
    "emulated": "emulated",
    "inferred": "inferred from other cards or releases",
}
_BOUNDS = {"<": "before {}", "<=": "up to {}", ">": "after {}", ">=": "from {}", "==": "{}", "!=": "except {}"}


@dataclass(frozen=True)
class Placing:
    heading: str
    basis: str
    emulated: str  # what runs on the emulator found


class Standings:
    def __init__(self, cases: Collection[Case], observations: Observations) -> None:
        self.faults, self._observations = [case for case in cases if case.kind == "fault"], observations
        tested = [(arch, observation.rocm) for (_, arch), found in observations.items() for observation in found]
        tested += [(report.arch, report.rocm) for case in cases for report in case.reports]
        self.gpus = {arch: target.products for arch, target in product_table().targets.items()}
        self.gpus |= {arch: [] for arch in sorted(arch for arch, _ in tested) if arch and arch not in self.gpus}
        named = {ROCM, *_RELEASES.split(), *(rocm for _, rocm in tested), *(it.scope.fixed_rocm for it in self.faults)}
        self.releases = sorted(filter(release_of, set(map(release_name, named))), key=release_order, reverse=True)

    @cached_property
    def answers(self) -> dict[tuple[str, str], dict[str, Placing]]:
        """How each fault stands, by case and target and then by release."""
        return {
            (case.name, arch): {rocm: self._answer(case, arch, rocm) for rocm in self.releases}
            for case in self.faults
            for arch in self.gpus
        }

    def spans(self, case: Case, arch: str, heading: str) -> str:
        """The releases with this answer, such as "6.4.0 to 6.4.4, 7.2.4". A nightly neither joins nor parts a span."""
        answers = self.answers.get((case.name, arch), {})
        stable = [rocm for rocm in reversed(answers) if str(release_of(rocm)) == rocm]
        runs = [list(run) for has_it, run in groupby(stable, lambda rocm: answers[rocm].heading == heading) if has_it]
        nightlies = [rocm for rocm in reversed(answers) if rocm not in stable and answers[rocm].heading == heading]
        return ", ".join([span(run) for run in runs] or nightlies)

    def bases(self, case: Case, arch: str) -> list[str]:
        """The kinds of evidence that say that this card is affected, the strongest first."""
        found = {it.basis for it in self.answers[case.name, arch].values() if it.heading == "affected"}
        # A run or a report that names no release of ROCm is in none of the answers.
        found |= {it.basis for it in self._observations.get((case.name, arch), []) if it.reproduced}
        found |= {"reported" for it in case.reports if (it.arch, it.verdict) == (arch, "reproduced")}
        return [words for basis, words in _BASES.items() if basis in (found or {"inferred"})]

    def searched(self, case: Case) -> str:
        """What searches over releases found of this case, in words. Empty if there was none."""
        return measured_fix(it for (name, _), found in self._observations.items() if name == case.name for it in found)

    def periods(self, arch: str) -> list[tuple[list[str], list[Case], int]]:
        """Runs of releases that are alike, newest first: the faults known to affect them, and how many are open."""
        seen = self.faults_of(arch)

        def summary(rocm: str) -> tuple[list[Case], int]:
            faults = self.by_heading(arch, rocm)
            settled = faults["affected"] + faults["fixed"] + faults["not affected"]
            return faults["affected"], sum(case not in settled for case in seen)

        stable = [rocm for rocm in self.releases if str(release_of(rocm)) == rocm]
        return [(list(run)[::-1], *alike) for alike, run in groupby(stable, summary)]

    def by_heading(self, arch: str, rocm: str) -> dict[str, list[Case]]:
        return {
            heading: [case for case in self.faults if self.answers[case.name, arch][rocm].heading == heading]
            for heading in HEADINGS
        }

    def faults_of(self, arch: str) -> list[Case]:
        """The faults that touch this card in any release, and first those that matter most in the current one."""
        return [
            case
            for cases in self.by_heading(arch, ROCM).values()
            for case in cases
            if self.spans(case, arch, "affected")
            or assess(case, arch, None, from_runs=self._observations.get((case.name, arch), [])).seen_on_target
        ]

    def expected(self, case: Case) -> list[tuple[list[str], str, str]]:
        """Where a reproducer should fail: cards that are alike, with their faulty and their fixed releases."""
        if case.scope.packages:  # their releases decide, whichever ROCm a report happened to have
            return []
        alike: dict[tuple[str, str], list[str]] = {}
        for arch in product_table().targets:
            if fails := self.spans(case, arch, "affected"):
                alike.setdefault((fails, self.spans(case, arch, "fixed")), []).append(arch)
        return [(archs, *releases) for releases, archs in alike.items()]

    def _answer(self, case: Case, arch: str, rocm: str) -> Placing:
        found = assess(case, arch, rocm, from_runs=self._observations.get((case.name, arch), []))
        return Placing(_heading(case, found), found.basis, " ".join(dict.fromkeys(it.summary for it in found.emulated)))


def span(releases: list[str]) -> str:
    return releases[0] if len(releases) == 1 else f"{releases[0]} to {releases[-1]}"


def conditions_of(case: Case) -> str:
    """What a fault needs beside a card and a release."""
    scope = case.scope
    conditions = [f"Only on {scope.system}."] * bool(scope.system)
    for name, versions in scope.packages.items():
        bounds = sorted(SpecifierSet(versions), key=lambda bound: release_order(bound.version))
        words = ", ".join(_BOUNDS.get(bound.operator, "{}").format(bound.version) for bound in bounds)
        conditions.append(f"The fault is in {name} {words}.")
    return " ".join(conditions + [f"It depends on {scope.also}."] * bool(scope.also))


def _heading(case: Case, found: Assessment) -> str:
    """A standing's key in HEADINGS, which tell four kinds of untested apart."""
    if found.standing != "untested":
        return found.standing
    scope = case.scope
    if found.depends_on_packages or ((scope.system or scope.also) and (found.seen_on_target or not scope.archs)):
        return "depends"
    return "right when emulated" if found.basis == "emulated" else "open" if found.seen_on_target else "untested"
