"""What keeps the worker in order, beyond its layers, which import-linter holds."""

import ast
import re

from casebook.stack.link import worker_sources

# A reproducer may carry `plant`, and `doctor` must examine a torch of any age.
MAY_USE_PRIVATE_NAMES = {"torch_internals", "plant", "machine.examination"}
PRIVATE = re.compile(r"^(from )?torch(\.\w+)*\._[A-Za-z]|\._(schema|op_dk|base)$")


def test_torchs_private_names_have_one_home():
    found = {
        name.removeprefix("casebook.worker.")
        for name, source in worker_sources().items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute | ast.ImportFrom) and PRIVATE.search(ast.unparse(node))
    }
    assert found == MAY_USE_PRIVATE_NAMES
