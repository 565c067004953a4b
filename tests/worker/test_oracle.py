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
