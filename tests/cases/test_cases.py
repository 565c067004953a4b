"""Which files of the working folder are cases."""

import pytest

from casebook import CasebookError
from casebook.cases import all_cases, find_case
from casebook.cases.error_index import case_with_message
from casebook.cases.parameters import assign_parameters, check_value, declared_parameters, read_notebook
from casebook.cases.standing import assess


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
    assert assess(find_case(name), arch, rocm).standing == standing


def test_every_notebook_names_a_kernel_for_plain_papermill():
    assert {read_notebook(case).metadata.kernelspec.name for case in all_cases()} == {"python3"}


@pytest.mark.parametrize(
    ("error", "name"),
    [
        ("RuntimeError: HIP error: invalid configuration argument", "solve-large-batch"),
        ("RuntimeError: HIP error: invalid device function", "missing-code-object"),
        ("stack frame size (328004) exceeds limit (131056) in function 'mloPoolingG'", "fp16-average-pool"),
        ("RuntimeError: miopenStatusUnknownError", None),
        ("KeyError: 'flour'", None),
    ],
)
def test_an_errors_text_leads_to_its_case(error, name):
    assert getattr(case_with_message(error, all_cases()), "name", None) == name


@pytest.mark.parametrize(
    ("given", "value"),
    [("width=1_000", 1000), ("timeout=3", 3), ("large_downloads=Yes", True), ("python=1", "1")]
    + [(it, None) for it in ("width=1.5", "width=True", "width=1", "timeout=1e999", "large_downloads=2", "seed=2**40")],
)
def test_a_parameter_gets_its_defaults_type_or_is_refused(given, value):
    cases, name = [find_case("mlp-large-batch"), find_case("first-convolution")], given.partition("=")[0]
    if value is None:
        with pytest.raises(CasebookError, match=name):
            assign_parameters(cases, [given])
    else:
        assert {name: value} in assign_parameters(cases, [given]).values()


def test_every_default_is_within_its_own_limits():
    for case in all_cases():
        for name, default in declared_parameters(case).items():
            check_value(case, name, default, default)
