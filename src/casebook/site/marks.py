"""The marks in the book's tables of results. Each is a row of the findings table, which `casebook.results` gives."""

from collections.abc import Collection
from itertools import groupby
from typing import Any

import pandas

from casebook.cases import Case
from casebook.cases.history import ROCM, title_of
from casebook.cases.releases import release_name, release_order
from casebook.runs.records import DECIDED
from casebook.site.standings import span

Mark = Any  # a named tuple of the table's columns, and of `link`, `edge`, `mistake` and `version`

# Where several results share a place, it shows the first of these.
_PRECEDENCE = ["reproduced", "clean", "inconclusive", "skipped"]


class Marks:
    def __init__(self, findings: pandas.DataFrame, cases: Collection[Case]) -> None:
        rows = findings.where(findings.notna(), "").query("current == True")
        kind = rows.case.map({case.name: case.kind for case in cases})
        rocm = rows.rocm.map(release_name)
        rows = rows.assign(
            rocm=rocm,
            version=rocm,
            link=("../stacks/" + rows["stack"] + ".html#" + rows.case).where(rows.evidence != "reported", rows.source),
            edge=(rows.axis + " ≥ " + rows.first_bad.map(_spell)).where((rows.axis != "") & (kind != "survey"), ""),
            mistake=(kind == "mistake") & (rows.verdict == "reproduced"),
        )
        self._checks = rows.query("evidence in ('device', 'emulated') and package == ''")
        of_cases = _of_cases(self._checks.query("blames_stack == True and case_verdict != ''"))
        searched = rows.query("package != '' and stale == False and override == ''")

        def of_amd(evidence: str, *place: str) -> list[Mark]:
            own, points = (it[(it.vendor == "amd") & (it.evidence == evidence)] for it in (of_cases, searched))
            # A stack that lacks the package is skipped, which is no news beside that package's releases.
            own = own[(own.verdict != "skipped") | ~(own.case + own.arch).isin(points.case + points.arch)]
            of_rocm = points[(points.package == ROCM) & ~_claim(points).isin(_claim(own))]
            of_packages = _one_for_each(points[points.package != ROCM], "package", "release")
            return _one_for_each(pandas.concat([own, of_rocm]), "rocm", *place) + _in_spans(of_packages)

        self.measured, self.emulated = of_amd("device", "override"), of_amd("emulated", "label")
        self.reported = _one_for_each(rows.query("evidence == 'reported'"), "rocm")
        self.controls: list[Mark] = list(of_cases.query("vendor != 'amd'").itertuples())
        # Any stack can examine ROCm's software, so each such check stands once.
        examined = rows[rows.verdict.isin(DECIDED)].query("evidence == 'artifact' and stale == False")
        newest = examined.drop_duplicates(["case", "check", "verdict"], keep="last")
        self.examined: list[Mark] = list(newest.sort_values("check", kind="stable").itertuples())

    def mistaken_calls(self, case: str) -> list[Mark]:
        """For a caller's mistake, the verdict on the mistaken calls on each stack, newest first."""
        calls = self._checks[self._checks.case == case].query("blames_stack == False")
        return list(_by_precedence(calls).drop_duplicates("stack").sort_index(ascending=False).itertuples())


def _spell(size: object) -> str:
    return size if isinstance(size, str) else format(size, ",")


def _claim(rows: pandas.DataFrame) -> pandas.Series:
    return rows.case + " " + rows.arch + " " + rows.rocm + " " + rows.verdict


def _of_cases(checks: pandas.DataFrame) -> pandas.DataFrame:
    """One row for each case on each stack, newest first: its verdict, its first edge and all its operators."""
    names = checks.groupby(["stack", "case"]).ran_on_amd.transform(", ".join).astype(object)
    operators = names.map(lambda text: ", ".join(sorted(set(text.split(", ")) - {""})))
    rows = checks.assign(verdict=checks.case_verdict, mistake=False, ran_on_amd=operators)
    with_edges_first = rows.sort_values("edge", key=lambda edges: edges == "", kind="stable")
    return with_edges_first.drop_duplicates(["stack", "case"]).sort_index(ascending=False)


def _by_precedence(rows: pandas.DataFrame) -> pandas.DataFrame:
    return rows.assign(place=rows.verdict.map(_PRECEDENCE.index)).sort_values(["place", "stale", "partial"])


def _one_for_each(rows: pandas.DataFrame, *place: str) -> list[Mark]:
    """One mark for each case, target and value of these columns. The newest release comes first."""
    marks = _by_precedence(rows).drop_duplicates(["case", "arch", *place]).sort_values(["arch", "override"])
    return sorted(marks.itertuples(), key=lambda mark: release_order(mark.release or mark.rocm), reverse=True)


def _in_spans(points: list[Mark]) -> list[Mark]:
    """Join the neighbouring releases of a package that have the same verdict."""
    points, spans = sorted(points, key=lambda mark: (mark.case, mark.arch, mark.package)), []
    for _, alike in groupby(points, lambda mark: (mark.case, mark.arch, mark.package, mark.verdict)):
        marks = list(alike)
        releases = span([mark.release for mark in reversed(marks)])
        spans.append(marks[0]._replace(version=f"{title_of(marks[0].package)} {releases}"))
    return spans
