"""The quick look at large elementwise calls must miss nothing that the full one finds."""

import pytest
import torch

from casebook.worker.oracle.call import Call, before_running
from casebook.worker.oracle.clean_process import judge_cleanly
from casebook.worker.oracle.operator_judge import suits_a_glance


def lerp(dtype):
    return Call("aten.lerp_.Scalar", (*torch.randn(2, 700, 1001).to(dtype), 0.1), {})


def adam(dtype):
    state = [[tensor] for tensor in (*torch.randn(3, 700, 1001).to(dtype), torch.rand(700, 1001).to(dtype))]
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    flags = {"amsgrad": False, "maximize": False}
    return Call("aten._fused_adamw_.default", (*state, [], [torch.tensor(3.0)]), options | flags)


@pytest.mark.parametrize(("make", "dtype"), [(lerp, torch.bfloat16), (adam, torch.float32)])
@pytest.mark.parametrize("damage", [None, 1.2, float("nan")])
def test_one_wrong_value_at_the_very_end_is_found(make, dtype, damage):
    torch.manual_seed(0)
    call = make(dtype)
    call.tensors()[0][1][-1, -1] = 3
    before, outputs = before_running(call), call.run()
    assert suits_a_glance(before, outputs)
    if damage:
        next(iter(outputs.values()))[-1, -1] *= damage
    verdict = judge_cleanly(before, outputs)
    assert verdict["kind"] == ("wrong result" if damage else "right")
    assert not damage or "[699, 1000]" in verdict["summary"]


def test_an_update_that_is_skipped_only_past_the_first_piece_is_found():
    weights = torch.rand(700, 1001) + 1
    call = Call("aten.add_.Tensor", (weights, torch.full_like(weights, 1e-5)), {})
    before, outputs = before_running(call), call.run()
    assert suits_a_glance(before, outputs) and judge_cleanly(before, outputs)["ok"]
    weights[400:] = before.arguments["self"][400:]
    assert not judge_cleanly(before, outputs)["ok"]
