"""Which GPU a stack is given, and what is said of it."""

import pytest

from casebook.stack import inspect_stack


@pytest.mark.parametrize(
    ("variables", "device", "chosen"),
    [
        ({"GPUS": "gfx1036 gfx1100 gfx1100"}, "auto", ("gfx1100", ["cuda:1", "cuda:2"])),
        ({"GPUS": "gfx1036 gfx1100"}, "cuda", ("gfx1100", ["cuda:1"])),
        ({"GPUS": "gfx1036 gfx1100"}, "cuda:0", ("gfx1036", ["cuda:0"])),
        ({"GPUS": "gfx1030 gfx1030", "APU": 0}, "auto", ("gfx1030", ["cuda:1"])),  # as under an override
        ({"GPUS": "gfx1151", "APU": 0}, "auto", ("gfx1151", ["cuda:0"])),
    ],
)
def test_a_card_is_preferred_to_an_integrated_gpu(quick_python, variables, device, chosen):
    found = inspect_stack(quick_python(**variables), device)
    assert (found.facts["arch"], found.devices) == chosen
