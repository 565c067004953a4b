"""On the book's emulator, keeps count of where a script's operators ran. The watch's own work is left out."""

from __future__ import annotations

from collections import Counter

from casebook.worker.emulators import own_emulator, take_activity
from casebook.worker.hunt.call import Uncheckable
from casebook.worker.hunt.messages import OperatorCounts


class Ledger:
    def __init__(self) -> None:
        self.emulated = own_emulator() is not None
        self._on_amd: Counter[tuple[str, str]] = Counter()
        self._on_cpu: Counter[str] = Counter()
        self.lacks: dict[str, None] = {}

    def enter(self) -> Uncheckable | None:
        """Count what has run since the last entry. Returns why that work cannot be judged, or nothing."""
        if not (activity := take_activity()):
            return None
        for operator, libraries in activity["on_amd"].items():
            self._on_amd.update({(operator, library): calls for library, calls in libraries.items()})
        self._on_cpu.update(activity["on_cpu"])
        self.lacks.update(dict.fromkeys(activity["lacks"]))
        if activity["lacks"]:
            return Uncheckable(f"the emulator lacks {', '.join(activity['lacks'])}", "emulator lacks")
        return None if activity["on_amd"] else Uncheckable("it ran on the CPU, not on AMD's kernels", "on the CPU")

    def skip(self) -> None:
        take_activity()

    def operators(self) -> OperatorCounts:
        on_amd: dict[str, dict[str, int]] = {}
        for (operator, library), calls in list(self._on_amd.items()):
            on_amd.setdefault(operator, {})[library] = calls
        return {"on_amd": on_amd, "on_cpu": dict(self._on_cpu)}
