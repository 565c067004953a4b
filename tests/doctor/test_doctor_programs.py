"""The doctor's advice fits the program, the card and the system in a log."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from casebook.cases import all_cases
from casebook.cases.error_index import BY_KIND, entries
from casebook.doctor.advice import MOST_STEPS, SLOT, TARGET_UNKNOWN, all_advice, fitted
from casebook.doctor.circumstances import Circumstances, definitions
from casebook.doctor.flags import read_flags
from casebook.doctor.matcher import UNKNOWN
from casebook.doctor.paste_diagnosis import diagnose_paste
from casebook.doctor.pasted_text import Paste
from casebook.problems import CasebookError

CASES = all_cases()
LOGS = tomllib.loads(Path(__file__).with_name("logs.toml").read_text())


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gets_advice_that_fits_it(name):
    wanted = LOGS[name]
    report = diagnose_paste(wanted["log"], CASES)
    fixes = "\n".join(problem.fix for problem in report.problems)
    assert report.understood
    assert [problem.id for problem in report.problems] == wanted["problems"]
    assert [word for word in wanted.get("says", []) if word not in fixes] == []
    assert [word for word in wanted.get("never", []) if word in fixes] == []
    assert [word for word in wanted.get("means", []) if word not in report.problems[0].summary] == []
    if "symptoms" in wanted:
        assert [symptom.id for symptom in report.problems[0].symptoms] == wanted["symptoms"]
    if "asks" in wanted:
        assert (report.question.about if report.question else "") == wanted["asks"]
    if "quotes" in wanted:
        assert report.problems[0].line == wanted["quotes"]


def test_an_unknown_error_is_quoted_and_exits_with_1(casebook):
    done = casebook("doctor", "-", "--json", input="Traceback (most recent call last):\nKeyError: 'flour'")
    [problem] = json.loads(done.stdout)["problems"]
    assert (done.returncode, problem["id"], problem["line"]) == (1, "unknown-error", "KeyError: 'flour'")


def test_the_data_names_only_what_exists():
    of_machines = {"torch-sum-fails", "tensorflow-sum-fails", "torch-import-fails"}
    index = [*entries(CASES), UNKNOWN]
    conditions = [name for holder in (*all_advice(), *definitions().values()) for name in holder.when]
    conditions += [name for entry in index for names in (*entry.shown_by, entry.unless) for name in names]
    conditions += [entry.line_shows for entry in index if entry.line_shows]
    conditions += [
        name
        for step in all_advice()
        for name in re.findall(SLOT, step.likely + step.cause + step.text)
        if name != "part"
    ]
    assert {name.lstrip("!") for condition in conditions for name in condition.split("|")} <= set(definitions())
    assert {name for step in all_advice() for name in step.errors} <= {entry.id for entry in index} | of_machines
    assert {step.case for step in all_advice() if step.case} <= {case.name for case in CASES}


def test_no_step_for_a_radeon_is_given_for_a_card_that_nobody_named():
    for entry in entries([]):
        report = diagnose_paste(" ".join([entry.strings[0].replace("…", "7"), *entry.also]), [])
        fixes = " ".join(problem.fix for problem in report.problems if not report.facts.gpus)
        assert not re.search(r"RDNA|\bRX |[Oo]n a Radeon|cwsr|pose as|20251125", fixes), entry.id


@pytest.mark.parametrize("flags", [("vllm", "MI300X", "linux", True), ("comfyui", "8060S", "linux", True), (None,) * 3])
def test_an_answer_is_a_few_steps_with_every_word_filled_in(flags):
    for wanted in LOGS.values():
        for problem in diagnose_paste(wanted["log"], [], context=read_flags(*flags)).problems:
            assert len(set(problem.fix.splitlines()) - {TARGET_UNKNOWN}) <= MOST_STEPS
            assert not re.search(f"{SLOT}|``", problem.summary + problem.fix)


@pytest.mark.parametrize("gpu", ["RX 6700 XT", "RX 7600", "780M", "gfx1100", "gfx1152", "RX 5700 XT", "gfx90c"])
def test_no_answer_both_sets_the_override_and_unsets_it(gpu):
    for program in ("pytorch", "ollama", "llama.cpp"):
        shown = Circumstances(Paste(""), read_flags(program, gpu, "linux"))
        for entry in entries([]):
            fix = fitted(entry, shown).fix.lower()
            assert not ("unset `hsa_override" in fix and "hsa_override_gfx_version=" in fix), (program, entry.id)


@pytest.mark.parametrize(("program", "log"), [("unsloth", "Segmentation fault"), (None, "hsa api call failure at: 1")])
def test_it_does_not_ask_for_a_program_that_it_knows(program, log):
    report = diagnose_paste(log, [], context=read_flags(program, "gfx1100", "linux"))
    assert report.problems and report.question is None


def test_a_traceback_that_never_leaves_torch_blames_no_package():
    frames = f'  File "/srv/site-packages/{"torch/" * 40}b.py", line 1\n' * 30  # a careless pattern takes minutes here
    [problem] = diagnose_paste(f"{frames}KeyError: 'flour'", []).problems
    assert (problem.id, "`" in problem.summary) == ("program-bug", False)


def test_the_question_is_one_that_changes_the_fix_and_is_not_asked_again():
    log, flags, fixes = "HIP error: invalid device function", {}, []
    answers = {"program": "PyTorch", "gpu": "RX 6700 XT", "system": "windows"}
    for _ in range(4):
        report = diagnose_paste(log, [], context=read_flags(*map(flags.get, answers)))
        fixes.append(report.problems[0].fix)
        if report.question:
            assert report.question.about not in flags
            flags[report.question.about] = answers[report.question.about]
    assert (flags, report.question, report.facts.gpus[0].arch) == (answers, None, "gfx1031")
    assert ["=10.3.0" in fix for fix in fixes] == [False, False, True, False]  # the override does nothing on Windows


def test_a_flag_overrules_the_log():
    log = "llama_model_load: Radeon RX 7900 XTX (gfx1100)\ncudaMalloc failed: out of memory"
    report = diagnose_paste(log, [], context=read_flags("Ollama", "MI300X", None))
    assert (report.facts.programs, [gpu.arch for gpu in report.facts.gpus]) == (["Ollama"], ["gfx942"])
    assert "OLLAMA_NUM_PARALLEL" in report.problems[0].fix


@pytest.mark.parametrize(
    ("flags", "names", "target"),
    [
        (("LM Studio", "7900xtx", "Windows 11"), ("lm-studio", "windows"), "gfx1100"),
        (("llama-server", "Radeon 8060S", "Ubuntu"), ("llama-cpp", "linux"), "gfx1151"),
        (("A1111", "gfx90a", "WSL2"), ("webui", "wsl"), "gfx90a"),
        ((None, "W7900", None), (), "gfx1100"),
        ((None, "8060S", None), (), "gfx1151"),
        (("ComfyUI-Zluda", "Vega 64", "Arch"), ("comfyui", "zluda", "linux"), "gfx900"),
        (("faster-whisper", None, None), ("other", "ctranslate2"), None),
        (("tilelang", "mi300", None), ("other",), "gfx942"),
    ],
)
def test_the_flags_take_the_names_that_people_use(flags, names, target):
    context = read_flags(*flags)
    assert (context.names, context.target) == (names, target)


@pytest.mark.parametrize(
    "flags", [("olama", None, None), ("", None, None), (None, "RTX 4090", None), (None, None, "mac")]
)
def test_a_flag_that_means_nothing_is_refused(flags):
    with pytest.raises(CasebookError, match="does not know"):
        read_flags(*flags)


def test_that_it_worked_before_leads_to_the_earlier_version(casebook):
    done = casebook("doctor", "-", "--json", "--worked-before", "--system", "linux", input="Segmentation fault")
    steps = json.loads(done.stdout)["problems"][0]["fix"].splitlines()
    assert "previous kernel" in steps[0] and not any("Adrenalin" in step for step in steps)


def test_the_shortcut_past_absent_words_loses_no_match():
    patterns = [pattern for found in definitions().values() for pattern in found.patterns_with(found.calls)]
    patterns += ["(?:zzz)|error", "z?error", "(?:zzz)?errorz*", r"errorz{0,2}[(zzz\]]?"]
    texts = [Paste(wanted["log"]) for wanted in LOGS.values()]
    for pattern in patterns:
        assert [bool(it.first(pattern)) for it in texts] == [bool(re.search(pattern, it.lower)) for it in texts], (
            pattern
        )


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("lemonade", ["lemonade"]),
        ("SwarmUI", ["SwarmUI", "ComfyUI"]),
        ("ollama", ["Ollama"]),
        ("my\n\x07tool", ["my tool", "ComfyUI"]),
    ],
)
def test_the_program_keeps_the_name_that_was_given(given, shown):
    report = diagnose_paste("got prompt\nSegmentation fault", [], context=read_flags(given, None, None))
    assert report.facts.programs == shown


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("gfx803", ["Radeon 560", "Radeon 580", "AMD Radeon RX 460"]),
        ("gfx1035", ["Ryzen 7 6800H", "Ryzen 7 7735HS"]),
        ("gfx1102", ["Radeon 7600", "Ryzen 7 8845HS and RX 7600"]),
        ("gfx1103", ["Ryzen 7 8845HS", "7840U", "Ryzen 7 PRO 250"]),
        ("gfx1150", ["Ryzen AI 9 HX PRO 370", "HX370", "Ryzen AI 9 365"]),
        ("gfx1151", ["Ryzen AI Max+ 395", "AI Max+ 395"]),
        ("gfx1152", ["Ryzen AI 7 350"]),
        ("gfx1153", ["Ryzen AI 7 445"]),
    ],
)
def test_a_name_that_settles_the_target_is_taken(target, names):
    assert {read_flags(None, name, None).target for name in names} == {target}


@pytest.mark.parametrize(
    "name",
    ["Ryzen 5 7600", "Ryzen 9 7940HX", "Ryzen 7 2700X", "Ryzen 7 7435HS", "Radeon 840M", "Radeon 5600M", "Ryzen"],
)
def test_a_name_that_does_not_settle_the_target_is_refused(name):
    with pytest.raises(CasebookError, match="which target"):
        read_flags(None, name, None)


@pytest.mark.parametrize(
    ("log", "went_on"), [("{}", False), ("got prompt\n{}", False), ("{}\ngot prompt", True), ("{}\nloss 0.52", True)]
)
def test_a_program_went_on_only_if_the_log_shows_that(log, went_on):
    [problem] = diagnose_paste(log.format("Could not load bitsandbytes native library"), []).problems
    assert problem.survived == went_on


@pytest.mark.parametrize("name", ["bitsandbytes", "ZLUDA", "xformers"])
def test_a_packages_name_is_no_error(name):
    assert diagnose_paste(name, []).problems == []


def test_every_kind_of_error_has_a_log():
    covered = {name for wanted in LOGS.values() for name in wanted["problems"]}
    assert {entry.id for entry in entries([]) if entry.topic == BY_KIND} <= covered
