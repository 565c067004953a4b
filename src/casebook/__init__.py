"""An unofficial, executable book of ROCm machine-learning faults.

The public API is what book/manual/writing-a-case.md and book/manual/runs.md name.
"""

import importlib
from typing import Any

# Imported on first use, so that the command starts quickly.
_HOMES = {
    "open_case": "chapter.chapter",
    "Chapter": "chapter.chapter",
    "Evidence": "stack",
    "Outcome": "stack",
    "find_edge": "faults.trials",
    "find_map": "faults.trials",
    "Survey": "survey.survey",
    "repeat": "faults.trials",
    "is_wrong": "faults.trials",
    "is_wrong_or_crashed": "faults.trials",
    "results": "runs.table",
    "machine_terms": "search",
    "runs_to_rule_out": "search",
    "CasebookError": "problems",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'casebook' has no attribute '{name}'")
    return getattr(importlib.import_module(f"casebook.{_HOMES[name]}"), name)
