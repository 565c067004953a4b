import json
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Enough of torch for the book to see a GPU. Nothing that runs on it is a result of that GPU.
PRETEND_GPU = """
import importlib.machinery, sys, types
from types import SimpleNamespace

def pretend(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(members)
    return module

card = SimpleNamespace(name="Pretend GPU", gcnArchName={arch!r}, major=9, minor=0)
cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: {gpus}, get_device_properties=lambda _: card)
cuda.init = lambda: None
torch = pretend("torch", __version__="0", cuda=cuda, version=SimpleNamespace(hip={hip!r}))
sys.modules["tensorflow"] = None
"""

# The real torch, which claims one AMD GPU and does its work on the CPU. Again, nothing on it is a result of that GPU.
PRETEND_ROCM = """
import platform, torch
from types import SimpleNamespace

class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str) and value.startswith("cuda") else value

        return function(*map(moved, args), **{{name: moved(value) for name, value in (kwargs or {{}}).items()}})

OnTheCpu().__enter__()
torch.version.hip, platform.system = "7.2.53211", lambda: {system!r}
torch.cuda.is_available, torch.cuda.init, torch.cuda.device_count = lambda: True, lambda: None, lambda: 1
torch.cuda.get_device_properties = lambda _: SimpleNamespace(name="Pretend GPU", gcnArchName="gfx1100")
"""


class Run:
    def __init__(self, ended, folder):
        assert ended.stdout, ended.stderr
        self.status, self.findings = ended.returncode, json.loads(ended.stdout)["findings"]
        self.states = {entry["state"] for entry in json.loads(ended.stdout)["ledger"]}
        # It may exit with 2 because a check fell short, as on small sizes, but never because something broke.
        assert not [it for it in self.findings if it.get("cause") in ("stopped", "lost link")], self.findings
        [notebook] = folder.glob("*/cases/*.ipynb")
        outputs = [output for cell in json.loads(notebook.read_text())["cells"] for output in cell.get("outputs", [])]
        self.exhibits = [
            output["metadata"]["casebook"] for output in outputs if "casebook" in output.get("metadata", {})
        ]
        self._folder = folder

    def finding(self, check, evidence="device"):
        [finding] = [f for f in self.findings if (f["check"], f["evidence"]) == (check, evidence)]
        return finding

    def verdicts(self, evidence):
        return {f["check"]: f["verdict"] for f in self.findings if f["evidence"] == evidence}

    def edge(self, check, evidence="device"):
        boundary = self.finding(check, evidence)["boundary"]
        return boundary["last_good"], boundary["first_bad"]

    def table(self, caption, evidence):
        return next(e["rows"] for e in self.exhibits if caption in e.get("caption", "") and e["evidence"] == evidence)

    def sentences(self):
        return " ".join(exhibit["text"] for exhibit in self.exhibits if exhibit["kind"] == "sentence")

    def need_artifacts(self):
        for finding in self.findings:
            if (finding["evidence"], finding["verdict"]) == ("artifact", "skipped"):
                pytest.skip(finding["reason"])

    def reproduce(self, index=0):
        """Run a reproducer as one who has no casebook would."""
        script = self._folder / "reproducer.py"
        source = [exhibit for exhibit in self.exhibits if exhibit["kind"] == "reproducer"][index]["source"]
        script.write_text(source, encoding="utf-8")
        launch = (
            f"import runpy, sys; sys.modules['casebook'] = None; runpy.run_path({str(script)!r}, run_name='__main__')"
        )
        return subprocess.run([sys.executable, "-c", launch, "cpu"], capture_output=True, text=True)


@pytest.fixture
def run_case(casebook, tmp_path):
    """Run one case: on this CPU, or in the stack `python`. With `offline`, nothing is cached and nothing answers."""

    def run(name, *parameters, python=None, offline=False):
        arguments = ["--python", python] if python else ["--device", "cpu"]
        arguments += [word for parameter in parameters for word in ("-p", parameter)]
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            cut_off = {"CASEBOOK_CACHE": str(tmp_path / "cache"), "https_proxy": proxy, "no_proxy": ""}
            ended = casebook(
                "run", name, *arguments, "--json", "--results", tmp_path / "runs", env=cut_off if offline else {}
            )
        return Run(ended, tmp_path / "runs")

    return run


@pytest.fixture
def pretend_gpu(python_with):
    """A stack that claims to have GPUs, and then runs `startup`, which may add to its `torch`."""

    def make(startup="", arch="gfx803", gpus=1):
        facts = PRETEND_GPU.format(arch=arch, gpus=gpus, hip="3.9" if arch else None)
        return python_with(facts + textwrap.dedent(startup))

    return make


@pytest.fixture
def pretend_rocm(python_with):
    def make(startup="", system="Linux"):
        return python_with(PRETEND_ROCM.format(system=system) + textwrap.dedent(startup))

    return make


@pytest.fixture
def compile_library(tmp_path):
    def build(name, source, *flags):
        if not shutil.which("cc"):
            pytest.skip("there is no C compiler")
        library = tmp_path / name
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-O1", "-xc", "-", "-o", library, *flags], input=source.encode(), check=True
        )
        return library

    return build


@pytest.fixture
def pretend_blas(compile_library):
    """Start-up source that loads a stand-in for the GPU's BLAS, as importing torch loads the real one."""

    def make(*flags):
        source = Path(__file__).with_name("pretend_blas.c").read_text()
        names = ["libcublas.so.13", "libcudart.so.13"] if "-DCUDA" in flags else ["librocblas.so.4"]
        return "import ctypes\n" + "".join(f"ctypes.CDLL({str(compile_library(n, source, *flags))!r})\n" for n in names)

    return make
