"""What ran where, and what the emulator lacked."""

from collections import Counter, defaultdict
from typing import Any

_MOST_KERNELS = 64

Triple = tuple[int, int, int]


class Unsupported(Exception):
    """The emulator lacks an instruction, a HIP call or a kind of launch, so it can say nothing of this work."""


class ActivityLog:
    def __init__(self) -> None:
        self.listed: list[dict[str, Any]] | None = None  # while it is a list, launches go there and are not executed
        self._reset()

    def _reset(self) -> None:
        self._on_amd: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._on_cpu: Counter[str] = Counter()
        self._launches: Counter[tuple[str, Triple, Triple]] = Counter()
        self._id_reads: dict[str, list[str]] = {}
        self._lacking: dict[str, None] = {}

    def ran_on_amd(self, operator: str, library: str) -> None:
        if self.listed is None:
            self._on_amd[operator][library] += 1

    def ran_on_cpu(self, operator: str) -> None:
        self._on_cpu[operator] += 1

    def launched(self, kernel: str, grid: Triple, block: Triple, id_reads: list[str]) -> None:
        """Count a launch. `id_reads` may still grow as the kernel runs."""
        self._id_reads[kernel] = id_reads
        if len(self._launches) < _MOST_KERNELS or (kernel, grid, block) in self._launches:
            self._launches[kernel, grid, block] += 1

    def lacks(self, what: str) -> Unsupported:
        """Returns the error to raise. It is noted too, since the caller's code may swallow it."""
        self._lacking[what] = None
        return Unsupported(f"the emulator lacks {what}")

    def take(self) -> dict[str, Any]:
        """Everything since the last call, as the plain data that crosses to the book."""
        taken = {
            "on_amd": {operator: dict(libraries) for operator, libraries in self._on_amd.items()},
            "on_cpu": dict(self._on_cpu),
            "kernels": [
                {"name": name, "grid": list(grid), "block": list(block), "launches": count}
                | {"id_reads": list(self._id_reads[name])}
                for (name, grid, block), count in self._launches.items()
            ],
            "lacks": list(self._lacking),
        }
        self._reset()
        return taken
