"""The oldest stack that the manual promises: Python 3.8 with torch 1.13, which micromamba takes from conda-forge."""

import json
import shlex
import shutil
import subprocess

import pytest

from casebook.cache import cache_folder
from casebook.stack import Stack, inspect_stack
from casebook.worker.survey.checking import check_call

pytestmark = pytest.mark.slow

SCRIPT = """\
import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
optimiser = torch.optim.Adam(model.parameters())
for _ in range(2):
    nn.functional.cross_entropy(model(torch.randn(60, 3, 8, 8)), torch.randint(5, [60])).backward()
    optimiser.step()
with torch.inference_mode():
    model(torch.randn(2, 3, 8, 8))
"""
FAULTY = """
import torch.utils._python_dispatch

class Faulty(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.addmm.default:
            output[40:] = 7
        return output

Faulty().__enter__()
"""


@pytest.fixture(scope="module")
def python():
    folder = cache_folder() / "oldest-stack"
    if not (folder / "bin" / "python").exists():
        if not shutil.which("micromamba"):
            pytest.skip("micromamba is not installed")
        packages = ["python=3.8", "pytorch=1.13.0=cpu*"]
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages], check=True)
    return str(folder / "bin" / "python")


def product(device):
    import torch

    from casebook.worker.operators import check_operator
    from casebook.worker.oracle import judge_product

    a, b = torch.randn(64, 8), torch.randn(8, 4)
    verdicts = judge_product(a @ b, a, b), judge_product(a @ b + 1, a, b)
    return [it["ok"] for it in (*verdicts, check_operator("aten.gelu.default", lambda: ([a], {})))]


def test_probes_and_a_cell_of_the_survey(python):
    facts = inspect_stack(python).facts
    assert (facts["python"][:4], facts["packages"]["torch"][:6]) == ("3.8.", "1.13.0")
    with Stack(python) as stack:
        assert stack.probe(product).value == [True, False, True]
        cell = {"call": "F.gelu(x)", "inputs": "x: rows 8", "sizes": {"rows": 5000}, "axis": "rows", "backward": True}
        assert stack.probe(check_call, **cell).get("kind") == "right"


def test_a_hunt_is_quiet_and_then_finds_a_planted_fault(python, casebook, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "faulty").mkdir()
    (tmp_path / "faulty" / "sitecustomize.py").write_text(FAULTY)
    faulty = shlex.join(["env", f"PYTHONPATH={tmp_path / 'faulty'}", python])
    done = [casebook("hunt", "train.py", "--json", "--python", it, cwd=tmp_path) for it in (python, faulty)]
    assert [it.returncode for it in done] == [0, 1], done[0].stderr + done[1].stderr
    healthy, found = (json.loads(it.stdout) for it in done)
    assert healthy["distinct_checked"] == healthy["distinct_checkable"] > 30
    [fault] = found["faults"]
    assert (fault["op"], fault["boundaries"][0]["last_good"], fault["proven"]) == ("aten.addmm.default", 40, True)
