import json
import re

import pytest
from markdown_it import MarkdownIt

from casebook.cases import Case, all_cases
from casebook.cases.error_index import entries
from casebook.current_release import ROCM
from casebook.doctor.paste_diagnosis import diagnose_paste
from casebook.project import ROOT
from casebook.site.doctor_pages import error_index, gpu_table
from casebook.site.lookup import errors_script


def test_every_link_to_an_error_has_its_entry():
    cases = all_cases()
    labels = re.findall(r"^\(error-(.+)\)=$", error_index(cases), re.M)
    assert labels == [entry.id for entry in entries(cases)]
    linked = {
        name for page in (ROOT / "book").rglob("*.md") for name in re.findall(r"\(#error-([\w-]+)", page.read_text())
    }
    named = {name for case in cases for name in case.message_ids}
    named |= {name for entry in entries(cases) for name in entry.explained_by}
    assert linked and linked | named <= set(labels)


def test_a_fault_with_no_message_is_listed_with_its_workaround():
    case = Case(name="quiet", notebook="x.py", title="Quiet", silent=True, symptom="Wrong", workaround="Halve it")
    assert "## Faults with no message\n\n- [Quiet](/notebooks/quiet). Wrong **Fix.** Halve it" in error_index([case])


def test_a_cases_text_stays_text():
    hostile = "<b>x</b> [a](b) $1$ {{ c }}\n# d"
    message = {
        "id": "odd",
        "strings": [hostile, "`a`"],
        "meaning": hostile,
        "fix": "Set `A_B=<1>`.",
        "source": "https://a.example",
    }
    page = error_index([Case(name="odd", notebook="x.py", title=hostile, messages=[message])])
    html = MarkdownIt().render(page)
    assert html.count("&lt;b&gt;x&lt;/b&gt; [a](b) $1$ {{ c }} # d") == 3
    assert "<code>A_B=&lt;1&gt;</code>" in html
    assert "<code>`a`</code>" in html
    assert page.count("$1$") == 1  # in the heading, as code


def test_the_table_tells_products_of_one_target_apart():
    assert ">PRO W6800, PRO V620</a> | `gfx1030` | RDNA 2 | supported |" in gpu_table()
    assert "RX 6800</a> | `gfx1030` | RDNA 2 | wheels only | not listed |" in gpu_table()
    assert ">RX 7600 XT, RX 7700S</a> | `gfx1102` | RDNA 3 | wheels only | yes |" in gpu_table()


def test_the_table_is_for_the_release_that_the_guide_installs():
    assert f"| PyTorch for ROCm {ROCM} |" in gpu_table()


def case_with(**fields):
    message = {"id": "odd", "strings": ["an odd frame"], "meaning": "M", "fix": "F", "source": "https://a.example"}
    return Case(name="odd", notebook="x.py", title="T", messages=[message | fields])


def test_a_cases_entry_is_like_a_shared_one_on_the_page_in_the_look_up_and_in_the_doctor():
    cases = [case_with(topic="Driver and access", explained_by=["rock-module-not-loaded"])]
    page = error_index(cases)
    assert page.count("## Driver and access") == 1
    assert page.index("(error-odd)=") < page.index("## Installation")
    looked_up = json.loads(errors_script(cases).splitlines()[0].partition("=")[2].rstrip(";\n"))
    assert [entry["id"] for entry in looked_up] == re.findall(r"^\(error-(.+)\)=$", page, re.M)
    for paste, problem in (("", "odd"), ("ROCk module is NOT loaded", "rock-module-not-loaded")):
        assert [found.id for found in diagnose_paste(f"an odd frame\n{paste}", cases).problems] == [problem]


def test_a_case_adds_a_wording_to_a_shared_entry_without_changing_it_for_others():
    def wordings(cases):
        return next(entry.strings for entry in entries(cases) if entry.id == "gpu-hang")

    assert wordings([case_with(id="gpu-hang")]) == [*wordings([]), "an odd frame"]


def test_a_file_cannot_set_what_the_index_works_out():
    with pytest.raises(ValueError, match="cases"):
        case_with(cases=["another"])


def test_the_index_quotes_only_messages_links_addresses_and_repeats_no_step():
    html = MarkdownIt().render(error_index([]))
    by_kind = html.partition("<h2>Known by their kind</h2>")[2].partition("<h2>")[0]
    assert "<h3>" in by_kind and "<h3><code>" not in by_kind
    assert '<a href="https://aka.ms/vs/17/release/vc_redist.x64.exe">' in html
    assert html.count("undo one update at a time") == 1
