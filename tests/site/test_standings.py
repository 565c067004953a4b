"""The picker and the cards' pages are held to the findings, and a download to what it needs away from the book."""

import json
import re

import pytest

from casebook.cases import all_cases, find_case
from casebook.cases.parameters import read_notebook
from casebook.cases.releases import is_within
from casebook.cases.standing import assess
from casebook.project import ROOT
from casebook.runs.store import load_runs
from casebook.site.distribution import reply_section
from casebook.site.notebook_download import notebook_to_download
from casebook.site.tables import Tables


@pytest.fixture(scope="module")
def evidence():
    return Tables(all_cases(), load_runs([ROOT / "results"])[0])


def test_whatever_results_shows_as_reproduced_affects_that_card_and_release(evidence):
    marks = evidence.marks.measured + evidence.marks.emulated + evidence.marks.reported
    shown = {(it.case, it.arch, it.rocm) for it in marks if it.arch and it.rocm and it.verdict == "reproduced"}
    shown |= {("first-convolution", "gfx1151", "7.2.4")}  # in MIOpen's launches, with no kernel run
    answers = evidence.standings.answers
    for case, arch, rocm in (it for it in shown if it[:2] in answers):
        scope = evidence.cases[case].scope
        depends = ["depends"] if scope.also and scope.rocm is None else []  # on the kernel, say, in any release
        assert answers[case, arch][rocm].heading in ["affected", *depends], (case, arch, rocm)


def test_a_packages_range_holds_each_version_in_which_the_fault_was_seen(evidence):
    seen = set()
    for case in evidence.standings.faults:
        findings = [
            it for stack in evidence.stacks for run in stack.runs for it in run.findings if it.case == case.name
        ]
        shown = [it for it in findings if it.verdict == "reproduced" and it.evidence != "model"]
        for package, versions in case.scope.packages.items():
            notes = [it.note for it in case.reports if it.verdict == "reproduced"]
            texts = [note.partition(". ")[0] for note in notes]  # a later sentence may name a version that is right
            texts += [f"{package} {it.check}" for it in shown]
            named = re.findall(rf"\b{package} (\d[\d.]*\d)", " ".join(texts))
            lines = [line for it in findings for line in it.releases or [] if line.package == package]
            seen |= {(case.name, version, is_within(version, versions)) for version in named}
            for line in lines:  # a search answers for its own releases, inside the range or not
                runs = evidence.observations[case.name, line.arch]
                for release in filter(line.fails.get, line.fails):
                    found = assess(case, line.arch, None, {package: release}, runs)
                    seen.add((case.name, release, found.standing == "affected"))
    assert ("bitsandbytes-library", "0.49.2", True) in seen
    assert [it for it in seen if not it[2]] == []


def test_a_reproducer_is_expected_to_fail_where_the_fault_is_known(evidence):
    [(archs, fails, passes), *_] = evidence.standings.expected(evidence.cases["lstm-large-batch"])
    assert "gfx1201" in archs and "7.2.4" in fails and passes.startswith("10.0.0")


def test_a_packages_fault_is_not_expected_from_a_release_of_rocm(evidence):
    for name in ("triton-four-stages", "layer-norm-gradients", "tensorflow-gfx-list"):
        assert evidence.standings.expected(evidence.cases[name]) == []


@pytest.mark.parametrize(
    ("name", "arch", "kinds"),
    [
        ("mmap-weights", "gfx1100", ["reported"]),
        ("triton-false-branch", "gfx942", ["emulated"]),
        ("first-convolution", "gfx1030", ["reported", "inferred"]),
        ("attention-head-512", "gfx1101", ["inferred"]),
    ],
)
def test_evidence_that_names_no_release_still_counts_for_its_card(evidence, name, arch, kinds):
    assert [words.split()[0] for words in evidence.standings.bases(evidence.cases[name], arch)] == kinds


def test_neighbouring_periods_of_a_card_differ(evidence):
    periods = evidence.standings.periods("gfx1010")
    assert [len(affecting) for _, affecting, _ in periods[:4]] == [0, 2, 1, 0]
    assert (periods[1][0], periods[1][2]) == (["7.2.4"], 0)


@pytest.mark.parametrize("address", ["", "https://example.org/book"])
def test_a_downloaded_notebook_has_its_answer_and_no_link_into_the_void(evidence, address):
    for name, case in evidence.cases.items():
        text = notebook_to_download(case, evidence.notebooks[name], {"Symptom": "It fails."}, address)
        prose = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        anchors = {"#" + it.replace(" ", "-") for it in re.findall(r"^#+ (.+)", "\n".join(prose), re.M)}
        links = re.findall(r"\]\(([^)\s]*[./#][^)\s]*)\)", "\n".join(prose))
        assert prose[1].startswith("> **Symptom.** It fails.")
        assert [link for link in links if not link.startswith("https://") and link not in anchors] == [], name
    text = notebook_to_download(case := find_case("bmm-large-batch"), read_notebook(case), {}, address)
    assert ("https://example.org/book/notebooks/operator-survey.html" in text) == bool(address)


def test_a_result_has_an_address_only_if_the_book_has_one():
    assert "://" not in reply_section(None)
    form = re.search(r"issues/new\?template=([\w.-]+)", reply_section("https://github.com/a/b"))
    assert (ROOT / ".github/ISSUE_TEMPLATE" / form[1]).is_file()
