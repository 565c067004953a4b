"""The verdict on single calls, both ways, whole and in pieces."""

import pytest
import torch

from casebook.worker.link import wire
from casebook.worker.oracle import UNWRITTEN, clean_process, comparison, judge_product, operator_judge, pieces
from casebook.worker.oracle.call import Call, before_running
from casebook.worker.oracle.judgement import FAULTS, Uncheckable
from casebook.worker.replay.capture import describe
from casebook.worker.replay.probes import replay_call
from casebook.worker.replay.settings import Settings

aten = torch.ops.aten


def calls(dtype):
    torch.manual_seed(0)

    def r(*shape):
        return torch.randn(shape).to(dtype)

    image, rows = r(6, 4, 9, 9).contiguous(memory_format=torch.channels_last), r(5, 12, 16)
    pooled, indices = aten.max_pool2d_with_indices(image, [2, 2], [2, 2])
    _, mean, rstd = aten.native_layer_norm(rows, [16], None, None, 1e-5)
    q, k, v = (part.unflatten(2, (2, 8)).transpose(1, 2) for part in r(4, 10, 48).split(16, 2))
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    conv = [[2, 2], [1, 1], [1, 1], False, [0, 0], 1]
    return {
        "addmm.default": [r(32), r(32, 32), r(32, 32).T],
        "mm.default": [r(3, 900), r(900, 3)],
        "bmm.default": [r(7, 9, 9), r(7, 9, 9)],
        "convolution.default": [image, r(4, 4, 3, 3), r(4), *conv],
        "convolution_backward.default": [r(6, 4, 5, 5), image, r(4, 4, 3, 3), [4], *conv, [True] * 3],
        "max_pool2d_with_indices_backward.default": [pooled, image, [2, 2], [2, 2], [0, 0], [1, 1], False, indices],
        "native_batch_norm.default": [image, r(4), r(4), r(4), r(4).abs(), True, 0.1, 1e-5],
        "native_layer_norm_backward.default": [r(5, 12, 16), rows, [16], mean, rstd, r(16), r(16), [True] * 3],
        "_scaled_dot_product_flash_attention_for_cpu_backward.default": [
            r(*out.shape),
            q,
            k,
            v,
            out,
            logsumexp,
            0.0,
            True,
        ],
        "embedding_dense_backward.default": [rows, torch.randint(50, (5, 12)), 50, -1, False],
        "_euclidean_dist.default": [rows, rows],
        "_softmax.default": [rows, 1, False],
        "mean.dim": [r(900, 2) + 1, [0]],
        "linalg_vector_norm.default": [r(2000)],
        "add_.Tensor": [rows[:, 1:, 1:], r(1).expand(11, 15)],
        "cat.default": [[r(30, 5), r(30, 7)], 1],
        "gather.default": [r(20, 9), 0, torch.randint(20, (6, 9))],
    }


def run(name, args):
    call = Call(f"aten.{name}", args, {})
    return before_running(call), call.run()


@pytest.mark.parametrize("piece", [2**20, 200], ids=["whole", "in pieces"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", calls(torch.float32))
def test_a_right_call_passes_and_one_wrong_value_does_not(monkeypatch, name, dtype, piece):
    monkeypatch.setitem(pieces.PIECE_ELEMENTS, "cpu", piece)
    call, outputs = run(name, calls(dtype)[name])
    # The CPU sums this one's weight gradients in the narrow type.
    drifts = "layer_norm" in name and dtype != torch.float32
    assert operator_judge.judge_call(call, outputs)["kind"] in ("right", "rough" if drifts else "right")
    for key, output in outputs.items():
        spoilt = output.clone()
        spoilt[(-1,) * output.dim()] += 3 * output.abs().max()
        verdict = operator_judge.judge_call(call, {**outputs, key: spoilt}, pictures=True)
        assert verdict["kind"] in FAULTS and verdict["output"] == key and max(map(max, verdict["difference"])) > 0


@pytest.mark.parametrize("name", calls(torch.float32))
def test_each_axis_can_be_reduced_with_its_ties_kept(name):
    recipe = describe(Call(f"aten.{name}", calls(torch.float32)[name], {}), Settings())
    assert recipe["sizes"]
    for axis, size in recipe["sizes"].items():
        assert replay_call(recipe, {"sizes": {axis: size - 1 or 1}})["kind"] == "right", axis


def test_a_backward_calls_forward_pass_gets_the_defaults_that_were_left_out():
    heads, seed = torch.randn(1, 2, 8, 16), torch.zeros((), dtype=torch.int64)
    arguments = [heads, heads, heads, heads, None, heads, torch.randn(1, 2, 32), seed, seed, 0.0, [True] * 3 + [False]]
    call = Call("aten._scaled_dot_product_efficient_attention_backward.default", arguments, {})
    assert describe(call, Settings())["forward"]["line"].endswith("True, 0.0, False)")


@pytest.mark.parametrize(("layer", "mode"), [(torch.nn.LSTM, 2), (torch.nn.GRU, 3)])
def test_a_gpus_recurrent_layer_is_judged_on_the_cpu(monkeypatch, layer, mode):
    torch.manual_seed(0)
    network, steps, start = (
        layer(6, 8, 2, batch_first=True, bidirectional=True),
        torch.randn(3, 9, 6),
        torch.zeros(4, 3, 8),
    )
    weights = [weight.detach() for weight in network.parameters()]
    settings = [mode, 8, 2, True, 0.0, False, True, [], None]
    call = Call("aten.miopen_rnn.default", [steps, weights, 4, start, start, *settings], {})
    output = network(steps)[0].detach()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr("casebook.worker.oracle.rounding._factor_rounding", lambda *_: 0.0)
    monkeypatch.setattr(operator_judge, "_MOST_FOR_THE_CPU", 0)
    monkeypatch.delattr(operator_judge, "_grade_on_gpu")
    assert operator_judge.judge_call(call, {"result[0]": output})["kind"] == "right"
    assert operator_judge.judge_call(call, {"result[0]": output.flip(1)})["kind"] == "wrong result"


def test_equal_sizes_are_not_taken_for_tied_axes():
    recipe = describe(Call("aten.addmm.default", calls(torch.float32)["addmm.default"], {}), Settings())
    assert recipe["sizes"] == {"rows": 32, "inner": 32, "columns": 32}


def test_either_of_two_equal_maxima_is_right():
    call, outputs = run("argmax.default", [torch.tensor([[1.0, 5, 5]]), 1])
    kinds = [operator_judge.judge_call(call, {"result": torch.tensor([index])})["kind"] for index in (0, 1, 2, 9)]
    assert kinds == ["wrong result", "right", "right", "wrong result"]


def test_terms_that_cancel_get_room_and_a_one_percent_error_does_not():
    torch.manual_seed(0)
    values = torch.randn(4096, 8) * 1000
    assert operator_judge.judge_call(*run("sum.dim_IntList", [values - values.mean(0), [0]]))["kind"] == "right"
    call, outputs = run("mm.default", [torch.randn(8, 4096), torch.randn(4096, 8)])
    assert operator_judge.judge_call(call, {"result": outputs["result"] * 1.01})["kind"] in FAULTS


def test_nan_is_right_only_where_the_inputs_call_for_it():
    call, outputs = run("log.default", [torch.tensor([-1.0, 0.0, 2.0])])
    assert operator_judge.judge_call(call, outputs)["kind"] == "right"
    outputs["result"][2] = torch.nan
    assert operator_judge.judge_call(call, outputs)["kind"] == "wrong result"


def test_normalising_one_value_is_not_judged():
    one_each = [torch.randn(1, 4, 1, 1), None, None, None, None, True, 0.1, 1e-5]
    with pytest.raises(Uncheckable, match="few values"):
        operator_judge.judge_call(*run("native_batch_norm.default", one_each))


def test_a_scatter_to_one_place_has_no_one_answer():
    call, _ = run("scatter.src", [torch.zeros(2), 0, torch.tensor([0, 0]), torch.tensor([1.0, 2.0])])
    with pytest.raises(Uncheckable, match="twice"):
        operator_judge.judge_call(call, {"result": torch.tensor([1.0, 0.0])})


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("uint16", 1, 9), ("uint32", 1, 2**32 - 1), ("uint64", 1, 2**64 - 1), ("uint64", 2**63, 2**64 - 1)],
)
def test_a_call_on_unsigned_integers_can_be_written_again(dtype, low, high):
    numbers = torch.tensor([high, low, high], dtype=getattr(torch, dtype))
    recipe = describe(Call("aten.eq.Tensor", [numbers, numbers], {}), Settings())
    assert recipe["arguments"][0]["tensor"]["values"] == {"low": low, "high": high, "common": high}
    assert replay_call(recipe, {})["kind"] == "right"


def products(dtype):
    """Each sums 256 terms."""
    torch.manual_seed(0)

    def r(*shape):
        return torch.randn(shape).to(dtype)

    return {
        "mm.default": [r(32, 256), r(256, 32)],
        "addmm.default": [r(32), r(32, 256), r(32, 256).T],
        "bmm.default": [r(4, 16, 256), r(4, 256, 16)],
        "baddbmm.default": [r(16, 16), r(4, 16, 256), r(4, 256, 16)],
        "mv.default": [r(512, 256), r(256)],
        "linear.default": [r(2, 16, 256), r(32, 256), r(32)],
    }


@pytest.mark.parametrize("piece", [2**20, 2000], ids=["whole", "in pieces"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)], ids=str)
@pytest.mark.parametrize("name", products(torch.float32))
def test_a_small_error_in_a_narrow_product_is_a_fault(monkeypatch, name, dtype, error, sign, piece):
    monkeypatch.setitem(pieces.PIECE_ELEMENTS, "cpu", piece)
    call, outputs = run(name, products(dtype)[name])
    assert operator_judge.judge_call(call, outputs)["kind"] == "right"
    assert operator_judge.judge_call(call, {"result": outputs["result"] * (1 + sign * error)})["kind"] in FAULTS


@pytest.mark.parametrize("name", ["convolution.default", "gelu.default"])
def test_a_tenth_too_much_in_bfloat16_is_noticed_in_other_operators(name):
    arguments = calls(torch.bfloat16)["convolution.default"]
    call, outputs = run(name, arguments if "conv" in name else arguments[:1])
    assert operator_judge.judge_call(call, outputs)["kind"] == "right"
    assert operator_judge.judge_call(call, {"result": outputs["result"] * 1.1})["kind"] != "right"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("length", "part"), [(256, 64), (4096, 512)])
def test_a_product_that_is_summed_from_rounded_parts_is_right(dtype, length, part):
    torch.manual_seed(0)
    a, b = torch.randn(128, length).to(dtype), torch.randn(length, 128).to(dtype)
    output = sum(left @ right for left, right in zip(a.split(part, 1), b.split(part), strict=True))
    assert operator_judge.judge_call(Call("aten.mm.default", [a, b], {}), {"result": output})["kind"] == "right"


def test_a_product_that_is_rounded_before_its_bias_cancels_it_is_right():
    torch.manual_seed(0)
    a, b = (torch.rand(16, 16) + 9).bfloat16(), (torch.rand(16, 16) + 9).bfloat16()
    bias = -(a @ b)[0]
    assert (
        operator_judge.judge_call(Call("aten.addmm.default", [bias, a, b], {}), {"result": a @ b + bias})["kind"]
        == "right"
    )


def test_a_hunt_and_a_chapter_grade_a_product_alike():
    call, outputs = run("mm.default", products(torch.bfloat16)["mm.default"])
    output = outputs["result"] * 1.1
    in_a_chapter = judge_product(output, *call.arguments.values())["worst_ratio"]
    assert operator_judge.judge_call(call, {"result": output})["worst_ratio"] == pytest.approx(in_a_chapter, rel=1e-3)


def test_unwritten_values_are_named_and_are_never_lost_precision():
    call, outputs = run("exp.default", [torch.ones(5, 2)])
    outputs["result"][3:] = UNWRITTEN
    verdict = operator_judge.judge_call(call, outputs)
    assert verdict["kind"] == "wrong result" and "4 of them unwritten, in result[3:5, :]" in verdict["summary"]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("mm.default", "result"),
        ("linalg_vector_norm.default", "result"),
        ("convolution_backward.default", "result[1]"),
        ("native_layer_norm_backward.default", "result[2]"),
    ],
)
def test_a_gpu_that_is_wrong_in_float64_too_is_caught_by_the_cpu(monkeypatch, name, key):
    gpu, honest = torch.device("cpu", 1), comparison.PieceComparison._reference  # told from the CPU by its index

    def doubled_on_the_gpu(self, piece, **options):
        copies, expected = honest(self, piece, **options)
        return copies, {**expected, key: expected[key] * (2 if self._device == gpu else 1)}

    monkeypatch.setattr(comparison.PieceComparison, "_reference", doubled_on_the_gpu)
    monkeypatch.setattr(operator_judge, "_gpu_for_reference", lambda *_: gpu)
    monkeypatch.setattr(operator_judge, "_MOST_FOR_THE_CPU", 0)
    call, outputs = run(name, calls(torch.float32)[name])
    assert operator_judge.judge_call(call, outputs)["kind"] == "right"
    verdict = operator_judge.judge_call(call, {**outputs, key: 2 * outputs[key]})
    assert verdict["kind"] in FAULTS and verdict["output"] == key


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24).reshape(4, 6).bfloat16()[1:, 1::2].T,
        torch.tensor([1 + 2j]).conj().expand(3, 1),
        torch.tensor(True),
        torch.empty(0, 3),
    ],
    ids=["strided", "conjugate", "scalar", "empty"],
)
def test_a_call_reaches_the_second_python_as_plain_data(tensor):
    others = {"dtype": torch.half, "device": torch.device("cpu"), "format": torch.channels_last, "alpha": 2j}
    [arrived], rest = clean_process._unpack(wire.loads(wire.dumps(clean_process._pack([[tensor], others]))))
    assert rest == others and arrived.dtype == tensor.dtype and torch.equal(arrived, tensor)


def test_a_long_reduction_gets_no_more_room_than_a_tree_needs():
    call, outputs = run("sum.default", [torch.rand(2**23)])
    assert operator_judge.judge_call(call, outputs)["kind"] == "right"
    assert operator_judge.judge_call(call, {"result": outputs["result"] * 0.999})["kind"] in FAULTS
