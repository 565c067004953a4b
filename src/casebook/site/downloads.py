"""Every finding and report as one table, for people who bring their own tools."""

import json
from dataclasses import dataclass, fields
from typing import Any

import pandas

from casebook.cases import Case, UpstreamReport
from casebook.runs.known_stacks import Result
from casebook.runs.records import Finding
from casebook.site.evidence import Evidence


@dataclass(frozen=True, kw_only=True)
class FindingRow:
    """Its fields are the table's columns, in order."""

    case: str
    check: str
    evidence: str
    verdict: str
    reason: str
    axis: str | None = None
    last_good: int | float | str | None = None
    first_bad: int | float | str | None = None
    vendor: str
    device: str | None = None
    arch: str | None
    rocm: str | None
    started: str | None = None
    stale: bool = False
    source: str
    driver: str | None = None
    override: str | None = None


def finding_rows(evidence: Evidence) -> list[FindingRow]:
    rows = [_from_run(found, result) for result in evidence.results for found in result.record.findings]
    return rows + [_from_report(case, report) for case in evidence.cases.values() for report in case.reports]


def as_json(rows: list[FindingRow]) -> str:
    return json.dumps({"format": 1, "findings": [vars(row) for row in rows]})


def as_csv(rows: list[FindingRow]) -> str:
    cells = [[_no_formula(value) for value in vars(row).values()] for row in rows]
    table = pandas.DataFrame(cells, columns=[column.name for column in fields(FindingRow)], dtype=object)
    return str(table.to_csv(index=False, lineterminator="\r\n"))


def _from_run(found: Finding, result: Result) -> FindingRow:
    return FindingRow(
        **found.model_dump(include={"case", "check", "evidence", "verdict", "reason"}),
        **(found.boundary.model_dump() if found.boundary else {}),
        **result.run.stack.model_dump(include={"vendor", "device", "arch", "rocm", "driver", "override"}),
        started=result.run.header.started.isoformat(timespec="seconds"),
        stale=result.stale,
        source=result.run.folder.name,
    )


def _from_report(case: Case, report: UpstreamReport) -> FindingRow:
    return FindingRow(
        case=case.name,
        check="upstream",
        evidence="reported",
        verdict=report.verdict,
        reason=report.note,
        vendor="amd",
        arch=report.arch or None,
        rocm=report.rocm or None,
        source=report.url,
    )


def _no_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads it."""
    risky = isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{value}" if risky else value
