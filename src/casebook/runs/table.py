"""Every finding and every upstream report as one table, and that table as files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas

from casebook.cases import Case, all_cases
from casebook.cases.history import ROCM
from casebook.problems import CasebookError
from casebook.runs.known_stacks import CaseResult, KnownStack, gather
from casebook.runs.shipped import usual_results
from casebook.runs.store import load_run, load_runs
from casebook.terminal import progress

# book/manual/runs.md explains them.
COLUMNS = [
    *("case", "check", "evidence", "verdict", "reason", "axis", "last_good", "first_bad"),
    *("vendor", "device", "arch", "rocm", "started", "stale", "source", "driver", "override"),
    *("stack", "label", "blames_stack", "current", "case_verdict", "partial", "ran_on_amd", "package", "release"),
]
_VERDICTS = {True: "reproduced", False: "clean", None: "inconclusive"}


def results(*folders: str | Path) -> pandas.DataFrame:
    """A row for each finding of the runs in these folders. With none: of the book's runs, and its upstream reports."""
    paths = [Path(folder).expanduser() for folder in folders]
    if absent := [path for path in paths if not path.is_dir()]:
        raise CasebookError(f'There is no folder of runs "{absent[0]}".')
    single = [path for path in paths if (path / "run.json").exists()]
    runs, complaints = load_runs([path for path in paths if path not in single] if paths else usual_results())
    for complaint in complaints:
        progress(f"Left out: {complaint}")
    cases, runs = all_cases(), sorted([*runs, *map(load_run, single)], key=lambda run: run.header.started)
    table = findings_table(gather(cases, runs), [] if paths else cases)
    return table.assign(started=pandas.to_datetime(table["started"], utc=True)).convert_dtypes()


def findings_table(stacks: list[KnownStack], reported: list[Case]) -> pandas.DataFrame:
    """The findings of these stacks, the oldest first, and then these cases' reports."""
    rows = [row for stack in reversed(stacks) for result in stack.every_result for row in _rows_of(stack, result)]
    rows += [
        {"case": case.name, "check": "upstream", "evidence": "reported", "verdict": it.verdict, "reason": it.note}
        | {"vendor": "amd", "arch": it.arch or None, "rocm": it.rocm or None, "source": it.url}
        | {"stale": False, "current": True, "partial": False, "blames_stack": case.kind != "mistake"}
        for case in reported
        for it in case.reports
    ]
    return pandas.DataFrame([[row.get(name) for name in COLUMNS] for row in rows], columns=COLUMNS, dtype=object)


def _rows_of(stack: KnownStack, result: CaseResult) -> Iterator[dict[str, object]]:
    """A row for each finding, and one more for each release and card that a search over releases tried."""
    run, case = result.run, result.record.case
    current = {id(found) for it in stack.current_results(case) for found in it.record.findings}
    shared = vars(run.stack) | {"stack": stack.id, "label": run.stack.label, "source": run.folder.name}
    shared |= {"started": run.header.started.isoformat(timespec="seconds"), "stale": result.stale}
    of_case = {"case_verdict": result.record.verdict if result is stack.results[case] else None}
    is_partial = result.partial
    for found in result.record.findings:
        row = vars(found) | shared | {"current": id(found) in current, "partial": found.tests_stack and is_partial}
        operators = ", ".join(sorted(found.operators.on_amd)) if found.operators else None
        yield row | of_case | (vars(found.boundary) if found.boundary else {}) | {"ran_on_amd": operators}
        for history in found.releases or []:
            for release, failed in history.fails.items():
                point = {"package": history.package, "release": release, "verdict": _VERDICTS[failed]}
                where = {"arch": history.arch, "rocm": release if history.package == ROCM else None}
                yield row | point | where | dict.fromkeys(["reason", "device", "label"])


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
