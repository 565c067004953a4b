"""Builds the book from 10 runs and from 1,000, side by side: python benchmarks/book.py [FOLDER_TO_KEEP].

The runs are made up: a published control, relabelled as 500 stacks. They stay out of results/.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from casebook.project import ROOT
from casebook.runs.store import load_runs

ARCHS = ["gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1200", "gfx1201"]


def make_runs(folder, count):
    model = max(load_runs([ROOT / "results"])[0], key=lambda run: len(run.findings))
    shutil.copytree(model.folder / "cases", folder / ".cases")
    for index in range(count):
        header = model.header.model_dump(mode="json")
        header["started"] = (model.header.started + timedelta(hours=index)).isoformat()
        release = f"99.{index // 10 % 50}"
        header["stack"] |= {"vendor": "amd", "device": "Made up", "arch": ARCHS[index % 10], "rocm": release}
        shutil.copytree(folder / ".cases", folder / f"run-{index}" / "cases", copy_function=os.link)
        (folder / f"run-{index}" / "run.json").write_text(json.dumps(header))


with tempfile.TemporaryDirectory() as scratch:
    top, seconds = Path(sys.argv[1] if len(sys.argv) > 1 else scratch), {}
    for count in (10, 1000):
        make_runs(top / f"runs-{count}", count)
        command = ["build", "--results", top / f"runs-{count}", "--out", top / f"site-{count}"]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "casebook", *command], check=True, capture_output=True)
        seconds[count] = time.perf_counter() - started
        heaviest = max(path.stat().st_size for path in (top / f"site-{count}").rglob("*.html"))
        print(f"{count:,} runs: {seconds[count]:.1f} s; the largest page is {heaviest / 1e6:.2f} MB")
    print(f"ratio: {seconds[1000] / seconds[10]:.2f}")
