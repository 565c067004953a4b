import random

import numpy as np
import pytest
import torch

from casebook.worker import oracle
from casebook.worker.oracle import UNWRITTEN, judge, judge_product, thumbnail


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_200_healthy_products_raise_no_alarm():
    draw = random.Random(1)
    for index in range(200):
        dtype = (torch.float32, torch.float16, torch.bfloat16)[index % 3]
        k = (1, 65536)[index // 3] if index < 6 else int(65536 ** draw.random())
        make = torch.randn if index % 2 else torch.rand
        a, b = make(draw.randint(1, 9), k).to(dtype), make(k, draw.randint(1, 9)).to(dtype)
        assert judge_product(a @ b, a, b)["ok"], (dtype, k)


@pytest.mark.parametrize("k", [1, 3, 256, 4096])
def test_an_error_of_one_percent_in_one_row_is_found(k):
    a, b, bias = torch.randn(1500, k), torch.randn(k, 8), torch.randn(8)
    output = torch.addmm(bias, a, b)
    output[1234] *= 1.01
    verdict = judge_product(output, a, b, bias)
    assert (verdict["ok"], verdict["first_wrong_row"], verdict["last_wrong_row"]) == (False, 1234, 1234)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_dropped_slice_of_the_sum_is_found_in_narrow_types(dtype):
    a, b = torch.randn(16, 4096).to(dtype), torch.randn(4096, 16).to(dtype)
    assert not judge_product(a[:, :-64] @ b[:-64], a, b)["ok"]


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_each_class_of_wrong_value_is_counted(convert):
    output = np.ones((6, 2), np.float32)
    output[1:, 0] = [np.nan, np.inf, UNWRITTEN, 0, 2]
    verdict = judge(convert(output), np.ones((6, 2)), 1e-3)
    assert [verdict[kind] for kind in ("wrong", "nan", "infinite", "unwritten", "zero")] == [5, 1, 1, 1, 1]


def test_nan_and_overflow_that_the_inputs_call_for_are_right():
    output = torch.tensor([float("nan"), float("inf"), 1.0], dtype=torch.float16)
    assert judge(output, [float("nan"), 1e6, 1.0], 0.0)["ok"]
    assert not judge(output, [float("nan"), -1e6, 1.0], 0.0)["ok"]


def test_a_short_reference_repeats_down_the_output():
    block = torch.randn(509, 4)
    output = block.repeat(200, 1)[:100_000]
    assert judge(output, block, 0.0)["ok"]
    output[99_999, 0] += 1
    assert judge(output, block, 0.0)["first_wrong_row"] == 99_999


def test_a_device_that_is_wrong_in_float64_too_is_caught_by_the_cpu(monkeypatch):
    a, b, honest, calls = torch.randn(100, 8), torch.randn(8, 8), oracle.product_reference, []

    def doubled_on_the_device(*arguments):
        calls.append(1)
        reference, bound = honest(*arguments)
        return reference * (2 if len(calls) == 1 else 1), bound

    monkeypatch.setattr(oracle, "product_reference", doubled_on_the_device)
    assert "the CPU finds" in judge_product(2 * (a @ b), a, b)["summary"]


def test_reduced_precision_is_allowed_only_when_it_is_switched_on():
    a, b = torch.randn(20, 64), torch.randn(64, 20)
    rounded = a.half().float() @ b.half().float()  # ten bits, as TF32 keeps
    assert not judge_product(rounded, a, b)["ok"]
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        assert judge_product(rounded, a, b)["ok"]
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_thumbnail_keeps_one_bad_pixel():
    image = torch.zeros(1080, 1920)
    image[1079, 1919] = 1
    small = thumbnail(image, keep_peaks=True)
    assert max(small.shape) <= 480
    assert small[-1, -1] == small.sum() == 1


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("kept", [0, 1, 9])
def test_an_output_that_is_cut_short_is_missing(convert, kept):
    reference = np.ones((10, 4))
    verdict = judge(convert(reference[:kept]), reference, 0.1)
    assert (verdict["ok"], verdict["missing"], verdict["first_wrong_row"]) == (False, 4 * (10 - kept), kept)
    assert verdict.keys() == judge(convert(reference), reference, 0.1).keys()


def test_stated_rows_hold_whatever_the_length_of_the_reference():
    block = torch.randn(7, 4)
    output = block.repeat(5, 1)
    assert judge(output, block, 0.0, rows=35)["ok"] and judge(output[:3], block, 0.0, rows=3)["ok"]
    assert judge(output[:28], block, 0.0, rows=35)["missing"] == 28
    assert not judge(output, block, 0.0, rows=28)["ok"]


@pytest.mark.parametrize(
    ("output", "reference", "fits"),
    [
        ((6, 4), (4,), True),
        ((6, 4), (24,), True),
        ((6, 1), (6,), True),
        ((6,), (6, 1), True),
        ((6,), (), True),
        ((), (), True),
        ((5, 3, 3), (3, 3), True),
        ((6, 4), (2, 3, 4), True),
        ((6, 2), (6, 4), False),
        ((6, 4), (6, 2), False),
        ((6, 4), (4, 6), False),
        ((6, 2), (4,), False),
        ((5,), (6,), False),
        ((6,), (6, 2), False),
    ],
)
def test_which_shapes_of_reference_fit_an_output(output, reference, fits):
    assert judge(torch.ones(output), torch.ones(reference), 0.0)["ok"] == fits


def test_a_product_of_another_shape_is_refused():
    a, b = torch.randn(9, 5), torch.randn(5, 4)
    assert [judge_product(output, a, b)["missing"] for output in (a @ b, (a @ b)[:8], (a @ b)[:, :2])] == [0, 4, 18]


def test_a_repeating_block_may_be_longer_than_the_product():
    block, b = torch.randn(509, 5), torch.randn(5, 4)
    output = block[:3] @ b
    assert judge(output, *oracle.product_reference(block, b, None, output))["ok"]
    assert judge(output, *oracle.product_reference(block, b, None, output), rows=4)["missing"] == 4


@pytest.mark.parametrize(
    ("dtype", "k", "error"),
    [(torch.bfloat16, 256, 0.05), (torch.float16, 256, 0.01), (torch.float32, 256, 1e-4), (torch.float32, 2**18, 5e-3)],
)
def test_the_smallest_errors_that_must_be_seen(dtype, k, error):
    a, b = torch.randn(16, k).to(dtype), torch.randn(k, 16).to(dtype)
    assert judge_product(a @ b, a, b)["ok"] and not judge_product(a @ b * (1 + error), a, b)["ok"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_long_sum_whose_parts_are_rounded_is_right(dtype):
    a, b = torch.randn(64, 4096).to(dtype), torch.randn(4096, 64).to(dtype)
    assert judge_product(sum(left @ right for left, right in zip(a.split(512, 1), b.split(512), strict=True)), a, b)[
        "ok"
    ]


@pytest.mark.parametrize("make", [torch.randn, torch.rand, torch.ones])
def test_a_sum_that_is_taken_term_by_term_is_right(make):
    a, b = make(4, 8192) * 0.1, make(8192, 4)
    terms = (a[:, :, None] * b).numpy()
    assert judge_product(np.cumsum(terms, 1, np.float32)[:, -1], a.numpy(), b.numpy())["ok"]


def test_the_imaginary_part_counts():
    assert [judge(torch.tensor([1 + part]), torch.tensor([1 + 1j]), 0.1)["ok"] for part in (1j, 2j)] == [True, False]
