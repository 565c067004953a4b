"""Which files of the working folder are cases."""

import pytest

from casebook import CasebookError
from casebook.cases import all_cases, find_case


@pytest.mark.parametrize("settings", [b"rate = 0.1", b'title = "My model"', b"not TOML", b"\xe9"])
def test_another_projects_notebooks_are_left_alone(project, monkeypatch, settings):
    monkeypatch.chdir(project)
    (project / "notebooks/train.py").write_bytes(b"import torch  # \xe9")
    (project / "notebooks/train.toml").write_bytes(settings)
    assert {case.name for case in all_cases()} & {"one", "train"} == {"one"}


def test_a_mistake_in_a_real_cases_facts_is_still_named(project, monkeypatch):
    monkeypatch.chdir(project)
    (project / "notebooks/one.toml").write_text("rate = 0.1")
    with pytest.raises(CasebookError, match=r"one\.toml"):
        all_cases()


@pytest.mark.parametrize(
    ("name", "arch", "rocm", "standing"),
    [
        ("mlp-large-batch", "gfx1201", "7.1.0", "affected"),
        ("mlp-large-batch", "gfx1200", "7.2.4", "affected"),
        ("mlp-large-batch", "gfx1201", "7.0.2", "untested"),
        ("lstm-large-batch", "gfx1201", "7.2.4", "affected"),
        ("lstm-large-batch", "gfx1201", "10.0.0", "fixed"),
    ],
)
def test_the_scope_of_the_large_batch_faults(name, arch, rocm, standing):
    assert find_case(name).standing(arch, rocm) == standing
