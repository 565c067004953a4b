"""Whether check-upgrade names faults that are planted in the new stack, and stays quiet on a stack against itself.

    python benchmarks/upgrade/run.py [--same 20] [--busy 2] [--jobs 1] [--no-faults]

--busy starts that many other processes, which compute in bursts of random length. --jobs runs that many
checks at once, so that they compete for the device.

The script trains a small image model with attention, and one fault at a time is planted beneath the new stack's torch:
a convolution that is 2% wrong; a group norm that aborts; a gradient of GELU that raises; a convolution's gradient, or
each matrix product, that takes twice as long; a layer norm that needs a 1.2 GB workspace; and a GELU that leaks its
input.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = Path(__file__).with_name("train.py")
BURSTS = """
import random, time
while True:
    until = time.time() + random.uniform(0.05, 3)
    while time.time() < until:
        pass
    time.sleep(random.uniform(0, 1))
"""
# Each sits beneath torch's Python, as a library's fault does. The gate is told of none.
BENEATH = """
import os, torch
from torch.utils._python_dispatch import TorchDispatchMode
kept = []
class Faulty(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {{}}))
        if str(op).startswith({op!r}) and torch.is_tensor(args[0]) and not args[0].is_meta:
            {damage}
        return result
Faulty().__enter__()
"""
REPLACED = """
import torch
sound = torch.nn.functional.conv2d
def conv2d(*args, **kwargs):
    sound(*args, **kwargs)
    return sound(*args, **kwargs)
torch.nn.functional.conv2d = conv2d
"""
NO_FUSED_ATTENTION = """
import torch
for backend in ("flash", "mem_efficient", "cudnn"):
    getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
"""
TWICE = "op(*args, **(kwargs or {}))"
FAULTS = {
    "a convolution 2% wrong": ("wrong", "aten.convolution.", "result.mul_(1.02)"),
    "group norm aborts": ("crash", "aten.native_group_norm.", "os.abort()"),
    "GELU's gradient raises": ("crash", "aten.gelu_backward", "raise RuntimeError('not implemented')"),
    "a convolution's gradient takes twice as long": ("slower", "aten.convolution_backward", TWICE),
    "matrix products take twice as long": ("slower", "aten.mm.", TWICE),
    "layer norm needs a 1.2 GB workspace": ("memory", "aten.native_layer_norm.", "args[0].new_ones(300_000_000)"),
    "GELU leaks its input": ("memory", "aten.gelu.", "kept.extend(args[0].clone() for _ in range(10))"),
}


def check(startup: str) -> tuple[int, dict, float]:
    """Both stacks carry the planting's own overhead, where there is any."""
    with tempfile.TemporaryDirectory() as folder:
        pythons = []
        idle = BENEATH.format(op="nothing", damage="pass") if "Faulty" in startup else ""
        for name, source in (("old", idle), ("new", startup)):
            Path(folder, name).mkdir()
            Path(folder, name, "sitecustomize.py").write_text(source)
            pythons += [f"--{name}", shlex.join(["env", f"PYTHONPATH={folder}/{name}", sys.executable])]
        started = time.perf_counter()
        command = [sys.executable, "-m", "casebook", "check-upgrade", str(SCRIPT), *pythons, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
    answer = json.loads(done.stdout) if done.stdout else {"regressions": [], "problems": [done.stderr], "rounds": 0}
    return done.returncode, answer, time.perf_counter() - started


def show(name: str, status: int, answer: dict, seconds: float) -> None:
    print(f"{name}: exit {status}, {answer['rounds']} rounds, {seconds:.0f} s", *answer["problems"], flush=True)
    for it in answer["regressions"]:
        print(f"    {it['kind']}: {it['op']} in {it['layer']} at {it['location']}. {it['summary'][:200]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--same", type=int, default=20)
    parser.add_argument("--busy", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args()
    planted = {f"{name} ({kind})": BENEATH.format(op=op, damage=how) for name, (kind, op, how) in FAULTS.items()}
    planted |= {"conv2d is replaced, and runs twice (slower)": REPLACED, "no fused attention": NO_FUSED_ATTENTION}
    startups = {} if options.no_faults else planted
    startups |= {f"against itself, {number + 1}": "" for number in range(options.same)}
    others = [subprocess.Popen([sys.executable, "-c", BURSTS]) for _ in range(options.busy)]
    try:
        with ThreadPoolExecutor(options.jobs) as pool:
            for name, outcome in zip(startups, pool.map(check, startups.values()), strict=True):
                show(name, *outcome)
    finally:
        for other in others:
            other.kill()


if __name__ == "__main__":
    main()
