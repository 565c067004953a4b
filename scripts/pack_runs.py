"""The wheel's build hook. It packs the published runs into one archive of bounded size, however many there are.

Verdicts pack tightly, so thousands of runs keep theirs. Executed notebooks do not, so each case keeps its best few.
"""

import io
import json
import shutil
import tarfile
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MAX_ARCHIVE_BYTES = 9_000_000
MAX_NOTEBOOK_BYTES = 9_000_000  # before packing, which saves a quarter or more
_NO_NOTEBOOK = b'{"cells": []}'


@dataclass(frozen=True)
class PublishedRun:
    folder: Path
    rarity: int  # 2 on an AMD card, 1 on the emulator, 0 for a control
    started: str

    @property
    def records(self) -> list[Path]:
        return sorted(self.folder.glob("cases/*.json"))


def read_runs(results: Path) -> list[PublishedRun]:
    """The runs that matter most come first."""
    runs = []
    for path in sorted(results.glob("[!.]*/run.json")):
        header = json.loads(path.read_bytes())
        rarity = 1 if header["stack"].get("emulator") else 2 * (header["stack"]["vendor"] == "amd")
        runs.append(PublishedRun(path.parent, rarity, header["started"]))
    return sorted(runs, key=lambda run: (run.rarity, run.started), reverse=True)


def choose_notebooks(runs: list[PublishedRun]) -> set[Path]:
    """Every case's best notebook, then every case's second best, and so on while there is room."""
    candidates = []
    for run in runs:
        for path in run.records:
            record = json.loads(path.read_bytes())
            verdicts = {found["verdict"] for found in record["findings"] if found["evidence"] in ("device", "emulated")}
            versions = record.get("revision", 1), record.get("oracle", 1)
            merit = versions, "reproduced" in verdicts and run.rarity, "clean" in verdicts or "reproduced" in verdicts
            candidates.append((merit, path.with_suffix(".ipynb")))
    seen: Counter[str] = Counter()
    ranks = {}
    for _, notebook in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        ranks[notebook] = seen[notebook.name]
        seen[notebook.name] += 1
    chosen, room = set(), MAX_NOTEBOOK_BYTES
    for notebook in sorted(ranks, key=lambda notebook: ranks[notebook]):
        if notebook.is_file() and notebook.stat().st_size <= room:
            chosen.add(notebook)
            room -= notebook.stat().st_size
    return chosen


def _write(archive: Path, runs: list[PublishedRun], left_out: int) -> None:
    notebooks = choose_notebooks(runs)
    with tarfile.open(archive, "w:xz") as packed:

        def add(name: str, content: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            packed.addfile(member, io.BytesIO(content))

        for run in runs:
            add(f"{run.folder.name}/run.json", (run.folder / "run.json").read_bytes())
            for record in run.records:
                add(f"{run.folder.name}/cases/{record.name}", record.read_bytes())
                notebook = record.with_suffix(".ipynb")
                content = notebook.read_bytes() if notebook in notebooks else _NO_NOTEBOOK
                add(f"{run.folder.name}/cases/{notebook.name}", content)
        if left_out:
            add("left-out.txt", f"{left_out:,}".encode())


def pack(results: Path, archive: Path) -> None:
    runs = kept = read_runs(results)
    _write(archive, kept, 0)
    while archive.stat().st_size > MAX_ARCHIVE_BYTES:
        kept = kept[: len(kept) * 2 // 3]
        _write(archive, kept, len(runs) - len(kept))


class PackRuns(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp())
        if version != "editable":  # which reads results/ in place
            pack(Path(self.root, "results"), archive := self._scratch / "results.tar.xz")
            build_data["force_include"][str(archive)] = f"casebook/_project/{archive.name}"

    def finalize(self, *_: object) -> None:
        shutil.rmtree(self._scratch)
