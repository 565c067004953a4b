"""An error of the device or a library is a fault wherever it surfaces, and whether or not the script catches it."""

import pytest

HIP = "HIP error: invalid configuration argument"
CATCHES = """
import threading, torch
layer = torch.nn.Linear(8, 4)
def step():
    try:
        layer(torch.randn(700, 8)).tanh().sum().backward()
        torch.cuda.synchronize()
    except RuntimeError:
        pass
"""
HEALTHY_WAIT = "import torch\ntorch.cuda.synchronize = lambda: None\n"


@pytest.fixture
def raising(python_with):
    def make(operator, message):
        mode = f"""
class Raises(torch.utils._python_dispatch.TorchDispatchMode):
    _should_skip_dynamo = classmethod(lambda cls: False)
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {{}}))
        if operator.overloadpacket.__name__ == {operator!r} and len(out) > 600:
            raise RuntimeError({message!r})
        return out
Raises().__enter__()
"""
        return python_with(HEALTHY_WAIT + mode)

    return make


def test_a_caught_error_is_one_fault_with_its_edge(hunt, raising):
    done = hunt(CATCHES + "step(); step()", python=raising("addmm", HIP))
    [fault] = done.found["faults"]
    assert (done.returncode, fault["op"], fault["kind"]) == (1, "aten.addmm.default", "error")
    assert (fault["location"], fault["boundaries"][0]["last_good"], fault["proven"]) == ("script.py:5", 600, True)


def test_a_librarys_error_in_the_backward_pass_of_a_thread(hunt, python_with):
    kernel = """
def tanh_backward(grad, output):
    raise RuntimeError("miopenStatusUnknownError")
library = torch.library.Library("aten", "IMPL")
library.impl("tanh_backward", tanh_backward, "CPU")
"""
    done = hunt(CATCHES + "threading.Thread(target=step).start()", python=python_with(HEALTHY_WAIT + kernel))
    [fault] = done.found["faults"]
    assert (done.returncode, fault["op"], fault["kind"]) == (1, "aten.tanh_backward.default", "error")


@pytest.mark.parametrize("message", ["HIP out of memory", "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"])
def test_a_caught_lack_of_memory_or_refusal_is_no_fault(hunt, raising, message):
    done = hunt(CATCHES + "step(); layer(torch.ones(2, 8))", python=raising("addmm", message))
    assert (done.returncode, done.found["faults"]) == (0, [])
    assert {row["op"]: row["cause"] for row in done.found["unchecked"]}["aten.addmm.default"] == "raised"


def test_an_error_that_surfaces_at_a_later_wait(hunt, python_with):
    late = f"import torch\ndef synchronize(): raise RuntimeError({HIP!r})\ntorch.cuda.synchronize = synchronize"
    done = hunt(CATCHES + "step(); step()", python=python_with(late))
    [fault] = done.found["faults"]
    assert (done.returncode, fault["kind"]) == (1, "error")
    assert (fault["op"], fault["location"]) == ("torch.cuda.synchronize", "script.py:6")


@pytest.mark.slow
def test_a_caught_error_of_a_compiled_graph(hunt):
    script = """
    import contextlib, torch
    def backend(graph, inputs):
        def launch(*args):
            raise RuntimeError("Triton Error [HIP]:  Code: 1, Messsage: invalid argument")
        return launch
    with contextlib.suppress(RuntimeError):
        torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(3))
    """
    done = hunt(script)
    assert (done.returncode, [(it["op"], it["kind"]) for it in done.found["faults"]]) == (
        1,
        [("torch.compile(sin, add)", "error")],
    )


@pytest.mark.slow
def test_a_caught_error_of_a_collective(hunt, python_with, tmp_path):
    stand_in = """
    import torch.distributed
    def wait(*_):
        raise RuntimeError("NCCL error in: NCCLUtils.cpp:92, unhandled cuda error")
    torch.distributed.Work.wait = wait
    """
    script = f"""
    import contextlib, torch, torch.distributed as dist
    dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1)
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(3))
    """
    done = hunt(script, python=python_with(stand_in))
    [fault] = done.found["faults"]
    assert (done.returncode, fault["op"], fault["location"]) == (1, "torch.distributed.Work.wait", "script.py:4")
