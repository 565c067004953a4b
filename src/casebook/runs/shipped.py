"""The published runs that come with the casebook: a checkout's results/, or a wheel's packed copy of it."""

import hashlib
import tarfile
from pathlib import Path

from casebook.cache import cache_folder
from casebook.project import ROOT
from casebook.runs.store import whole_folder


def shipped_results() -> Path:
    archive = ROOT / "results.tar.xz"  # scripts/pack_runs.py writes it
    if not archive.exists():
        return ROOT / "results"
    folder = cache_folder() / f"results-{hashlib.sha256(archive.read_bytes()).hexdigest()[:16]}"
    if not folder.exists():
        with whole_folder(folder) as draft, tarfile.open(archive) as packed:
            packed.extractall(draft, filter="data")
    return folder
