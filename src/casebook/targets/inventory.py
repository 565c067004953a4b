"""What a scan found, and which of it cannot run on a given GPU."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePath

from casebook.targets.target_ids import runs_on, sorted_targets

# Every install has hipSPARSELt, but it is made for these alone: https://github.com/ROCm/TheRock/issues/2042
_HIPSPARSELT, _HIPSPARSELT_GPUS = re.compile(r"(lib)?hipsparselt", re.I), ("gfx942", "gfx950")


@dataclass(frozen=True)
class GpuFile:
    path: str  # inside an archive: ARCHIVE/MEMBER
    kind: str  # "library", "split library", "code object", "kpack" or "Tensile index"
    units: Counter[frozenset[str]]  # how many bundles have each set of targets
    # Files made one for each GPU stand or fall together, under this name. A library's is its own path.
    group: str
    note: str = ""
    # A split library in a wheel: its code ships in another wheel, so nothing can be said of it.
    code_elsewhere: bool = False
    # A split library: every target that its kpacks claim, with code of this library or only of another.
    claimed: frozenset[str] = frozenset()

    @property
    def targets(self) -> list[str]:
        return sorted_targets(target for targets in self.units for target in targets)

    @property
    def bundles(self) -> int:
        return self.units.total()

    def bundles_for(self, gpu: str) -> int:
        return sum(count for targets, count in self.units.items() if any(runs_on(code, gpu) for code in targets))

    def hidden_bundles(self, gpu: str) -> int:
        """How many bundles for `gpu` the most specific kpack lacks. The loader of ROCm 7.14 looks in no other."""
        claims = [target for target in self.claimed if runs_on(target, gpu)]
        rank = {target: ("generic" not in target, target.count(":")) for target in claims}
        first = [target for target in claims if rank[target] == max(rank.values())]  # several, if `gpu` leaves it open
        usable = {targets: count for targets, count in self.units.items() if targets.intersection(claims)}
        return max((sum(n for targets, n in usable.items() if target not in targets) for target in first), default=0)


@dataclass(frozen=True)
class Unreadable:
    path: str
    reason: str  # continues a sentence that starts with the path


@dataclass
class Inventory:
    files: list[GpuFile] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)
    examined: int = 0

    def groups(self) -> dict[str, list[GpuFile]]:
        groups: dict[str, list[GpuFile]] = {}
        for file in self.files:
            groups.setdefault(file.group, []).append(file)
        return groups

    def missing(self, gpu: str) -> list[str]:
        """The libraries, and the groups of per-GPU files, with no code for `gpu`."""
        excused = self.not_offered(gpu)
        return [name for name, files in self.groups().items() if not _serves(files, gpu) and name not in excused]

    def not_offered(self, gpu: str) -> list[str]:
        """The parts of an install that AMD does not make for `gpu`. One that is scanned alone is simply missing."""
        groups = self.groups()
        narrow = [name for name in groups if any(map(_HIPSPARSELT.match, PurePath(name).parts[-2:]))]
        if len(narrow) == len(groups) or gpu.partition(":")[0] in _HIPSPARSELT_GPUS:
            return []
        return [name for name in narrow if not _serves(groups[name], gpu)]

    def partial(self, gpu: str) -> list[GpuFile]:
        """The libraries that have only some of their kernels for `gpu`, or where some loaders find only some."""
        libraries = (file for file in self.files if file.kind.endswith("library"))
        return [file for file in libraries if 0 < file.bundles_for(gpu) < file.bundles or file.hidden_bundles(gpu)]

    def needing_xnack(self, gpu: str) -> list[str]:
        """The groups whose only code for `gpu` needs a setting that it leaves open, and that is off by default."""
        usable = {
            name: [target for file in files for target in file.targets if runs_on(target, gpu)]
            for name, files in self.groups().items()
        }
        return [
            name
            for name, codes in usable.items()
            if codes and "xnack" not in gpu and all("xnack+" in it for it in codes)
        ]

    def undecided(self, gpu: str) -> list[str]:
        """The groups of which the files alone cannot say whether they serve `gpu`."""
        open_files = [file for file in self.files if file.code_elsewhere or file.hidden_bundles(gpu)]
        return sorted({*(file.group for file in open_files), *self.needing_xnack(gpu)})


def _serves(files: list[GpuFile], gpu: str) -> bool:
    if any(file.code_elsewhere for file in files):
        return True
    indexes = [file for file in files if file.kind == "Tensile index"]
    code = [file for file in files if file.kind != "Tensile index"]
    # rocBLAS needs both: it stops without an index for the GPU, whatever code lies beside it.
    has_index = not indexes or any(not file.units or file.bundles_for(gpu) for file in indexes)
    return has_index and (not code or any(file.bundles_for(gpu) for file in code))
