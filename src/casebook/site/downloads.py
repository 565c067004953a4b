"""Every finding and report as one table, for people who bring their own tools."""

import json
from typing import Any

import pandas

from casebook.site.evidence import Evidence

COLUMNS = (
    "case check evidence verdict reason axis last_good first_bad vendor device arch rocm started stale source "
    "driver override"
)


def finding_rows(evidence: Evidence) -> list[dict[str, Any]]:
    rows = []
    for result in evidence.results:
        stack, started = result.run.stack, result.run.header.started.isoformat(timespec="seconds")
        where = [stack.vendor, stack.device, stack.arch, stack.rocm, started, result.stale, result.run.folder.name]
        where += [stack.driver, stack.override]
        for found in result.record.findings:
            edge = found.boundary
            boundary = [edge.axis, edge.last_good, edge.first_bad] if edge else [None] * 3
            rows.append([found.case, found.check, found.evidence, found.verdict, found.reason, *boundary, *where])
    for case in evidence.cases.values():
        for report in case.reports:
            where = ["amd", None, report.arch or None, report.rocm or None, None, False, report.url, None, None]
            rows.append([case.name, "upstream", "reported", report.verdict, report.note, None, None, None, *where])
    names = COLUMNS.split()
    return [dict(zip(names, row, strict=True)) for row in rows]


def as_json(rows: list[dict[str, Any]]) -> str:
    return json.dumps({"format": 1, "findings": rows})


def as_csv(rows: list[dict[str, Any]]) -> str:
    cells = [[_no_formula(value) for value in row.values()] for row in rows]
    return str(
        pandas.DataFrame(cells, columns=COLUMNS.split(), dtype=object).to_csv(index=False, lineterminator="\r\n")
    )


def _no_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads it."""
    risky = isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{value}" if risky else value
