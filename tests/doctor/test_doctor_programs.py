"""The doctor's advice fits the program, the card and the system in a log."""

import json
import tomllib
from pathlib import Path

import pytest

from casebook.cases import all_cases
from casebook.cases.error_index import entries
from casebook.doctor.circumstances import definitions
from casebook.doctor.matcher import UNKNOWN, all_advice
from casebook.doctor.paste_diagnosis import diagnose_paste

LOGS = tomllib.loads(Path(__file__).with_name("logs.toml").read_text())


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gets_advice_that_fits_it(name):
    wanted = LOGS[name]
    report = diagnose_paste(wanted["log"], [])
    fixes = "\n".join(problem.fix for problem in report.problems)
    assert report.understood
    assert [problem.id for problem in report.problems] == wanted["problems"]
    assert [word for word in wanted.get("says", []) if word not in fixes] == []
    assert [word for word in wanted.get("never", []) if word in fixes] == []
    if "quotes" in wanted:
        assert report.problems[0].line == wanted["quotes"]


def test_an_unknown_error_is_quoted_and_exits_with_1(casebook):
    done = casebook("doctor", "-", "--json", input="Traceback (most recent call last):\nKeyError: 'flour'")
    [problem] = json.loads(done.stdout)["problems"]
    assert (done.returncode, problem["id"], problem["line"]) == (1, "unknown-error", "KeyError: 'flour'")


def test_the_data_names_only_what_exists():
    cases = all_cases()
    index = [*entries(cases), UNKNOWN]
    conditions = [name for holder in (*all_advice(), *definitions().values()) for name in holder.when]
    conditions += [name for entry in index for names in (*entry.shown_by, entry.unless) for name in names]
    assert {name.lstrip("!") for condition in conditions for name in condition.split("|")} <= set(definitions())
    assert {name for step in all_advice() for name in step.errors} <= {entry.id for entry in index}
    assert {step.case for step in all_advice() if step.case} <= {case.name for case in cases}
