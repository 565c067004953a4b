"""A call without a verdict blocks an all-clear only where it meets a case that affects the stack."""

import pytest

from casebook.cases import all_cases
from casebook.hunt.watch.gaps import untested_cases
from casebook.hunt.watch.listener import UnjudgedCall
from casebook.runs.records import StackFacts

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.mark.parametrize(
    ("arch", "family", "dtype", "sizes", "device", "case"),
    [
        ("gfx1201", "mm", "float64", {"rows": 3_000_000, "inner": 4}, "cuda:0", "mlp-large-batch"),
        ("gfx1201", "mm", "float64", {"rows": 600_000, "inner": 4}, "cuda:0", None),
        ("gfx1201", "mm", "float64", {"rows": 4, "inner": 3_000_000}, "cuda:0", None),
        ("gfx1201", "mm", "complex64", {"rows": 3_000_000}, "cuda:0", None),
        ("gfx1201", "mm", "float64", {"rows": 3_000_000}, "cpu", None),
        ("gfx1100", "mm", "float64", {"rows": 3_000_000}, "cuda:0", None),
        ("gfx1151", ATTENTION, "bfloat16", {"queries": 16, "head_size": 512}, "cuda:0", "attention-head-512"),
        ("gfx1151", ATTENTION, "bfloat16", {"queries": 4096, "head_size": 256}, "cuda:0", None),
        ("gfx1201", ATTENTION, "bfloat16", {"queries": 16, "head_size": 512}, "cuda:0", None),
        ("gfx1201", "miopen_rnn", "float32", {"steps": 300, "batch": 300}, "cuda:0", "lstm-large-batch"),
        ("gfx1201", "linalg_inv_ex", "float64", {"shape": [300, 300, 3, 3]}, "cuda:0", "solve-large-batch"),
        ("gfx1201", "linalg_inv_ex", "float64", {"shape": [300, 300]}, "cuda:0", None),
    ],
)
def test_only_a_call_with_the_cases_type_and_sizes_counts(arch, family, dtype, sizes, device, case):
    stack = StackFacts(vendor="amd", device="Made up", arch=arch, rocm="7.2.4", packages={"torch": "2.13.0"})
    shape = sizes.pop("shape", [])
    recipe = {"name": family, "family": family, "dtype": dtype, "sizes": sizes, "shapes": [shape], "device": device}
    call = UnjudgedCall(recipe, {"line": None}, "on the CPU")
    assert [it.case for it in untested_cases([call], all_cases(), stack)] == [case] * bool(case)
