"""The slowdown oracle's verdicts as a chapter's findings. The probe's times are made up."""

import subprocess
import sys

import pytest

from casebook import find_edge
from casebook.cases import Case, find_case
from casebook.chapter import chapter
from casebook.faults.reproducer import make_reproducer, script_to_offer
from casebook.stack import Inspection
from casebook.worker.slowdown import judge_rounds

CPU = {"vendor": "cpu", "device": "Made up"}
ROCJITSU = {"vendor": "amd", "device": "Made up", "arch": "gfx942"}
ROCJITSU["emulator"] = {"name": "rocjitsu", "target": "gfx942", "origin": "installed"}


def timed(size, noisy=False):
    def measure(number):
        return 1.0, 9.0 if size > 37 or (noisy and number) else 1.0

    return judge_rounds(measure, 3, "the baseline")


@pytest.fixture
def open_chapter(monkeypatch):
    findings = []
    monkeypatch.setattr(chapter, "show_finding", findings.append)

    def make(facts):
        case = Case(name="slow", notebook="slow.py", title="Slow")
        return chapter.Chapter(case, None, Inspection(facts, ["cpu"], 0), 60, None), findings

    return make


def test_a_search_finds_a_cliff_and_noise_is_inconclusive(open_chapter):
    case, findings = open_chapter(CPU)
    with case.stack() as stack:
        case.record("cliff", find_edge(timed, "size", range(30, 45), on=stack, scan=False))
        case.record("noise", stack.probe(timed, size=1, noisy=True))
        case.record("noisy search", find_edge(timed, "size", range(1, 9), on=stack, noisy=True))
        case.record("any signature", stack.probe(timed, size=1, noisy=True), signature=lambda outcome: True)
        case.record("fine", stack.probe(timed, size=1))
    assert [found.verdict for found in findings] == ["reproduced", *["inconclusive"] * 3, "clean"]
    assert (findings[0].boundary.last_good, findings[0].boundary.first_bad) == (37, 38)
    assert "too noisy" in findings[1].reason


def test_a_time_on_amds_emulator_gives_no_verdict(open_chapter):
    case, findings = open_chapter(ROCJITSU)
    with case.stack() as stack:
        fine = stack.probe(timed, size=1)
        case.record("fine", fine)
        case.record("slow", stack.probe(timed, size=99), control=fine)
        stack.probe(timed, size=1)
        case.conclude("own", "device", "clean", "it was quick")
    assert [found.verdict for found in findings] == ["inconclusive"] * 3
    assert all("a time on an emulator" in found.reason for found in findings)


@pytest.mark.parametrize(
    ("call", "status", "word"),
    [({"size": 1}, 0, "fine:"), ({"size": 99}, 1, "FAULT:"), ({"size": 1, "noisy": True}, 2, "too noisy")],
)
def test_a_reproducer_carries_the_oracle_and_exits_with_2_on_noise(call, status, word):
    script = make_reproducer(case := find_case("spinning-core"), "reproduce.py", timed, [call])
    done = subprocess.run([sys.executable, "-I", "-S", "-c", script.source], capture_output=True, text=True)
    assert (done.returncode, word in done.stdout) == (status, True), done.stderr
    with open(__file__) as source:
        assert script_to_offer(script, case, source.read()) == script.source
