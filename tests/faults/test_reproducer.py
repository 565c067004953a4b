"""A reproducer says "right" only of a GPU, or of a CPU that was asked for."""

import subprocess
import sys

import pytest

from casebook.cases import all_cases, find_case
from casebook.cases.parameters import case_code
from casebook.faults.reproducer import RESET_FLAG, make_reproducer, script_to_offer, write_script
from casebook.project import ROOT
from casebook.runs.exhibits import Reproducer
from casebook.runs.outputs import read_cells

CASE = find_case("mlp-large-batch")
TORCH = """
import os, types
card = os.environ["CARD"]
cuda = types.SimpleNamespace(is_available=lambda: bool(card), get_device_name=lambda device: card)
"""


def probe(size):
    return {"ok": size > 0}


def imports_inside(device, error=""):
    import torch

    if error:
        raise RuntimeError(error)
    return {"ok": bool(torch)}


def imports_above():
    return {"ok": bool(pytest)}


@pytest.fixture
def status_of(tmp_path):
    """Runs a script beside a pretend torch, which sees this card or none."""
    (tmp_path / "torch.py").write_text(TORCH)

    def run(script, *arguments, card=""):
        (tmp_path / "script.py").write_text(script)
        command = [sys.executable, "-S", tmp_path / "script.py", *arguments]
        return subprocess.run(command, env={"CARD": card}, capture_output=True).returncode

    return run


@pytest.mark.parametrize(
    ("arguments", "card", "status"), [([], "", 2), (["cuda"], "", 2), (["cpu"], "", 0), ([], "Radeon", 0)]
)
def test_the_cpu_must_be_asked_for_by_name(status_of, arguments, card, status):
    assert status_of(make_reproducer(CASE, "a.py", imports_inside, [{}]).source, *arguments, card=card) == status


@pytest.mark.parametrize(
    ("arguments", "card", "status"),
    [([], "Radeon", 2), ([RESET_FLAG], "Radeon", 0), (["cpu"], "Radeon", 0), ([], "emulated gfx1201", 0)],
)
def test_a_script_that_may_reset_a_gpu_waits_for_its_flag(status_of, arguments, card, status):
    script = make_reproducer(find_case("fp16-product-crash"), "a.py", imports_inside, [{}]).source
    assert status_of(script, *arguments, card=card) == status


@pytest.mark.parametrize(("error", "status"), [("HIP error: invalid argument", 1), ("HIP out of memory.", 2)])
def test_lack_of_memory_is_no_fault(status_of, error, status):
    assert status_of(make_reproducer(CASE, "a.py", imports_inside, [{"error": error}]).source, "cpu") == status


@pytest.mark.parametrize(
    "script",
    [
        make_reproducer(CASE, "a.py", imports_inside, [{}]).source,
        make_reproducer(CASE, "a.py", imports_above, [{}]).source,
        write_script("import torch\n\n\ndef reproduce(device):\n    return {}\n", on_cpu=True),
    ],
    ids=["inside", "above", "a found fault's"],
)
def test_a_reproducer_exits_with_2_without_its_packages(script):
    ended = subprocess.run([sys.executable, "-I", "-S", "-c", script], capture_output=True, text=True)
    assert (ended.returncode, "No module" in ended.stdout) == (2, True)


def test_a_script_with_a_guarded_import_is_still_the_books_own():
    code = 'import pytest\ndef imports_above():\n    return {"ok": bool(pytest)}'
    stored = make_reproducer(CASE, "a.py", imports_above, [{}])
    assert script_to_offer(stored, CASE, code) == stored.source


@pytest.mark.parametrize(
    ("old", "new", "offered"),
    [
        ("", "", True),
        ("size > 0", "pwned()", False),
        ("def probe", "x = pwned()\ndef probe", False),
        ("def probe", "import evil\ndef probe", False),
        ("def probe", "from os import system as print\ndef probe", False),
        ("def probe", "SCRIPT = 'execute_process(COMMAND x)'\ndef probe", False),
        ("def probe", "print = exec\ndef probe", False),
        ("status = 0", "status = pwned()", True),  # its frame is written afresh
    ],
)
def test_only_the_books_own_code_is_offered(old, new, offered):
    stored = make_reproducer(CASE, "a.py", probe, [{"size": 1}])
    changed = stored.model_copy(update={"source": stored.source.replace(old, new)})
    assert script_to_offer(changed, CASE, 'def probe(size):\n    return {"ok": size > 0}') == (
        stored.source if offered else None
    )


def test_no_published_reproducer_passes_on_a_cpu_that_it_was_not_asked_for(status_of):
    statuses = {}
    for case in all_cases():
        cells = [it for path in ROOT.glob(f"results/*cpu*/cases/{case.name}.ipynb") for it in read_cells(path)]
        for stored in (output for cell in cells for output in cell.outputs if isinstance(output, Reproducer)):
            script = script_to_offer(stored, case, "\n".join(case_code(case)))
            assert script, stored.filename
            if "torch.cuda.is_available()" in script.partition("__main__")[2]:
                statuses[stored.filename] = status_of(script)
    assert len(statuses) >= 15 and set(statuses.values()) == {2}
