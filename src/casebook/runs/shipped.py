"""The published runs that come with the casebook: a checkout's results/, or a wheel's packed copy of it."""

import hashlib
import tarfile
from pathlib import Path

from casebook.cache import cache_folder
from casebook.project import ROOT
from casebook.runs.store import LOCAL_RUNS, whole_folder


def shipped_results() -> Path:
    archive = ROOT / "results.tar.xz"  # scripts/pack_runs.py writes it
    if not archive.exists():
        return ROOT / "results"
    folder = cache_folder() / f"results-{hashlib.sha256(archive.read_bytes()).hexdigest()[:16]}"
    if not folder.exists():
        with whole_folder(folder) as draft, tarfile.open(archive) as packed:
            packed.extractall(draft, filter="data")
    return folder


def usual_results() -> list[Path]:
    """The folders of published and of local runs."""
    return list(dict.fromkeys(folder.resolve() for folder in (shipped_results(), Path("results"), LOCAL_RUNS)))
