import re

from markdown_it import MarkdownIt

from casebook.cases import Case, all_cases
from casebook.cases.known_errors import entries
from casebook.project import ROOT
from casebook.site.doctor_pages import error_index, gpu_table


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
    assert "| PRO W6800, PRO V620 | `gfx1030` | RDNA 2 | supported |" in gpu_table()
    assert "RX 6800 | `gfx1030` | RDNA 2 | wheels only |" in gpu_table()
