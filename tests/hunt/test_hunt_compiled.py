"""Scripts that use torch.compile. Inductor takes long to start, so its own kernels are left to benchmarks/hunt."""

import pytest

pytest.importorskip("torch")

BACKEND = """
    import torch
    from torch._dynamo.backends.common import aot_autograd

    aten = torch.ops.aten
    slips = {
        aten.tanh_backward.default: lambda gradient, out: gradient * (1 - out),
        aten.cumsum.default: lambda x, dim: x.flip(dim) + 0,
        aten.clamp_min.default: lambda x, least: torch.where(x > least, x, least),  # it loses NaN
    }
    backend = aot_autograd(fw_compiler=lambda graph, _: graph, decompositions=slips)
    torch._dynamo.register_backend(lambda graph, inputs: backend(graph, inputs), name="planted")
"""

MODEL = """
    import copy, torch, torch.utils.checkpoint
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout())
            self.squash, self.head = nn.Tanh(), nn.Linear(16, 3)

        def forward(self, x):
            x = self.body(x + torch.randn_like(x))
            x = self.squash(x)
            return torch.utils.checkpoint.checkpoint(self.head, x, use_reentrant=False)

    torch.manual_seed(0)
"""


# The hunt's own work must change no number that the script computes or draws.
HEALTHY = """
    for dtype, dynamic in ((torch.float32, False), (torch.bfloat16, True)):
        model = Model().to(dtype)
        twin, rows = copy.deepcopy(model), torch.randn(64, 8, dtype=dtype)
        model.compile(backend="aot_eager", dynamic=dynamic)
        ends = []
        for each in (model, twin):
            torch.manual_seed(1)
            for _ in range(2):
                each(rows).square().mean().backward()
            ends.append([each.head.weight.grad, each.body[1].running_var, torch.rand(1)])
        torch.testing.assert_close(*ends)

    @torch.compile(backend="aot_eager")
    def step(cache, window, scores):
        window.add_(scores[:2])
        torch._dynamo.graph_break()
        return scores.argmax(1), scores.log(), torch.empty_like(scores), cache.T

    cache = torch.zeros(4, 9)
    with torch.inference_mode(), torch.autocast("cpu"):
        step(cache, cache[1:3], torch.randn(5, 9))
"""


def test_faults_in_compiled_code_are_narrowed_to_their_operators_and_healthy_graphs_pass(hunt, python_with):
    source = """
    torch.compile(Model(), backend="planted")(torch.randn(32, 8)).sum().backward()

    @torch.compile(backend="planted")
    def tally(totals, counts):
        totals.copy_(counts.cumsum(0))
        return counts.mean()

    tally(torch.zeros(9), torch.randn(9))
    torch.compile(lambda x: x.clamp_min(0), backend="planted")(torch.tensor([1.0, -1.0, float("nan")]))
    """
    done = hunt(MODEL + HEALTHY + source, python=python_with(BACKEND))
    assert done.found["script"]["ending"] == "finished" and "Backend compiler exception" not in done.stderr
    graphs = [row for row in done.found["unchecked"] if "compile" in row["op"]]
    assert len(graphs) == 2 and all("without dropout, and checked" in row["reason"] for row in graphs)
    gradient, written, lost = done.found["faults"]
    assert (gradient["op"], gradient["layer"]) == ("torch.compile(tanh).backward", "squash")
    assert (gradient["location"], gradient["forward_location"]) == ("script.py:39", "script.py:12")
    assert (written["compiled"], written["location"]) == (["cumsum"], "script.py:43")
    assert lost["compiled"] == ["clamp_min"] and lost["tensors"] and not gradient["tensors"]
    assert done.returncode == 1 and all(fault["proven"] and fault["workarounds"] for fault in (gradient, written, lost))
