"""CONTRIBUTING.md's picture of the code is the one that CI enforces."""

import ast
import re
import tomllib
from collections import Counter

import pytest

from casebook.project import ROOT

GUIDE = (ROOT / "CONTRIBUTING.md").read_text()
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
MODULES = {
    path.relative_to(ROOT / "src/casebook").as_posix(): ast.parse(path.read_text()) for path in ROOT.glob("src/**/*.py")
}


def first_column(heading):
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", GUIDE, re.M)[1].splitlines()
    return [re.findall(r"`([^`]+)`", row.split("|")[1]) for row in rows]


@pytest.mark.parametrize(("heading", "container"), [("packages", "casebook"), ("rooms", "casebook.worker")])
def test_the_rows_are_the_layers(heading, container):
    [layers] = [contract["layers"] for contract in CONTRACTS if contract.get("containers") == [container]]
    assert first_column(heading) == [layer.split(" | ") for layer in layers]


def test_no_two_types_have_one_name_and_the_guide_names_real_ones():
    names = Counter()
    for node in (node for module in MODULES.values() for node in module.body):
        if isinstance(node, ast.ClassDef):
            names[node.name] += 1
        elif isinstance(node, ast.Assign) and re.fullmatch(r"[A-Z]\w*[a-z]\w*", name := ast.unparse(node.targets[0])):
            names[name] += 1
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
    assert {name for row in first_column("type") for name in row} <= names.keys()


def test_only_the_ruling_can_let_a_fault_stand():
    """So no tool can forget the emulator's rules."""
    calls = [
        (path, node) for path, module in MODULES.items() for node in ast.walk(module) if isinstance(node, ast.Call)
    ]
    assert {path for path, call in calls if ast.unparse(call).startswith("Ruling('reproduced'")} == {"faults/ruling.py"}
