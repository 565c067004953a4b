"""The wheel's copy of the published runs."""

import base64
import importlib.util
import random

import pytest

from casebook.project import ROOT
from casebook.runs import shipped
from casebook.runs.outputs import read_cells
from casebook.runs.publication import check_run
from casebook.runs.store import load_run, load_runs


def noise(size, seed):
    text = base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()
    return [{"output_type": "stream", "text": text}]


@pytest.fixture
def packer():
    spec = importlib.util.spec_from_file_location("pack_runs", ROOT / "scripts/pack_runs.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def through_wheel(packer, tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "ROOT", tmp_path)
    monkeypatch.setenv("CASEBOOK_CACHE", str(tmp_path / "cache"))

    def unpacked():
        packer.pack(tmp_path / "results", tmp_path / "results.tar.xz")
        assert (tmp_path / "results.tar.xz").stat().st_size <= packer.MAX_ARCHIVE_BYTES
        return load_runs([shipped.shipped_results()])

    return unpacked


def test_every_verdict_is_kept_and_each_case_keeps_its_best_notebook(packer, through_wheel, make_run, tmp_path):
    packer.MAX_NOTEBOOK_BYTES = 25_000
    results = tmp_path / "results"
    on_card = make_run(results, {"one": "reproduced", "two": "skipped"}, outputs=noise(10_000, 0))
    for seed in range(1, 6):
        newest = make_run(results, {"one": "clean", "two": "clean"}, outputs=noise(10_000, seed), vendor="cpu")
    runs, complaints = through_wheel()
    assert [run.cases for run in runs] == [run.cases for run in load_runs([results])[0]]
    assert complaints == []
    whole = {(run.folder.name, case) for run in runs for case in run.cases if read_cells(run.notebook_path(case))}
    assert whole == {(on_card.name, "one"), (newest.name, "two")}


def test_runs_that_cannot_fit_are_counted_and_a_cards_run_stays(packer, through_wheel, make_run, tmp_path):
    packer.MAX_ARCHIVE_BYTES = 12_000
    on_card = make_run(tmp_path / "results", {"one": "clean"})
    for seed in range(12):
        make_run(tmp_path / "results", {"one": "clean"}, reason=noise(3000, seed)[0]["text"], vendor="cpu")
    runs, [complaint] = through_wheel()
    assert runs[0].folder.name == on_card.name
    assert complaint.startswith(f"{13 - len(runs)} published runs")


def test_a_run_of_fifty_large_cases_may_be_published(make_run, tmp_path):
    run = make_run(tmp_path, {f"case-{number}": "clean" for number in range(50)}, outputs=noise(300_000, 0))
    assert check_run(load_run(run)) > 15_000_000
