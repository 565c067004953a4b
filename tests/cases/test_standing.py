"""Whether a case affects a stack, and that the doctor, the picker and hunt agree on it. Every run here is made up."""

import json

import pytest

from casebook.cases import Case, all_cases, find_case
from casebook.cases.standing import Observation, assess
from casebook.doctor.paste_diagnosis import diagnose_paste
from casebook.faults.known import known_case
from casebook.runs.known_stacks import read_observations
from casebook.runs.records import StackFacts
from casebook.runs.store import load_runs
from casebook.site.lookup import picker_script
from casebook.site.tables import Tables

MLP, CRASH = "mlp-large-batch", "fp16-product-crash"


def made_up(scope, *reports):
    listed = [{"url": "https://a.example", "verdict": verdict, "arch": a, "rocm": r} for verdict, a, r in reports]
    return Case(name="made-up", notebook="x.py", title="T", scope=scope, reports=listed)


IN_ROCM = made_up(
    {"archs": ["gfx1201"], "rocm": ">=7.1,<7.3", "fixed_rocm": "10.0"},
    ("reproduced", "gfx1201", "7.10.0a20251009"),
    ("reproduced", "gfx1151", "6.4"),
    ("clean", "gfx1201", "7.1.1"),
    ("clean", "gfx1100", ""),
)


@pytest.mark.parametrize(
    ("arch", "rocm", "run", "answer"),
    [
        ("gfx1201:xnack-", "7.2.0", None, ("affected", "inferred")),
        ("gfx1201", "7.10.0a20251009", None, ("affected", "reported")),
        ("gfx1201", "7.10.0", None, ("untested", "inferred")),
        ("gfx1151", "6.4.0", None, ("affected", "reported")),
        ("gfx1201", "7.1.1", None, ("not affected", "reported")),
        ("gfx1100", "7.2.0", None, ("not affected", "inferred")),
        ("gfx1100", "7.2.0", ("measured", True, "7.1.0"), ("untested", "inferred")),
        ("gfx1201", "10.0.0", None, ("fixed", "inferred")),
        ("gfx1201", "10.0.0", ("measured", True, "10.0"), ("affected", "measured")),
        ("gfx1201", "10.0.0", ("measured", False, "10.0"), ("fixed", "measured")),
        ("gfx1151", "6.4.0", ("measured", False, "6.4.0"), ("not affected", "measured")),
        ("gfx1201", "7.1.1", ("emulated", True, "7.1.1"), ("not affected", "reported")),
        ("gfx1200", "7.2.4", ("emulated", True, "7.2.4"), ("affected", "emulated")),
        ("gfx1200", "7.2.4", ("emulated", False, "7.2.4"), ("untested", "emulated")),
        ("gfx1201", "7.2.4", ("emulated", False, "7.2.4"), ("affected", "inferred")),
        ("gfx1200", None, ("measured", True, None), ("untested", "inferred")),
    ],
)
def test_the_strongest_evidence_decides(arch, rocm, run, answer):
    found = assess(IN_ROCM, arch, rocm, from_runs=[Observation(*run)] if run else [])
    assert (found.standing, found.basis) == answer
    if not run:
        assert assess(IN_ROCM, arch, rocm).standing == answer[0]


@pytest.mark.parametrize(
    ("torch", "rocm", "standing", "depends"),
    [
        ("2.12.0+rocm7.2", "7.2.0", "affected", False),  # the run that passed had another torch
        ("2.13.0", "7.2.0", "not affected", False),
        (None, "7.2.0", "untested", True),
        (None, "7.14.0", "affected", False),
        ("2.13.0", "7.14.0", "untested", False),  # the report says nothing of this torch
    ],
)
def test_a_fault_in_a_framework_follows_its_version(torch, rocm, standing, depends):
    case = made_up({"archs": ["gfx1100"], "packages": {"torch": "==2.12.*"}}, ("reproduced", "gfx1100", "7.14"))
    passed = Observation("measured", False, "7.2.0", {"torch": "2.13.0+rocm7.2"})
    found = assess(case, "gfx1100", rocm, {"torch": torch} if torch else {}, [passed])
    assert (found.standing, found.depends_on_packages) == (standing, depends)


@pytest.mark.parametrize(
    ("verdict", "run", "counts"),
    [
        ("clean", {}, True),
        ("clean", {"stale": True}, False),
        ("reproduced", {"stale": True}, True),
        ("inconclusive", {}, False),
        ("reproduced", {"override": "HSA_OVERRIDE_GFX_VERSION=11.0.0"}, False),
        ("reproduced", {"vendor": "nvidia"}, False),
        ("reproduced", {"arch": "gfx1030"}, False),
    ],
)
def test_which_runs_count(make_run, tmp_path, verdict, run, counts):
    make_run(tmp_path, {MLP: verdict}, **run)
    (make_run(tmp_path, {MLP: "reproduced"}) / "run.json").write_text("[]")
    assert bool(read_observations([find_case(MLP)], ["gfx1100"], [tmp_path])) == counts


@pytest.mark.parametrize(
    ("name", "ran_on", "standing"),
    [
        (MLP, "Linux", "not affected"),
        ("conv2d-windows", "Windows", "not affected"),
        ("conv2d-windows", "Linux", "untested"),
        ("mmap-weights", "Linux", "untested"),  # it depends on the kernel, which no run records
    ],
)
def test_a_clean_run_clears_only_a_fault_that_it_could_have_met(name, ran_on, standing):
    passed = Observation("measured", False, "6.9.9", system=ran_on)
    assert assess(find_case(name), "gfx1030", "6.9.9", from_runs=[passed]).standing == standing


def test_a_kernel_compiled_as_for_windows_is_not_held_against_a_linux_stack(make_run, tmp_path):
    record = make_run(tmp_path, {"conv2d-windows": "reproduced"}, emulate="gfx1201") / "cases/conv2d-windows.json"
    case = find_case("conv2d-windows")
    assert read_observations([case], ["gfx1201"], [tmp_path])
    stored = json.loads(record.read_text())
    stored["findings"] = [found | {"blames_stack": False} for found in stored["findings"]]
    record.write_text(json.dumps(stored))
    assert read_observations([case], ["gfx1201"], [tmp_path]) == {}


def test_the_doctor_and_the_picker_agree(make_run, tmp_path):
    make_run(tmp_path, {MLP: "reproduced", CRASH: "clean"}, arch="gfx1100", rocm="6.4.0")
    make_run(tmp_path, {MLP: "clean", CRASH: "reproduced"}, arch="gfx1201", rocm="7.2.4")
    make_run(tmp_path, {MLP: "reproduced"}, emulate="gfx1151")
    make_run(tmp_path, {MLP: "clean"}, emulate="gfx1200", rocm="7.0.0")
    cases = all_cases()
    picker = json.loads(picker_script(Tables(cases, load_runs([tmp_path])[0])).partition("=")[2].rstrip(";\n"))
    bases = set()
    for arch in ("gfx803", "gfx942", "gfx1100", "gfx1103", "gfx1151", "gfx1200", "gfx1201"):
        for rocm, letters in zip(picker["releases"], picker["grid"][arch], strict=True):
            answers = [picker["answers"][ord(letter) - ord("a")] for letter in letters]
            picked = {case["name"]: answer[:2] for case, answer in zip(picker["cases"], answers, strict=True)}
            paste = f"AMD arch: {arch}\ntorchvision==0.24.0+rocm{rocm}"
            told = diagnose_paste(paste, cases, [tmp_path]).as_json()["cases"]
            affected = {case["case"]: case["basis"] for case in told if case["standing"] == "affected"}
            assert affected == {name: basis for name, (heading, basis) in picked.items() if heading == "affected"}
            assert not {picked[case["case"]][0] for case in told} & {"fixed", "not affected"}
            bases |= set(affected.values())
    assert bases == {"measured", "reported", "emulated", "inferred"}


def test_the_doctor_and_hunt_read_local_runs_and_name_the_emulator(casebook, make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card = StackFacts(vendor="amd", device="Made up", arch="gfx1151", rocm="6.9.9")
    said = "HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION"

    def told():
        text = casebook("doctor", "-", input="AMD arch: gfx1151\nROCm version: 6.9.9").stdout
        line = next((line for line in text.splitlines() if CRASH in line), "")
        return line, known_case(all_cases(), card, [], "", [], error=said).caveat

    assert told() == ("", "That case has no report of this stack, so the cause may differ.")
    make_run(tmp_path / "runs", {CRASH: "reproduced"}, emulate="gfx1151", rocm="6.9.9")
    assert all("emulat" in text for text in told())
    make_run(tmp_path / "runs", {CRASH: "reproduced"}, arch="gfx1151", rocm="6.9.9")
    line, caveat = told()
    assert line.endswith("(reproduced in a run on a stack like this)") and not caveat
