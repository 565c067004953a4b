"""A hunt's rules on an emulator. A stand-in says that AMD's kernels ran `mm`, and the CPU all else."""

import json

import pytest

from casebook.cases import load_case
from casebook.hunt.watch.script import libraries_for

STAND_IN = """
import os, sys, torch
from torch.utils._python_dispatch import TorchDispatchMode

class Unsupported(Exception):
    pass

def nothing():
    return {"on_amd": {}, "on_cpu": {}, "kernels": [], "lacks": []}

class Emulator(TorchDispatchMode):
    facts = {"target": "gfx1201", "card": "Card", "rocm": "7.2.4", "origin": "Debian", "libraries": {"rocBLAS": "1-1"}}
    done, has_bridge = nothing(), True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def new_lacks(self):
        return []

    def take_activity(self):
        done, self.done = self.done, nothing()
        return done

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        if name == "mm":
            self.done["on_amd"]["mm"] = {"rocBLAS": 1}
        elif name == "exp":
            self.done["on_cpu"]["exp"] = 1
        DAMAGE
        return out

sys.modules["casebook_emulator"] = Emulator().__enter__()
"""
PRODUCT = "import torch\ntorch.randn(64, 8).exp() @ torch.randn(8, 4)"
SWALLOWS = PRODUCT + "\ntry:\n    torch.ones(3, 3) @ torch.ones(3, 3)\nexcept Exception:\n    pass"
LACK = "if name == 'mm' and len(out) == 3: self.done['lacks'].append('v_foo'); raise Unsupported('v_foo')"


@pytest.fixture
def hunt_emulated(casebook, python_with, tmp_path):
    def run(script, damage="pass", *options):
        (tmp_path / "script.py").write_text(script)
        python = python_with(STAND_IN.replace("DAMAGE", damage))
        return casebook("hunt", "script.py", "--python", python, *options, cwd=tmp_path)

    return run


def test_an_all_clear_covers_only_what_amds_kernels_ran(hunt_emulated):
    done = hunt_emulated(PRODUCT, "if name == 'exp': out += 1")
    assert done.returncode == 0 and "judged 1 of the 1" in done.stdout.splitlines()[-1]
    assert "On AMD's kernels: mm (rocBLAS).\nNot tested, since the CPU ran them: exp." in done.stdout


@pytest.mark.parametrize(
    ("script", "damage", "problem"),
    [
        ("import torch\ntorch.ones(3).exp()", "pass", "ran on AMD's kernels"),
        (SWALLOWS, LACK, "lacks v_foo"),
        (PRODUCT, "if name == 'mm': out += 100", "could not be confirmed"),
        (PRODUCT, "if name == 'mm' and len(out) > 1: os.abort()", "could not be confirmed"),
    ],
    ids=["nothing on AMD", "a lack", "no control", "the emulator dies"],
)
def test_what_the_emulator_cannot_vouch_for(hunt_emulated, script, damage, problem):
    done = hunt_emulated(script, damage, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["faults"], found["evidence"]) == (2, [], "emulated") and problem in found["problem"]


def test_a_fault_with_a_control_counts_and_its_files_say_emulated(hunt_emulated, tmp_path):
    done = hunt_emulated(PRODUCT, "if name == 'mm': out[40:] = 7", "--out", "out")
    [fault] = json.loads((tmp_path / "out/hunt.json").read_text())["faults"]
    edge = fault["boundaries"][0]
    assert (done.returncode, edge["last_good"], edge["first_bad"]) == (
        1,
        40,
        41,
    ) and "on the emulator: env" in done.stdout
    assert "No GPU ran this" in (tmp_path / "out/mm-float32/report.md").read_text()
    assert load_case(tmp_path / "out/mm-float32/mm-float32.py").emulator.libraries == ["rocblas"]


def test_the_libraries_that_a_script_leads_to_are_fetched_before_its_time_starts(tmp_path):
    (tmp_path / "model.py").write_text("layer = nn.Conv2d(3, 3, 1)")
    (tmp_path / "plain.py").write_text(PRODUCT)
    (tmp_path / "script.py").write_text("import model")
    assert libraries_for(tmp_path / "plain.py") == ["hipblaslt", "rocblas"]
    assert libraries_for(tmp_path / "script.py") == ["hipblaslt", "rocblas", "miopen"]


def test_every_repeat_that_amds_kernels_ran_is_judged(hunt_emulated):
    script = "import torch\na = torch.ones(8, 8)\nfor _ in range(300):\n    a @ a"
    found = json.loads(hunt_emulated(script, "pass", "--json").stdout)
    assert (found["checked"], found["distinct_checked"], found["distinct_checkable"]) == (300, 1, 1)
