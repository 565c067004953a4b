import shlex
import sys
import time

import numpy as np
import psutil
import pytest

from casebook import CasebookError, find_edge, is_wrong_or_crashed, repeat
from casebook.faults.ruling import rule_on
from casebook.faults.trials import is_wrong
from casebook.stack import Stack, inspect_stack

FACTOR = 3


def scaled(value):
    return value * FACTOR


def echo(value, device):
    print("chatter without a newline", end="")
    return {"value": scaled(value), "device": device}


def process_id():
    import os

    return os.getpid()


def misbehave(how):
    import os
    import subprocess
    import sys
    import time

    if how == "abort":
        print("Memory access fault", file=sys.stderr, flush=True)
        os.abort()
    if how == "exit":
        os._exit(0)
    if how == "hang":
        time.sleep(60)
    if how == "memory":
        return bytearray(2**50)
    if how == "import":
        import no_such_framework  # noqa: F401
    if how == "object":
        return object()
    if how == "link":
        os.kill(os.getppid(), 9)
        time.sleep(60)
    if how == "child":
        return {"ok": False, "pid": subprocess.Popen(["sleep", "60"]).pid}
    raise ValueError("no")


def fails_from(size, edge, how="wrong"):
    if size >= edge and how != "wrong":
        misbehave(how)
    return {"ok": size < edge}


def sometimes(attempt, every):
    return {"ok": not every or attempt % every != 0}


def set_limit(limit):
    import builtins

    builtins.limit = limit


def read_limit():
    import builtins

    return getattr(builtins, "limit", None)


@pytest.fixture(params=[True, False], ids=["fork", "afresh"])
def stack(request):
    with Stack(preload=(), fork=request.param) as started:
        yield started


@pytest.fixture
def forking():
    with Stack(preload=()) as started:
        yield started


def test_a_probe_travels_with_its_helpers_and_arrays_cross_both_ways(stack):
    outcome = stack.probe(echo, value=np.arange(100_000, dtype=np.float32).reshape(-1, 4))
    assert outcome.get("device") == "cpu"
    np.testing.assert_array_equal(outcome.get("value").ravel(), np.arange(100_000) * 3)


@pytest.mark.parametrize(
    ("how", "status", "reason"),
    [
        ("abort", "crashed", "SIGABRT (Memory access fault)"),
        ("exit", "crashed", "status 0"),
        ("hang", "timed out", "no answer in 1 s"),
        ("memory", "out of memory", "MemoryError"),
        ("import", "skipped", "no_such_framework"),
        ("object", "error", "only plain data"),
        ("raise", "error", "ValueError: no"),
    ],
)
def test_a_failure_has_its_reason_and_the_worker_is_replaced(stack, how, status, reason):
    before = stack.probe(process_id).value
    assert stack.probe(process_id).value == before
    outcome = stack.probe(misbehave, how=how, timeout=1 if how == "hang" else 30)
    assert outcome.status == status
    assert reason in outcome.reason
    assert stack.probe(process_id).value not in (None, before)
    assert not psutil.pid_exists(before)


def test_a_lost_link_is_inconclusive_and_starts_again(forking):
    ruling = rule_on(forking.probe(misbehave, how="link"), is_wrong_or_crashed)
    assert (ruling.verdict, "link" in ruling.reason) == ("inconclusive", True)
    assert forking.probe(process_id).ok


def test_a_probes_own_children_go_with_the_worker(stack):
    child = stack.probe(misbehave, how="child").get("pid")
    for _ in range(100):
        if not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail("the child is still running")


def test_a_planted_fault_never_reaches_the_device_checks(stack):
    model = stack.planted(set_limit, limit=7)
    outcomes = [on.probe(read_limit) for on in (stack, model, stack)]
    assert [(o.evidence, o.value) for o in outcomes] == [("device", None), ("model", 7), ("device", None)]


@pytest.mark.parametrize("relay", ['exec "$@"', 'exec sh -c "$*"'], ids=["direct", "through a shell"])
def test_banners_and_chatter_do_not_break_the_link(tmp_path, relay):
    script = tmp_path / "noisy login.sh"
    script.write_text(f"printf 'Welcome\\377'\n(for i in $(seq 3000); do printf tick; done) &\n{relay}\n")
    with Stack(shlex.join(["sh", str(script), sys.executable]), preload=()) as stack:
        assert len(stack.probe(echo, value="x" * 300_000).get("value")) == 900_000


@pytest.mark.parametrize(
    ("how", "edge", "verdict", "first_bad"),
    [
        ("wrong", 77, "reproduced", 77),
        ("abort", 77, "reproduced", 77),
        ("wrong", 1000, "clean", None),
        ("abort", 1, "inconclusive", None),
        ("memory", 77, "inconclusive", None),
        ("raise", 77, "inconclusive", None),
        ("import", 1, "skipped", None),
    ],
)
def test_the_verdict_of_a_search(forking, how, edge, verdict, first_bad):
    found = find_edge(fails_from, "size", range(1, 200), on=forking, signature=is_wrong_or_crashed, edge=edge, how=how)
    ruling = rule_on(found)
    assert (ruling.verdict, ruling.boundary and ruling.boundary.first_bad) == (verdict, first_bad)


def test_a_crash_is_not_a_wrong_answers_signature(forking):
    assert rule_on(forking.probe(misbehave, how="abort"), is_wrong).verdict == "inconclusive"


@pytest.mark.parametrize(("every", "verdict"), [(0, "clean"), (3, "reproduced"), (100, "inconclusive")])
def test_the_verdict_of_repeats(forking, every, verdict):
    assert rule_on(repeat(sometimes, 9, on=forking, every=every)).verdict == verdict


def test_a_stack_that_cannot_see_its_amd_gpu_does_not_fall_back_to_the_cpu(python_with):
    python = python_with(
        "import os.path; real = os.path.exists; os.path.exists = lambda p: str(p) == '/dev/kfd' or real(p)"
    )
    if inspect_stack(None).gpus:
        pytest.skip("this machine has a GPU")
    with pytest.raises(CasebookError, match="casebook doctor"):
        inspect_stack(python)
    assert inspect_stack(python, "cpu").devices == ["cpu"]


def as_array():
    import torch

    return torch.ones(2).numpy()


@pytest.mark.parametrize("fork", [True, False])
def test_a_stack_without_numpy_says_so_and_goes_on(python_with, fork):
    python = python_with("""
        import sys

        class NoNumpy:
            def find_spec(name, *_):
                if name == "numpy":
                    raise ModuleNotFoundError("No module named 'numpy'", name=name)

        sys.meta_path.insert(0, NoNumpy)
    """)
    with Stack(python, preload=(), fork=fork) as stack:
        outcomes = [stack.probe(echo, value=np.ones(2)), *([stack.probe(as_array)] if fork else [])]
        assert all(o.status == "skipped" and "pip install numpy" in o.reason for o in outcomes), outcomes
        assert stack.probe(echo, value=1).ok


def test_a_stack_that_hangs_for_want_of_memory_says_so(python_with):
    # What CPython 3.11 prints under `prlimit --as`, before Thread.start() waits for ever.
    python = python_with("""
        import sys, threading, time

        def start(thread):
            print("Exception ignored in thread started by: <object repr() failed>\\nMemoryError: ", file=sys.stderr)
            time.sleep(600)

        threading.Thread.start = start
    """)
    with pytest.raises(CasebookError, match="short of memory"):
        inspect_stack(python)
