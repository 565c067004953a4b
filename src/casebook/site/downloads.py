"""The table of findings as files, for people who bring their own tools."""

import json
from typing import Any

import pandas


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
