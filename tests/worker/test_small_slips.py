"""Faults that a bound on each value, or the kernel's own answer, would let through."""

import pytest
import torch
from torch.nn import functional

from casebook.worker.oracle.call import Call, before_running
from casebook.worker.oracle.judgement import FAULTS, Uncheckable
from casebook.worker.oracle.operator_judge import judge_call
from casebook.worker.torch_internals import unobserved

ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def verdict(call, outputs):
    with unobserved():
        return judge_call(call, outputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["add_.Tensor", "_foreach_add_.List"])
def test_an_update_below_the_bound_must_still_happen(name, dtype):
    weight, grad = (torch.rand(2, 500) + 1).to(dtype)
    arguments = [[weight], [grad]] if "foreach" in name else [weight, grad]
    call = Call(f"aten.{name}", arguments, {"alpha": 2.5 * torch.finfo(dtype).eps})
    before, outputs = before_running(call), call.run()
    assert verdict(before, outputs)["kind"] == "right"
    weight[:400] = before.tensors()[0][1][:400]
    found = verdict(before, outputs)
    assert found["kind"] == "wrong result" and "not updated" in found["summary"]


def test_an_update_that_rounds_away_is_no_fault():
    call = Call("aten.add_.Tensor", list((torch.rand(2, 500) + 1).bfloat16()), {"alpha": 1e-3})
    before = before_running(call)
    assert verdict(before, call.run())["kind"] == "right" and torch.equal(before.get("self"), call.get("self"))


def test_a_histogram_may_move_values_between_bins_but_not_lose_them():
    values = torch.rand(20_000).half()
    call = Call("aten.histc.default", [values, 4, 0, 1], {})
    assert verdict(call, {"result": values.float().histc(4, 0, 1).half()})["kind"] == "right"
    assert verdict(call, {"result": torch.full((4,), 2048.0).half()})["kind"] in FAULTS


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_slip_in_the_cpus_float64_is_blamed_on_no_other_kernel(monkeypatch, mode):
    call = Call(f"aten._upsample_{mode}2d_aa.default", [torch.rand(2, 3, 13, 6), [5, 9], False], {})
    right, honest = call.run(), Call.run
    assert verdict(call, right)["kind"] == "right"
    monkeypatch.setattr(Call, "run", lambda call: {"result": honest(call)["result"].flip(2)})
    assert verdict(call, right)["kind"] == "right"
    found = verdict(call, call.run())
    assert (found["kind"], found["second_opinion"]) == ("wrong result", "definition")


def masked_attention(fill, reaches_masked_rows):
    """A backward call in which two rows are masked throughout, and its gradients by plain autograd."""
    query, key, value, incoming = torch.randn(4, 1, 2, 8, 4)
    mask = torch.zeros(8, 8)
    mask[:2] = fill
    incoming[:, :, :2] *= reaches_masked_rows
    leaves = [part.clone().requires_grad_() for part in (query, key, value)]
    output = (leaves[0] @ leaves[1].mT / 2 + mask).softmax(-1) @ leaves[2]
    arguments = [incoming, query, key, value, output.detach(), torch.zeros(1, 2, 8), 0.0, False]
    call = Call(f"{ATTENTION}_backward.default", arguments, {"attn_mask": mask})
    return call, call.outputs(torch.autograd.grad(output, leaves, incoming))


@pytest.mark.parametrize(("fill", "reached"), [(-1e9, False), (torch.finfo(torch.float32).min, True)])
def test_a_masked_row_does_not_hide_the_gradients_of_keys_and_values(fill, reached):
    call, outputs = masked_attention(fill, reached)
    assert verdict(call, outputs)["kind"] == "right"
    for key in ("result[1]", "result[2]"):
        assert verdict(call, {**outputs, key: outputs[key] * 1.01})["kind"] in FAULTS


def test_gradients_that_a_masked_row_leaves_open_do_not_count_as_checked():
    with pytest.raises(Uncheckable, match="masked throughout"):
        verdict(*masked_attention(-1e9, True))


def test_cubic_slopes_that_cancel_past_the_border_are_no_fault():
    image, incoming = torch.randn(2, 8, 3, 5, 5).half()
    grid = (torch.rand(8, 5, 5, 2) * 4 - 2).half().requires_grad_()
    functional.grid_sample(image, grid, "bicubic", "border", False).backward(incoming)
    call = Call("aten.grid_sampler_2d_backward.default", [incoming, image, grid, 2, 1, False, [False, True]], {})
    assert verdict(call, {"result[1]": grid.grad})["kind"] not in FAULTS
    assert verdict(call, {"result[1]": grid.grad * 1.3})["kind"] in FAULTS
