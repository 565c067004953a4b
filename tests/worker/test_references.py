"""References that do not rest on the kernel under test, and what is right though it differs from them."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from casebook.worker.operators import check_operator
from casebook.worker.oracle import operator_judge, pieces, recurrent
from casebook.worker.oracle.call import Call, before_running
from casebook.worker.oracle.judgement import FAULTS, Uncheckable
from casebook.worker.oracle.reference import evaluate, require_checkable
from casebook.worker.replay.capture import describe
from casebook.worker.replay.probes import replay_call
from casebook.worker.replay.settings import Settings
from casebook.worker.torch_internals import unobserved

aten = torch.ops.aten


def call_of(family, work):
    """The last call of an operator that some ordinary code makes, and its outputs."""
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if (call := Call(str(operator), args, kwargs or {})).family == family:
                copies = {key: output.detach().clone() for key, output in call.outputs(result).items()}
                seen.append((call.map(lambda _, tensor: tensor.detach()), copies))
            return result

    torch.manual_seed(0)
    with Recorder():
        work()
    return seen[-1]


def judge(call, outputs):
    with unobserved():
        require_checkable(call)
        return operator_judge.judge_call(call, outputs)


def kind(name, args, result):
    return judge(Call(f"aten.{name}", args, {}), {"result": result})["kind"]


def train(layer, *shape):
    output = layer(torch.randn(shape, requires_grad=True))
    output = output[0] if isinstance(output, tuple) else output
    output.backward(torch.randn_like(output))


def infer(layer, *inputs, **options):
    with torch.no_grad():
        layer.eval()(*inputs, **options)


def bags(**options):
    table = nn.EmbeddingBag(20, 6, padding_idx=3, **options)
    offsets = [0, 4, 4, 11, *[30] * options.get("include_last_offset", 0)]
    output = table(torch.randint(20, (30,)), torch.tensor(offsets))
    output.backward(torch.randn_like(output))


def warp(dtype, mode="bilinear", side=8):
    image, grid = torch.rand(2, 3, side, side).to(dtype), (torch.rand(2, 5, 6, 2) * 2 - 1).to(dtype)
    output = functional.grid_sample(image.requires_grad_(), grid.requires_grad_(), mode, align_corners=False)
    output.backward(torch.randn_like(output))


def grouped(left, right, ends):
    offsets = ends and torch.tensor(ends, dtype=torch.int32)
    aten._grouped_mm(torch.randn(left).bfloat16(), torch.randn(right).bfloat16(), offsets)


def padding():
    return torch.arange(7) >= torch.tensor([[7], [4], [5]])


def self_attention():
    x = torch.randn(3, 7, 8)
    infer(nn.MultiheadAttention(8, 2, batch_first=True), x, x, x, key_padding_mask=padding())


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    infer(layer, torch.randn(3, 7, 8), src_key_padding_mask=padding())


def attention():
    functional.scaled_dot_product_attention(*torch.randn(3, 2, 2, 20, 8), attn_mask=torch.randn(20, 20))


WORK = [
    ("_scaled_dot_product_flash_attention_for_cpu", attention),
    ("_native_multi_head_attention", self_attention),
    ("_transformer_encoder_layer_fwd", encoder),
    ("_transformer_encoder_layer_fwd", lambda: encoder(norm_first=True, activation="gelu")),
    *(
        (f"mkldnn_rnn_layer{way}", lambda options=options: train(nn.LSTM(5, 6, **options), 4, 7, 5))
        for way in ("", "_backward")
        for options in ({}, {"bidirectional": True, "batch_first": True}, {"bias": False})
    ),
    *(
        (f"_embedding_bag{way}", lambda options=options: bags(**options))
        for way in ("", "_backward")
        for options in ({"mode": "sum"}, {"mode": "mean", "include_last_offset": True}, {"mode": "max"})
    ),
    *((f"grid_sampler_2d{way}", lambda: warp(torch.float32)) for way in ("", "_backward")),
    *((f"grid_sampler_2d{way}", lambda: warp(torch.float16)) for way in ("", "_backward")),
    ("_grouped_mm", lambda: grouped((24, 16), (3, 16, 8), [5, 5, 24])),
    ("_grouped_mm", lambda: grouped((8, 32), (32, 16), [8, 32])),
    ("_grouped_mm", lambda: grouped((2, 8, 16), (16, 24), [8, 24])),
    ("_grouped_mm", lambda: grouped((2, 8, 16), (2, 16, 8), None)),
    ("adaptive_max_pool3d_backward", lambda: train(nn.AdaptiveMaxPool3d(2), 2, 2, 5, 5, 5)),
    ("upsample_bilinear2d_backward", lambda: train(nn.Upsample(scale_factor=1.5, mode="bilinear"), 2, 3, 6, 6)),
    ("cat", lambda: torch.cat([torch.randn(0), torch.randn(4, 3), torch.randn(4, 9)], -1)),
]


@pytest.mark.parametrize("piece", [2**20, 100], ids=["whole", "in pieces"])
@pytest.mark.parametrize(("family", "work"), WORK, ids=[family for family, _ in WORK])
def test_a_right_call_passes_and_each_output_is_looked_at(monkeypatch, family, work, piece):
    monkeypatch.setitem(pieces.PIECE_ELEMENTS, "cpu", piece)
    call, outputs = call_of(family, work)
    assert judge(call, outputs)["kind"] == "right"
    wide = call.map(lambda _, tensor: tensor.double() if tensor.is_floating_point() else tensor)
    compared = [key for key in evaluate(wide) if key in outputs]
    assert compared
    for key in compared:
        verdict = judge(call, {**outputs, key: outputs[key] * 1.3})
        assert verdict["kind"] in FAULTS and verdict["output"] == key


@pytest.mark.parametrize(("family", "work"), WORK, ids=[family for family, _ in WORK])
def test_it_can_be_replayed_at_half_of_each_size(family, work):
    recipe = describe(call_of(family, work)[0], Settings())
    assert recipe["sizes"]
    for axis, size in recipe["sizes"].items():
        smaller = max(size // 16 * 8, 8) if family == "_grouped_mm" else max(size // 2, 1)  # its rows are aligned
        with torch.no_grad():
            assert replay_call(recipe, {"sizes": {axis: smaller}})["kind"] == "right", axis


@pytest.mark.parametrize(("layer", "mode"), [(nn.RNN, 1), (nn.LSTM, 2), (nn.GRU, 3)])
def test_a_gpus_recurrent_backward_pass_is_judged_without_its_workspace(layer, mode):
    torch.manual_seed(0)
    network = layer(6, 8, 2, batch_first=True, bidirectional=True)
    steps, hx, cx = (torch.randn(shape, requires_grad=True) for shape in ((3, 9, 6), (4, 3, 8), (4, 3, 8)))
    output, weights = network(steps, (hx, cx) if mode == 2 else hx)[0], list(network.parameters())
    incoming, nothing = torch.randn_like(output), torch.empty(0)
    output.backward(incoming)
    tensors = [steps, weights, 4, nothing, hx, cx if mode == 2 else None, output, incoming, None, None]
    settings = [mode, 8, 2, True, 0.0, True, True, [], None, nothing.byte(), [True, True, mode == 2, True]]
    call = Call("aten.miopen_rnn_backward.default", [*tensors, *settings], {})
    outputs = call.outputs((steps.grad, hx.grad, cx.grad, [weight.grad for weight in weights]))
    assert judge(call, outputs)["kind"] == "right"
    for key in ("result[0]", "result[1]", "result[3][5]"):
        assert judge(call, {**outputs, key: outputs[key] * 1.01})["output"] == key


@pytest.mark.parametrize("gates", [4, 3], ids=["LSTM", "GRU"])
def test_the_formulas_for_fused_cells_agree_with_torchs_plain_cells(gates):
    torch.manual_seed(0)
    cell = (nn.LSTMCell if gates == 4 else nn.GRUCell)(5, 6).double()
    x, hx, cx, incoming = (torch.randn(3, width, dtype=torch.float64, requires_grad=True) for width in (5, 6, 6, 6))
    given = x @ cell.weight_ih.T, hx @ cell.weight_hh.T, cx if gates == 4 else hx, cell.bias_ih, cell.bias_hh
    if gates == 4:
        plain, (hy, cy, workspace) = cell(x, (hx, cx))[0], recurrent.lstm_cell(*given)
        _, state, bias = recurrent.lstm_cell_backward(incoming, None, cx, cy, workspace, True)
    else:
        plain, (hy, workspace) = cell(x, hx), recurrent.gru_cell(*given)
        _, hidden, state, _, bias = recurrent.gru_cell_backward(incoming, workspace, True)
        state = state + hidden @ cell.weight_hh
    torch.testing.assert_close((hy, state, bias), (plain, *torch.autograd.grad(plain, [given[2], given[4]], incoming)))


def shared_slip(monkeypatch, family):
    """Spoils an operator in every type, as a slip in its kernel's logic would."""
    honest = Call.run

    def run(call):
        outputs = honest(call)
        if call.family == family:
            next(iter(outputs.values())).view(-1)[5] += 0.25
        return outputs

    monkeypatch.setattr(Call, "run", run)


@pytest.mark.parametrize(
    ("family", "layer", "opinion"),
    [
        ("native_group_norm", nn.GroupNorm(2, 4), "decomposition"),
        ("gelu_backward", nn.GELU(), "decomposition"),
        ("avg_pool2d_backward", nn.AvgPool2d(3, 2, ceil_mode=True), "finite differences"),
        ("convolution_backward", nn.Conv2d(4, 2, 3), "finite differences"),
        ("upsample_nearest2d_backward", nn.Upsample(scale_factor=2), "finite differences"),
        ("_cdist_backward", lambda points: torch.cdist(points, points.detach() + 1, 3), "finite differences"),
        ("_pdist_backward", lambda points: functional.pdist(points.view(8, -1)), "finite differences"),
    ],
)
def test_a_slip_that_float64_shares_is_caught_by_a_opinion(monkeypatch, family, layer, opinion):
    call, outputs = call_of(family, lambda: train(layer, 2, 4, 6, 6))
    healthy = judge(call, outputs)
    assert healthy["kind"] == "right" and "same_kernel" not in healthy
    shared_slip(monkeypatch, family)
    verdict = judge(call, call.run())
    assert (verdict["kind"], verdict["second_opinion"], len(verdict["spots"])) == ("wrong result", opinion, 1)
    assert verdict["spots"][0][1] == pytest.approx(next(iter(outputs.values())).view(-1)[5].item(), abs=1e-5)


def test_finite_differences_leave_a_kink_alone():
    def identity_warp():
        grid = functional.affine_grid(torch.eye(2, 3)[None].double(), (1, 2, 5, 5), True).requires_grad_()
        functional.grid_sample(torch.randn(1, 2, 5, 5).double(), grid, align_corners=True).sum().backward()

    assert judge(*call_of("grid_sampler_2d_backward", identity_warp))["kind"] == "right"


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_fused_optimiser_is_judged_in_pieces(monkeypatch, optimiser):
    monkeypatch.setitem(pieces.PIECE_ELEMENTS, "cpu", 100)
    weight = nn.Parameter(torch.randn(40, 20))
    weight.grad, stepper = torch.randn(40, 20), optimiser([weight], lr=0.1, fused=True)
    call, _ = call_of(f"_fused_{optimiser.__name__.lower()}", stepper.step)
    before, outputs = before_running(call), call.run()
    assert len(pieces.Cutter(before, outputs).pieces_for(weight.device)) > 1
    assert judge(before, outputs)["kind"] == "right"
    outputs["self[0]"][-1] += 0.1
    assert judge(before, outputs)["kind"] in FAULTS


def test_a_check_with_no_independent_reference_says_so():
    assert judge(*call_of("cumsum", lambda: torch.randn(9).cumsum(0)))["same_kernel"]


def test_each_index_in_a_bag_is_scaled_by_its_own_frequency():
    table = nn.EmbeddingBag(3, 1, mode="sum", scale_grad_by_freq=True)
    call, _ = call_of("_embedding_bag_backward", lambda: table(torch.tensor([[0, 0, 2]])).sum().backward())
    kinds = [judge(call, {"result": torch.tensor([[1], [0], [last]])})["kind"] for last in (1.0, 0.5)]
    assert kinds[0] == "right" and kinds[1] in FAULTS


def test_an_overflow_on_the_way_is_wrong_unless_the_answer_overflows_too():
    infinite, targets = torch.tensor(torch.inf).half(), torch.ones(2).half()
    assert kind("soft_margin_loss.default", [torch.tensor([-20.0, 1]).half(), targets], infinite) == "wrong result"
    assert kind("soft_margin_loss.default", [torch.full((2,), -4e4).half(), targets, 2], infinite) == "right"


def test_a_nan_must_come_through_only_where_the_result_depends_on_it():
    query, key, value = torch.randn(3, 1, 1, 20, 4, generator=torch.Generator().manual_seed(0))
    name = "aten._scaled_dot_product_flash_attention_for_cpu.default"
    skipping = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    value[0, 0, 10, 1] = torch.nan
    call = Call(name, [query, key, value, 0.0, True], {})
    assert "10 of them finite where an input's NaN" in judge(call, {"result[0]": skipping})["summary"]
    skipping[0, 0, 10:, 1] = torch.nan  # the rows before it never read it
    assert judge(call, {"result[0]": skipping})["kind"] == "right"


def test_a_nan_that_float64_drops_too_is_missed_only_where_that_is_by_design():
    points = torch.tensor([[torch.nan, 1.0]])
    distance = "_cdist_forward.default", [points, torch.zeros(1, 2), torch.inf, None]
    assert [kind(*distance, torch.tensor([[value]])) for value in (1.0, torch.nan)] == ["wrong result", "right"]
    assert kind("nansum.default", [points], torch.tensor(1.0)) == "right"


@pytest.mark.parametrize("name", ["_linalg_slogdet", "linalg_cholesky_ex", "linalg_inv_ex", "_linalg_det"])
def test_a_singular_matrix_has_no_wrong_answer_and_its_neighbour_does(name):
    torch.manual_seed(0)
    factors = torch.randn(12, 6, 5)
    matrices = factors @ factors.mT
    matrices[:11] += torch.eye(6)
    call = Call(f"aten.{name}.default", [matrices], {})
    outputs, key = call.run(), "result[1]" if "slogdet" in name else "result[0]"
    outputs[key][11] = 7
    assert judge(call, outputs)["kind"] == "right"
    outputs[key][3] *= 1.1
    assert judge(call, outputs)["kind"] in FAULTS


def test_cholesky_must_report_a_matrix_that_is_clearly_not_positive_definite():
    call = Call("aten.linalg_cholesky_ex.default", [-torch.eye(3)], {})
    outputs = call.run()
    assert judge(call, outputs)["kind"] == "right"
    assert judge(call, {**outputs, "result[1]": outputs["result[1]"] * 0})["kind"] == "wrong result"


def test_a_result_that_rounding_decides_does_not_count_as_checked():
    with pytest.raises(Uncheckable, match="which pixel"):
        judge(*call_of("grid_sampler_2d", lambda: warp(torch.bfloat16, side=170)))


@pytest.mark.parametrize(("offset", "passes"), [(0, {"float16", "bfloat16", "float64"}), (1e5, {"float64"})])
def test_another_type_passes_only_if_it_keeps_the_answer(offset, passes):
    def make_inputs():
        return [offset + 20 * torch.randn(4, 64), [64], None, None, 1e-5], {}

    types = ("float16", "bfloat16", "float64")
    name = "aten.native_layer_norm.default"
    assert {dtype for dtype in types if check_operator(name, make_inputs, cast=dtype)["ok"]} == passes
