import json
import re
import textwrap

import pytest

MODE = """
import os, random, torch
from torch.utils._python_dispatch import TorchDispatchMode

luck = random.Random(0)

class Planted(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {{}}))
        if operator.overloadpacket.__name__ == "{operator}":
            {damage}
        return out

Planted().__enter__()
"""


@pytest.fixture
def faulty(python_with):
    """A stack in which one line of Python spoils `out` after each call of an operator."""
    return lambda operator, damage: python_with(MODE.format(operator=operator, damage=damage))


@pytest.fixture
def hunt(casebook, tmp_path):
    """Hunts in a script with this source. Gives the finished process, with its JSON as `found`."""

    def run(source, *options, python=None):
        (tmp_path / "script.py").write_text(textwrap.dedent(source).lstrip("\n"))
        stack = ["--python", python] if python else []
        done = casebook("hunt", "script.py", "--json", "--device", "cpu", *stack, *options, cwd=tmp_path)
        # The script's own traceback is passed on. One with a frame of ours is a crash of ours.
        assert not re.search(r'File "(.*[/\\])?casebook[./\\]', done.stderr.partition("Fatal Python error")[0])
        done.found = json.loads(done.stdout)
        return done

    return run
