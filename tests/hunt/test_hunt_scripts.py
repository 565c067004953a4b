"""Healthy scripts, and every way in which a script can end."""

import json
import shlex
import signal
import subprocess
import sys

import pytest

pytest.importorskip("torch")

TRAINING = """
    import sys, torch
    from torch import nn

    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(2)]
    network = nn.Sequential(*layers, encoder, nn.Flatten(), nn.Dropout(), nn.Linear(128, 5))
    data = torch.utils.data.TensorDataset(torch.randn(24, 3, 8, 8), torch.randint(5, (24,)))
    for step, (images, labels) in enumerate(torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=1)):
        with torch.autocast("cpu", torch.bfloat16, enabled=step == 1):
            loss = nn.functional.cross_entropy(network(images.mT), labels)
        weights = list(network.parameters())
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-0.1)
    with torch.inference_mode():
        scores = network.eval()(images)
    out = open(sys.argv[2], "w")
    print(sys.argv[1], scores.tolist(), scores.topk(2).indices.tolist(), torch.rand(1).item(), file=out)
"""


def test_a_healthy_script_raises_no_alarm_and_keeps_its_results(hunt, tmp_path):
    done = hunt(TRAINING, "--", "--out", "hunted.txt")
    subprocess.run([sys.executable, "script.py", "--out", "plain.txt"], cwd=tmp_path, check=True)
    assert (done.returncode, done.found["faults"]) == (0, []) and done.found["checked"] > 200
    assert (tmp_path / "hunted.txt").read_text() == (tmp_path / "plain.txt").read_text()
    reasons = {row["reason"] for row in done.found["unchecked"]}
    assert reasons == {"its result is random", "they ran operators of their own"}  # the data loader's workers
    assert not (tmp_path / "hunts").exists()


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        ("import torch\ntorch.ones(2, 3) @ torch.ones(2, 3)", "failed at script.py:2: RuntimeError: mat1"),
        ("print('hello')", "ran no torch operator"),
        (
            "import os, torch\ntorch.ones(1)\nos.abort()",
            "died after aten.ones.default (script.py:2): killed by SIGABRT",
        ),
        ("import torch\nwhile True:\n    torch.ones(3).sum()", "had not ended after 2 s"),
    ],
    ids=["raises", "no torch", "dies", "never ends"],
)
def test_a_script_that_cannot_be_vouched_for(hunt, source, answer):
    done = hunt(source, "--timeout", "2" if "while" in source else "100")
    assert (done.returncode, done.found["faults"]) == (2, [])
    assert answer in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["gone.py"], "does not exist"),
        (["a.py", "--timeout", "0"], "above 0"),
        (["a.py", "--nproc-per-node", "0"], "above 0"),
        (["a.py", "--out", "a.py/x"], "Cannot write"),
    ],
)
def test_bad_input_gets_one_line(casebook, tmp_path, arguments, answer):
    (tmp_path / "a.py").touch()
    done = casebook("hunt", *arguments, cwd=tmp_path)
    assert done.returncode == 2 and answer in done.stderr and len(done.stderr.splitlines()) == 1


def test_ctrl_c_keeps_what_was_found(faulty, tmp_path):
    (tmp_path / "loop.py").write_text("import time, torch\ntorch.randn(9, 2).exp()\nprint('ready')\ntime.sleep(99)")
    command = [sys.executable, "-m", "casebook", "hunt", "loop.py", "--json", "--python", faulty("exp", "out[5:] = 0")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hearing = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, **pipes, **hearing) as process:
        next(line for line in process.stderr if line == "ready\n")
        process.send_signal(signal.SIGINT)
        found = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, found["script"]["ending"]) == (130, "interrupted")
    assert found["faults"][0]["boundaries"][0]["last_good"] == 5 and found["faults"][0]["proven"]


def test_a_faults_files_are_there_before_it_is_shrunk(faulty, tmp_path):
    (tmp_path / "script.py").write_text("import torch\ntorch.randn(9000, 2).exp()")
    python = faulty("exp", "out[8000:] = 0; len(out) < 9000 and __import__('time').sleep(99)")
    command = [sys.executable, "-m", "casebook", "hunt", "script.py", "--json", "--out", "out", "--python", python]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hearing = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, cwd=tmp_path, **pipes, **hearing) as process:
        next(line for line in process.stderr if "reducing" in line)
        written = {path.name for path in (tmp_path / "out").rglob("*")}
        process.send_signal(signal.SIGINT)
        found = json.loads(process.communicate(timeout=60)[0])
    assert {"hunt.json", "reproduce.py", "report.md"} <= written
    assert (process.returncode, found["exit_status"], found["faults"][0]["smallest"]) == (130, 130, None)


def test_a_stack_without_the_script_gets_a_copy_with_its_modules(casebook, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "main.py").write_text("import model\r\nprint('sum', model.total())\r\n", encoding="utf-8-sig")
    (project / "model.py").write_text("import torch\ndef total():\n    return torch.ones(7).sum().item()\n")
    # To this stack, the project's folder does not exist.
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\ndef hide(event, args):\n    if event == 'open' and str(args[0]).startswith({str(project)!r}):\n"
        "        raise FileNotFoundError(args[0])\nsys.addaudithook(hide)\n"
    )
    python = shlex.join(["env", f"PYTHONPATH={tmp_path}", sys.executable])
    done = casebook("hunt", project / "main.py", "--python", python, cwd=tmp_path)
    assert done.returncode == 0 and "sum 7.0" in done.stdout
    assert "copy of main.py, model.py" in done.stderr


def test_inference_mode_makes_the_product_that_torch_makes(hunt):
    source = """
        import torch
        layer, strided = torch.nn.Linear(3, 2, bias=False), torch.ones(4, 5, 3).transpose(0, 1)
        with torch.inference_mode(), torch.profiler.profile() as profile:
            layer(strided)
        print("products:", sorted({event.name for event in profile.events() if event.name.endswith("mm")}))
    """
    assert "products: ['aten::mm']" in hunt(source).stderr


def test_the_stored_document_names_no_folder_of_the_users(hunt, faulty, tmp_path):
    options = ["--out", tmp_path / "found"]
    done = hunt("import torch\ntorch.randn(9, 2).exp()", *options, python=faulty("exp", "out[5:] = 0"))
    stored = (tmp_path / "found/hunt.json").read_text()
    assert str(tmp_path) in done.stdout and str(tmp_path) not in stored and json.loads(stored)["faults"]


def test_a_method_that_the_script_replaces_is_listed_as_unchecked(hunt):
    source = """
        import pickle, torch
        torch.Tensor.softmax = lambda self, dim: self.exp()
        pickle.loads(pickle.dumps(torch)).ones(3).softmax(0)
    """
    done = hunt(source)
    assert (done.returncode, [row["op"] for row in done.found["unchecked"]]) == (0, ["torch.Tensor.softmax"])


def test_replacing_a_function_that_computes_nothing_raises_no_alarm(hunt):
    source = """
        import torch
        torch.empty_like = lambda tensor: torch.full_like(tensor, 7)
        torch.empty_like(torch.ones(3))
    """
    assert hunt(source).returncode == 0


def test_the_watch_keeps_no_tensor_alive_that_it_could_not_judge(hunt):
    script = """
    import gc, weakref, torch
    gc.disable()
    assert weakref.ref(torch.randn(3))() is None
    torch.ones(3).exp()
    """
    assert hunt(script).returncode == 0
