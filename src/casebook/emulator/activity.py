"""Where the bridge has run each of torch's operators."""

from __future__ import annotations

from collections import Counter, defaultdict

from casebook.emulator.client import Unsupported, ask
from casebook.worker.emulators import IN_PLACE_OF, ActivityReport, KernelLaunch


class ActivityLog:
    def __init__(self) -> None:
        self.listed: list[KernelLaunch] | None = None  # while it is a list, launches are only listed
        self._on_amd: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._on_cpu: Counter[str] = Counter()
        self._told: set[str] = set()

    def ran_on_amd(self, operator: str, library: str) -> None:
        if self.listed is None:
            self._on_amd[operator][library] += 1
        if IN_PLACE_OF in library:
            self._tell_once("substituted", library)

    def ran_on_cpu(self, operator: str) -> None:
        self._on_cpu[operator] += 1
        self._tell_once("on_cpu", operator)

    def _tell_once(self, question: str, name: str) -> None:
        """Tell the server a name, once, for the lines with which `casebook emulate` closes."""
        if name not in self._told:
            self._told.add(name)
            ask(question, name)

    def lacks(self, what: str) -> Unsupported:
        """Returns the error to raise. The server is told too, since the caller's code may swallow it."""
        ask("lacked", what)
        return Unsupported(what)

    def take(self) -> ActivityReport:
        """The operators since the last call, as plain data."""
        on_amd = {operator: dict(libraries) for operator, libraries in self._on_amd.items()}
        taken = ActivityReport(on_amd=on_amd, on_cpu=dict(self._on_cpu))
        self._on_amd.clear()
        self._on_cpu.clear()
        return taken
