"""Threads, modules, and the work that a hunt cannot see and must name."""

import json
import shlex
import sys
import textwrap

import pytest

from casebook.hunt.watch.command import Launch, read_command
from casebook.problems import CasebookError

pytest.importorskip("torch")

# A dispatch mode would reach only the thread that entered it.
BAD_TANH = """
    import torch

    def tanh(x):
        out = 2 * torch.sigmoid(2 * x) - 1
        out[5:] = 0
        return out

    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("tanh", tanh, "CPU")
"""

THREADS = """
    import threading, torch
    from concurrent.futures import ThreadPoolExecutor
    from torch import nn

    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())

    def train():
        for _ in range(30):  # with no lock, as Hogwild does
            weights = list(model.parameters())
            for weight, gradient in zip(weights, torch.autograd.grad(forward().sum(), weights)):
                weight.data.sub_(gradient, alpha=0.1)

    def forward():
        return model(torch.randn(9, 64))

    class Trainer(threading.Thread):
        def run(self):
            train()

    Trainer().start()
    with ThreadPoolExecutor(2) as pool:
        [job.result() for job in [pool.submit(train), pool.submit(train)]]
"""


def test_a_fault_in_a_thread_of_a_module_has_its_line_and_its_layer(casebook, python_with, tmp_path):
    source = """
        import collections, sys, torch
        from concurrent.futures import ThreadPoolExecutor
        from . import ROWS

        model = torch.nn.Sequential(collections.OrderedDict(body=torch.nn.Linear(2, 2), squash=torch.nn.Tanh()))
        def predict():
            return model(torch.randn(ROWS, 2))
        ThreadPoolExecutor(1).submit(predict).result()
        print(__name__, __spec__.name, sys.argv[1:])
    """
    (tmp_path / "project").mkdir()
    (tmp_path / "project/__init__.py").write_text("ROWS = 9\n")
    (tmp_path / "project/train.py").write_text(textwrap.dedent(source).lstrip())
    words = ["-m", "project.train", "--epochs", "1", "--python", python_with(BAD_TANH), "--out", "found"]
    as_a_rank = {"TORCHELASTIC_RUN_ID": "none", "RANK": "3"}  # as when torchrun starts the hunt itself
    done = casebook("hunt", *words, cwd=tmp_path, env=as_a_rank)
    assert done.returncode == 1 and "__main__ project.train ['--epochs', '1']" in done.stdout
    assert "layer        squash" in done.stdout and ", rank 3." in done.stdout
    (fault,) = json.loads((tmp_path / "found/rank3/hunt.json").read_text())["faults"]
    assert (fault["op"], fault["location"], fault["layer"]) == ("aten.tanh.default", "project/train.py:7", "squash")
    assert fault["proven"] and "the layer `squash`" in (tmp_path / fault["report"]).read_text()


def test_racing_threads_raise_no_alarm_and_what_passes_through_no_operator_is_named(hunt, tmp_path):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/runtime/jit.py").write_text(
        "class JITFunction:\n    def __init__(self, fn): self.fn = fn\n    def run(self, *args, grid): pass\n"
    )
    source = """
    import _thread, ctypes, shutil, subprocess, sys, torch
    from triton.runtime.jit import JITFunction

    @JITFunction
    def fused_softmax(x): ...

    kernels = torch.library.Library("mine", "DEF")
    kernels.define("twice(Tensor x) -> Tensor")
    kernels.impl("twice", lambda x: 2 * x, "CPU")

    fused_softmax.run(torch.ops.mine.twice(torch.ones(3)), grid=(1,))
    torch.jit.CompilationUnit("def wave(x):\\n    return x.sin()\\n").wave(torch.ones(3))
    ctypes.CDLL(torch._C.__file__)
    import psutil._psutil_linux
    shutil.copy(psutil._psutil_linux.__file__, ".")
    import _psutil_linux
    _thread.start_new_thread(int, ())
    subprocess.run([sys.executable, "-c", "import torch"])
    """
    done = hunt(THREADS + source)
    named = " ".join(row["op"] for row in done.found["unchecked"])
    assert done.returncode == 0 and done.found["calls"] > 900
    kernels = ["Triton kernel fused_softmax", "mine.twice", "TorchScript", "library _C", "extension _psutil_linux"]
    assert all(name in named for name in [*kernels, "_thread", "child processes"]) and "extension psutil" not in named


def test_a_stack_without_the_module_gets_its_package(casebook, tmp_path):
    package = tmp_path / "work/project"
    package.mkdir(parents=True)
    (package / "__main__.py").write_text("from .model import total\nprint('sum', total)\n")
    (package / "model.py").write_text("import torch\ntotal = torch.ones(7).sum().item()\n")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\ndef hide(event, args):\n    if event == 'open' and str(args[0]).startswith({str(package)!r}):\n"
        "        raise FileNotFoundError(args[0])\nsys.addaudithook(hide)\n"
    )
    python = shlex.join(["env", f"PYTHONPATH={tmp_path}", sys.executable])
    done = casebook("hunt", "-m", "project", "--python", python, cwd=package.parent)
    assert done.returncode == 0 and "sum 7.0" in done.stdout


@pytest.mark.parametrize(
    ("typed", "name", "launcher"),
    [
        ("python a.py --lr 1", "a.py", None),
        ("python3 -m a.b --lr 1", "a.b", None),
        ("torchrun --standalone --nnodes 1 --node_rank=0 a.py --lr 1", "a.py", "--standalone --nnodes 1 --node_rank=0"),
        ("venv/bin/torchrun -m --nnodes 1 a.b --lr 1", "a.b", "--nnodes 1"),
        ("python -m torch.distributed.run a.py --lr 1", "a.py", ""),
    ],
)
def test_a_command_is_read_as_it_would_run(typed, name, launcher):
    command = read_command(typed.split())
    launch = Launch(None if name == "a.py" else name, None if launcher is None else launcher.split())
    assert (command.name, command.arguments, command.launch) == (name, ["--lr", "1"], launch)


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("a.py --pyhton x", "No such option: --pyhton"),
        ("-m", "Name a script"),
        ("-m a.py", "no module's name"),
        ("torchrun --nnodes 1", "Name a script"),
        ("torchrun --no-python a.sh", "no script that can be watched"),
    ],
)
def test_a_command_that_cannot_be_followed_is_refused(typed, answer):
    with pytest.raises(CasebookError, match=answer):
        read_command(typed.split())
