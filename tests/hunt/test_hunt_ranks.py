"""Scripts under torchrun, with gloo."""

import json
import textwrap

import psutil
import pytest

pytest.importorskip("torch")

START = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
"""

HEALTHY = """
    from torch.distributed import _functional_collectives as functional

    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    for step in range(3):
        model(torch.randn(8, 4)).square().mean().backward()

    new = lambda *shape: torch.randn(*shape)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64):
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
            dist.all_reduce((9 * new(999)).to(dtype), op)
    dist.all_reduce(torch.tensor([float("nan"), float("inf"), 3e38]), async_op=True).wait()
    dist.reduce(new(5), 1)
    dist.all_gather([new(3, 2) for _ in range(size)], new(3, 2))
    dist.all_gather_into_tensor(new(size * 3, 2), new(3, 2))
    dist.reduce_scatter_tensor(new(3), new(size * 3))
    dist.all_to_all_single(new(size * (rank + 1), 2), new(3, 2), [rank + 1] * size, [1, 2])
    dist.gather(new(3), [new(3) for _ in range(size)] if rank == 1 else None, 1)
    dist.scatter(new(3), [new(3) for _ in range(size)] if rank == 0 else None, 0)
    dist.all_gather_object([None] * size, "x" * (rank + 1))
    functional.all_reduce(new(7), "sum", dist.group.WORLD).sum()
    (dist.recv if rank else dist.send)(new(2), 1 - rank)
    dist.barrier()
    print("done", rank, os.sys.argv[1:])
"""

# It stands for the library: it lies beneath DistributedDataParallel, which calls no Python function.
FAULTY = """
    import os, torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Planted(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            return False

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **(kwargs or {}))
            if "allreduce" in str(operator) and os.environ["RANK"] == "1":
                out[1].wait()
                args[0][0][16:] *= 1.001
            if operator is torch.ops.aten.exp.default and not types:
                out[5:] = 0
            return out

    Planted().__enter__()
"""


@pytest.fixture
def hunt_ranks(casebook, tmp_path):
    def run(source, *words):
        (tmp_path / "train.py").write_text(START.lstrip() + textwrap.dedent(source).lstrip())
        return casebook("hunt", "--device", "cpu", *words, cwd=tmp_path)

    return run


def test_healthy_collectives_are_checked_and_raise_no_alarm(hunt_ranks):
    done = hunt_ranks(HEALTHY, "--json", "torchrun", "--standalone", "--nproc_per_node=2", "train.py", "--lr", "1")
    found = json.loads(done.stdout)
    assert (done.returncode, found["faults"]) == (0, []) and "done 1 ['--lr', '1']" in done.stderr
    assert [own["collectives"] - own["collectives_checked"] for own in found["ranks"]] == [1, 1]
    assert {row["op"] for row in found["unchecked"] if not row["op"].startswith("aten.")} == {
        "c10d.send.default",
        "c10d.recv_.default",
    }


def test_each_fault_is_told_once_with_its_ranks_and_so_is_the_rank_that_failed(hunt_ranks, python_with, tmp_path):
    source = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        model(torch.randn(8, 4)).sum().backward()
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        from torch.distributed.tensor import DTensor, Shard
        DTensor.from_local(torch.randn(9), mesh, [Shard(0)]).exp()
        real = dist.broadcast
        dist.broadcast = lambda tensor: (real(tensor, 1), tensor[rank * 9 :].zero_())
        dist.broadcast(torch.randn(9))
        dist.barrier()
        assert rank == 0, "no data"
        dist.barrier()
    """
    done = hunt_ranks(source, "train.py", "--nproc-per-node", "2", "--out", "found", "--python", python_with(FAULTY))
    found = json.loads((tmp_path / "found/hunt.json").read_text())
    faults = {fault["op"]: fault for fault in found["faults"]}
    assert {name: (fault["ranks"], fault["location"]) for name, fault in faults.items()} == {
        "c10d.allreduce_.default": ([1], "train.py:6"),
        "aten.exp.default": ([0, 1], "train.py:9"),
        "c10d.broadcast_.default": ([0], "train.py:12"),
    }
    assert done.returncode == 1 and "4 of 20 values" in done.stdout and faults["aten.exp.default"]["proven"]
    first, second = found["ranks"]
    assert [fault["op"] for fault in first["faults"]] == ["aten.exp.default", "c10d.broadcast_.default"]
    assert second["script"]["ending"] == "failed" and "train.py:14: AssertionError" in second["script"]["account"]
    assert second["script"]["account"] in done.stdout


def test_no_rank_outlives_a_hunt_that_is_stopped(hunt_ranks, tmp_path):
    source = """
        open(f"process{os.getpid()}", "w").close()
        dist.barrier()
        os.kill(os.getppid(), 9)
        time.sleep(99)
    """
    assert hunt_ranks(source, "train.py", "--nproc-per-node", "2").returncode == 2
    numbers = [int(path.name.removeprefix("process")) for path in tmp_path.glob("process*")]
    alive = [psutil.Process(number) for number in numbers if psutil.pid_exists(number)]
    assert len(numbers) == 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
