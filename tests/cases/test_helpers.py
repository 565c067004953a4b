"""A case's helpers go wherever its probes go, and the book's own chapters use no private name."""

import ast
import importlib
import re
import runpy
import sys

import pytest

from casebook import CasebookError
from casebook.cases import find_case, load_case
from casebook.cases.parameters import case_code, case_digest, helpers_of
from casebook.faults.reproducer import make_reproducer, script_to_offer
from casebook.project import ROOT
from casebook.stack import Stack, helper_modules
from casebook.stack.probe_source import source_of

SHAPES = """
import re
from dataclasses import dataclass
from functools import lru_cache

import my_numbers
from casebook.figures import new_figure
from casebook.worker.oracle import UNWRITTEN, rounding_rates
from my_numbers import triple as thrice

DIGITS = re.compile(r"\\d+")
SIDES = {}
SIDES["square"] = my_numbers.FOUR

@dataclass
class Shape:
    name: str

    def sides(self):
        return SIDES[self.name]

@lru_cache(maxsize=None)
def area(side=thrice(1)):
    return side * side

def marks():
    return [UNWRITTEN, len(rounding_rates(1e-7, 4))]

def draw():
    return new_figure()

if __name__ == "__main__":
    raise SystemExit("this is for the helper's own use")
"""
NUMBERS = "FOUR = 4\n\ndef triple(value):\n    return 3 * value\n"


@pytest.fixture
def probe_in(tmp_path, monkeypatch):
    """The function `probe` of a notebook with this code."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(helper_modules, "_folder", tmp_path)
    (tmp_path / "my_shapes.py").write_text(SHAPES)
    (tmp_path / "my_numbers.py").write_text(NUMBERS)
    (tmp_path / "for_the_stack.py").write_text("import numpy\n\ndef ones(n):\n    return numpy.ones(n).sum()\n")

    def make(code):
        (tmp_path / "the-notebook.py").write_text(code)
        return runpy.run_path(tmp_path / "the-notebook.py")["probe"]

    yield make
    for name in ("my_shapes", "my_numbers"):
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def stack():
    with Stack(preload=()) as stack:
        yield stack


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("from my_shapes import area as probe", 9),
        ("from my_shapes import area as size\ndef probe(): return size(5)", 25),
        ("from my_shapes import Shape\ndef probe(): return Shape('square').sides()", 4),
        ("from my_shapes import DIGITS, marks\ndef probe(): return DIGITS.findall('a7') + marks()", ["7", -28672, 2]),
        ("import my_shapes as shapes\ndef probe(): return shapes.area(2) + shapes.SIDES['square']", 8),
        ("def probe():\n    from for_the_stack import ones\n    return ones(3)", 3),
        ("def probe():\n    import for_the_stack\n    return for_the_stack.ones(2)", 2),
        ("from my_numbers import triple\ndef probe(grow=triple): return grow(2)", 6),
    ],
)
def test_a_helper_travels_to_the_stack_and_into_a_reproducer(probe_in, stack, tmp_path, code, value):
    probe = probe_in(code)
    outcome = stack.probe(probe, fresh=True)
    assert (outcome.status, outcome.value) == ("ok", value), outcome.detail

    alone = source_of(probe, inline_library=True)
    assert not re.search("import casebook|from casebook|new_figure", alone)
    exec(alone, scope := {"__name__": "__main__"})
    sys.modules.pop("for_the_stack", None)
    assert scope[probe.__name__]() == value

    case = load_case(tmp_path / "the-notebook.py")
    stored, own_code = make_reproducer(case, "a.py", probe, [{}]), "\n".join(case_code(case))
    assert script_to_offer(stored, case, own_code)
    foreign = stored.model_copy(update={"source": stored.source.replace("\ndef ", "\nprint(1)\ndef ", 1)})
    assert script_to_offer(foreign, case, own_code) is None


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("from my_shapes import draw\ndef probe(): return draw()", '"new_figure"'),
        ("from my_shapes import Shape\nSIDES = 3\ndef probe(): return Shape('square').sides() + SIDES", '"SIDES"'),
    ],
)
def test_what_cannot_travel_is_named(probe_in, code, named):
    with pytest.raises(CasebookError, match=named):
        source_of(probe_in(code))


def test_a_users_case_runs_with_its_helper_and_changes_with_it(project, casebook, quick_python, monkeypatch):
    notebook, helper = project / "notebooks/one.py", project / "notebooks/my_numbers.py"
    code = notebook.read_text().replace("from casebook import", "from my_numbers import triple\nfrom casebook import")
    notebook.write_text(code.replace('rows <= int(os.environ.get("EDGE", 10**9))', "rows <= triple(11)"))
    helper.write_text(NUMBERS)
    ended = casebook("run", "one", "--python", quick_python(), "--json", cwd=project)
    assert (ended.returncode, '"first_bad": 34' in ended.stdout) == (1, True), ended.stderr

    monkeypatch.chdir(project)
    before = case_digest(case := find_case("one"))
    helper.write_text(NUMBERS.replace("3", "4"))
    assert helpers_of(case) == [helper] and case_digest(case) != before


MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "book/manual").glob("*.md"))
CODE_IN_MANUAL = " ".join(re.findall(r"```.*?```|`[^`\n]+`", MANUAL, re.S))


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.py")), ids=lambda path: path.name)
def test_chapters_and_helpers_import_only_what_the_manual_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            assert not any(name.name.startswith("casebook.") for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "casebook":
            for name in (alias.name for alias in node.names):
                assert hasattr(importlib.import_module(node.module), name)
                assert re.search(rf"{re.escape(node.module)}\b", CODE_IN_MANUAL), node.module
                assert re.search(rf"\b{name}\b", CODE_IN_MANUAL), name
