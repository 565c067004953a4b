"""How `casebook run` hands its stack to a notebook. As a parameter it would be stored, and may name a host."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Self

from casebook.stack import Inspection
from casebook.stack.relay import Ticket

_VARIABLE = "CASEBOOK_CONTEXT"


@dataclass(frozen=True)
class RunContext:
    notebook: str
    python: str | None
    stack: Inspection
    relay: Ticket | None
    journal: str | None = None  # a file that outlasts an interrupted run, for a long notebook's progress

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self)).replace("$", r"\u0024")}  # Jupyter expands $NAME in a kernel's

    @classmethod
    def from_environment(cls) -> Self | None:
        """None in a notebook that Jupyter or papermill runs by itself."""
        if not (fields := json.loads(os.environ.get(_VARIABLE, "{}"))):
            return None
        relay = Ticket(*fields["relay"]) if fields["relay"] else None
        return cls(fields["notebook"], fields["python"], Inspection(**fields["stack"]), relay, fields["journal"])
