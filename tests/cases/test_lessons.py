"""The two first models, on bars of ten heights in place of real pictures."""

import gzip
import json
import struct
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest

import lesson_data as data
import lesson_review as review
from casebook.downloads import Unavailable
from casebook.problems import CasebookError
from casebook.stack import Outcome


@pytest.fixture
def folder(tmp_path):
    for part, count in (("train", 2000), ("t10k", 200)):
        labels = np.arange(count, dtype=np.uint8) % 10
        pictures = np.zeros((count, 28, 28), np.uint8)
        pictures[np.arange(count), 2 * labels + 4] = 255
        header = struct.pack(">4i", 2051, count, 28, 28)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + pictures.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())
    return tmp_path


@pytest.fixture
def run(casebook, folder):
    def lesson(name, *options):
        small = ["-p", f"data={folder}", "-p", "epochs=3", "--device", "cpu"]
        result = casebook("run", name, *small, *options, "--json", "--results", folder / "runs")
        (finding,) = json.loads(result.stdout)["findings"]
        return result.returncode, finding

    return lesson


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
@pytest.mark.slow
def test_it_learns_and_keeps_its_model(framework, folder, run):
    if not find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    status, finding = run(f"hello-{framework}", "-p", f"save_to={folder / 'model'}")
    assert (status, finding["verdict"]) == (0, "clean"), finding
    assert (folder / "model").stat().st_size > 100_000


@pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
@pytest.mark.slow
def test_a_stack_whose_optimizer_does_nothing_is_caught(run, python_with):
    python = python_with("import torch; torch.optim.Adam.step = lambda self: None")
    status, finding = run("hello-torch", "--python", python)
    assert (status, finding["verdict"]) == (1, "reproduced")
    assert "a sound stack passes 80%" in finding["reason"]


@pytest.mark.parametrize(
    ("change", "verdict", "words"),
    [
        ({}, "clean", "100.00% right"),
        ({"device": "CPU:0"}, "reproduced", "not on cuda:0"),
        ({"history": [{"loss": float("nan"), "seconds": 1}] * 3}, "reproduced", "not finite"),
        ({"second": np.zeros(200)}, "reproduced", "disagrees"),
        ({"history": [{"loss": 1.0, "seconds": 1}]}, "inconclusive", "too little training"),
    ],
)
def test_the_verdict(folder, change, verdict, words):
    images, case = data.load(data.MNIST, 2000, str(folder)), Mock(device="cuda:0")
    truths = images.arrays["test_labels"]
    result = {
        "history": [{"loss": 0.1, "seconds": 1}] * 3,
        "guesses": truths,
        "device": "GPU:0",
        "second": truths,
    } | change
    review.conclude(case, Outcome("ok", result), Outcome("ok", result["second"]), images)
    assert case.conclude.call_args.args[2] == verdict
    assert words in case.conclude.call_args.args[3]


def test_a_missing_or_cut_file_is_named(folder):
    path = folder / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(CasebookError, match="t10k-images-idx3-ubyte.gz.* is not a whole IDX file"):
        data.load(data.MNIST, 100, str(folder))
    path.unlink()
    with pytest.raises(CasebookError, match="has no t10k-images"):
        data.load(data.MNIST, 100, str(folder))


def test_a_place_to_save_is_checked(tmp_path):
    assert (review.destination(""), review.destination(str(tmp_path / "a.pt"))) == (None, tmp_path / "a.pt")
    with pytest.raises(CasebookError, match="folder that exists"):
        review.destination(str(tmp_path / "no" / "a.pt"))


def test_with_no_network_it_says_what_it_used_or_skips(tmp_path, monkeypatch):
    offline = Mock(side_effect=Unavailable("no network."))
    monkeypatch.setattr(data, "fetch", offline)
    monkeypatch.setattr(data, "extract", offline)
    monkeypatch.setattr(data, "find_spec", lambda _: None)
    fashion = replace(data.FASHION_MNIST, system_folder=None)
    assert data.load(fashion, 100).for_probe.status == "skipped"

    np.savetxt(tmp_path / "sample.csv", np.ones((1200, 785)), "%d", ",")
    monkeypatch.setattr(data, "extract", lambda *_: tmp_path / "sample.csv")
    said = str(data.load(fashion, 100))
    assert "100 pictures of MNIST" in said
    assert "The full Fashion-MNIST could not be had: no network." in said
