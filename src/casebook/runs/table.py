"""Every finding and every upstream report as one table, and that table as files."""

import json
from pathlib import Path
from typing import Any

import pandas

from casebook.cases import Case, all_cases
from casebook.problems import CasebookError
from casebook.runs.known_stacks import CaseResult, gather
from casebook.runs.shipped import usual_results
from casebook.runs.store import load_run, load_runs
from casebook.terminal import progress

_OF_THE_FINDING = ["case", "check", "evidence", "verdict", "reason", "axis", "last_good", "first_bad"]
COLUMNS = [*_OF_THE_FINDING, "vendor", "device", "arch", "rocm", "started", "stale", "source", "driver", "override"]


def results(*folders: str | Path) -> pandas.DataFrame:
    """A row for each finding of the runs in these folders. With none: of the book's runs, and its upstream reports."""
    paths = [Path(folder).expanduser() for folder in folders]
    if absent := [path for path in paths if not path.is_dir()]:
        raise CasebookError(f'There is no folder of runs "{absent[0]}".')
    single = [path for path in paths if (path / "run.json").exists()]
    runs, complaints = load_runs([path for path in paths if path not in single] if paths else usual_results())
    for complaint in complaints:
        progress(f"Left out: {complaint}")
    cases = all_cases()
    table = findings_table(gather(cases, [*runs, *map(load_run, single)])[1], [] if paths else cases)
    return table.assign(started=pandas.to_datetime(table["started"], utc=True)).convert_dtypes()


def findings_table(found: list[CaseResult], reported: list[Case]) -> pandas.DataFrame:
    """Its cells are plain Python values."""
    rows: list[dict[str, Any]] = [
        vars(finding)
        | (vars(finding.boundary) if finding.boundary else {})
        | vars(result.run.stack)
        | {"started": result.run.header.started.isoformat(timespec="seconds")}
        | {"stale": result.stale, "source": result.run.folder.name}
        for result in found
        for finding in result.record.findings
    ]
    rows += [
        {"case": case.name, "check": "upstream", "evidence": "reported", "verdict": it.verdict, "reason": it.note}
        | {"vendor": "amd", "arch": it.arch or None, "rocm": it.rocm or None, "stale": False, "source": it.url}
        for case in reported
        for it in case.reports
    ]
    return pandas.DataFrame([[row.get(name) for name in COLUMNS] for row in rows], columns=COLUMNS, dtype=object)


def as_json(table: pandas.DataFrame) -> str:
    return json.dumps({"format": 1, "findings": table.to_dict("records")})


def as_csv(table: pandas.DataFrame) -> str:
    cells = pandas.DataFrame([list(map(_no_formula, row)) for row in table.values], columns=table.columns, dtype=object)
    return str(cells.to_csv(index=False, lineterminator="\r\n"))


def _no_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    risky = isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{value}" if risky else value
