"""Whichever single step goes wrong, no command reports a pass for it.

The commands run in this process. A real stack answers each kind of request once, and is then played back.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from casebook import find_edge, repeat
from casebook.cases import find_case
from casebook.chapter import chapter
from casebook.faults.ledger import Entry, Ledger
from casebook.gate.bisection import bisect_case
from casebook.gate.comparison import compare
from casebook.gate.upgrade import check_upgrade
from casebook.hunt.pipeline import hunt
from casebook.hunt.watch.command import read_command
from casebook.problems import CasebookError
from casebook.runner import plans
from casebook.runner.batch import run_batch
from casebook.runner.request import RunRequest
from casebook.runs.records import CaseRecord
from casebook.stack.link import Link, LinkError
from casebook.stack.named import NamedStack

MISHAPS = {
    "crash": {"status": "crashed", "detail": "killed by SIGSEGV", "exit_status": -11},
    "device error": {"status": "error", "detail": "RuntimeError: HIP error: invalid argument", "error_kind": "device"},
    "exception": {"status": "error", "detail": "KeyError: 'x'", "error_kind": "refusal"},
    "time-out": {"status": "timed out", "detail": "no answer in 120 s"},
    "no memory": {"status": "out of memory", "detail": "MemoryError", "error_kind": "memory"},
    "skip": {"status": "skipped", "detail": "the stack has no torch"},
    "lack": {"status": "unsupported", "detail": "the emulator lacks v_foo"},
    "lost link": LinkError("python", "its Python went away"),
    "our own bug": ZeroDivisionError(),
}
CHORES = ("close_session", "read_final_state")  # these check nothing
many = settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])


class Playback:
    def __init__(self):
        self.recorded, self.real_request = {}, Link.request
        self.spoil(None, None)

    def spoil(self, step, mishap):
        self.step, self.mishap, self.steps, self.spoilt = step, mishap, 0, None

    def request(self, link, message, on_report=None):
        call = message["probe"]
        self.steps += 1
        if self.steps == self.step:
            self.spoilt = call
            if isinstance(reply := MISHAPS[self.mishap], Exception):
                raise reply
            return reply
        if (key := (call["name"], call["arguments"].get("measure"))) not in self.recorded:
            notes = []
            self.recorded[key] = self.real_request(link, message, notes.append), notes
        reply, notes = self.recorded[key]
        for note in notes if on_report else ():
            on_report(note)
        return reply


def work(check, size=1, attempt=0):
    return {"ok": True}


def execute(job, on_progress):
    """In place of papermill: a notebook with each kind of check."""
    case, findings = chapter.Chapter(job.case, job.python, job.stack, 120, None), []
    with pytest.MonkeyPatch.context() as patch, case.stack() as stack:
        patch.setattr(chapter, "show_finding", findings.append)
        case.record("main", stack.probe(work, check="main"))
        case.record("search", find_edge(work, "size", range(1, 5), on=stack, check="search"))
        case.record("repeat", repeat(work, 3, on=stack, check="repeat"))
    return CaseRecord(case=job.case.name, code="0", seconds=0, findings=findings), {"cells": []}


@pytest.fixture
def spoilt(project, monkeypatch):
    """Runs a command with one step spoilt. Gives its ledger, or None if it raised, and the call of that step."""
    playback = Playback()
    monkeypatch.chdir(project)
    monkeypatch.setattr(Link, "request", lambda *arguments: playback.request(*arguments))
    monkeypatch.setattr(plans, "execute", execute)
    Path("script.py").write_text("import torch\ntorch.ones(8, 8) @ torch.ones(8, 8)")
    Path("stacks.toml").write_text(
        "".join(f"[stacks.{name}]\npython = {json.dumps(sys.executable)}\n" for name in "ab")
    )

    def run(command, share, mishap):
        playback.spoil(None, None)
        assert command().exit_status == 0
        playback.spoil(1 + int(share * playback.steps), mishap)
        with contextlib.suppress(CasebookError, ZeroDivisionError):  # the command line gives these the status 2
            return command(), playback.spoilt
        return None, playback.spoilt

    return run


def passed(ledger):
    return {word for entry in ledger.entries if entry.state == "passed" for word in (entry.subject, entry.name)}


def run_one():
    return run_batch(RunRequest(["one"], device="cpu"))


CASE_COMMANDS = {
    "run": lambda: run_one().ledger,
    "compare": lambda: compare(*run_one().runs, *run_one().runs, [], allow_differences=False).ledger,
    "bisect": lambda: bisect_case(find_case("one"), {}, Path("stacks.toml"), Path(tempfile.mkdtemp(dir="."))).ledger,
}
shares, mishaps = st.floats(0, 0.999), st.sampled_from(sorted(MISHAPS))


@many
@given(st.sampled_from(sorted(CASE_COMMANDS)), shares, mishaps)
def test_a_check_with_a_spoilt_probe_never_passes(spoilt, command, share, mishap):
    ledger, call = spoilt(CASE_COMMANDS[command], share, mishap)
    check = call["arguments"].get("check")
    if ledger and command == "run":
        assert check not in passed(ledger)
        assert ledger.exit_status == (
            1
            if mishap in ("crash", "device error")
            else 0
            if check != "main" and mishap in ("skip", "no memory")
            else 2
        )
    elif ledger:  # a fault of the old stack that the new one lacks is fixed
        is_fixed = any(
            entry.name in (check, "the stack starts") and entry.reason.startswith("fixed") for entry in ledger.entries
        )
        assert (
            (check and check not in passed(ledger))
            or (is_fixed and mishap in ("crash", "device error"))
            or ledger.exit_status
        )


@many
@given(shares, mishaps)
def test_a_hunt_with_a_spoilt_step_gives_no_all_clear(spoilt, share, mishap):
    stack = NamedStack(name=None, device="cpu")
    ledger, call = spoilt(
        lambda: hunt(read_command(["script.py"]), stack, None, None, io.StringIO()).ledger, share, mishap
    )
    assert not ledger or call["name"] in CHORES or (ledger.exit_status and not passed(ledger))


@many
@given(shares, mishaps)
def test_an_upgrade_with_a_spoilt_step_is_not_cleared(spoilt, share, mishap):
    def command():
        return check_upgrade(Path("script.py"), [], sys.executable, sys.executable, "cpu", 60, False, []).ledger

    ledger, call = spoilt(command, share, mishap)
    kinds = {"time": {"slower"}, "memory": {"memory"}}.get(call["arguments"].get("measure"), {"wrong", "crash"})
    assert not ledger or call["name"] in CHORES or (ledger.exit_status and not kinds & passed(ledger))
    assert not ledger or ledger.exit_status != 1 or mishap in ("crash", "device error", "time-out", "no memory")


@pytest.mark.parametrize(
    ("entries", "status"),
    [
        ([], 2),
        ([("unchecked", False)], 2),
        ([("passed", True), ("unchecked", False)], 0),
        ([("passed", True), ("unchecked", True)], 2),
        ([("failed", True), ("unchecked", True)], 1),
        ([("failed", False)], 0),
        ([("does not apply", True)], 0),
        ([("does not apply", True), ("unchecked", False)], 2),
    ],
)
def test_the_exit_status(entries, status):
    entries = [Entry("case", "check", state, counts=counts) for state, counts in entries]
    assert (Ledger(entries).exit_status, Ledger(entries, interrupted=True).exit_status) == (status, 130)


def test_an_entry_that_nothing_settles_keeps_the_answer_open():
    assert Ledger([Entry("case", "a", "passed"), Entry("case", "b")]).exit_status == 2
