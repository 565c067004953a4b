"""How every command that checks a stack ends."""

from collections.abc import Callable
from typing import Any, NoReturn

import typer

from casebook.faults.ledger import Ledger
from casebook.privacy import scrub_strings, without_secrets
from casebook.terminal import print_json, progress

_MOST_PROBLEMS = 12


def finish(
    ledger: Ledger, document: Any, print_summary: Callable[[], None], sought: str = "fault", extent: str = ""
) -> NoReturn:
    """Prints the JSON `document` or, without one, the summary. The ledger gives the last line and the exit status."""
    if document is None:
        print_summary()
    else:
        print_json(scrub_strings(document, without_secrets, skip={"files", "run"}))  # those two hold paths
    problems = ledger.problems
    for problem in problems[:_MOST_PROBLEMS]:
        progress(f"casebook: {problem}")
    if len(problems) > _MOST_PROBLEMS:
        progress(f"casebook: {len(problems) - _MOST_PROBLEMS} more checks have no verdict; --json lists them.")
    if document is None:
        print(ledger.last_line(sought, extent))
    raise typer.Exit(ledger.exit_status)
