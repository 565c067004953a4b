"""The operators of the survey: a name, a call and its inputs, as `casebook.worker.survey.workload` reads them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from casebook.worker.survey.workload import Input, parse_inputs


@dataclass(frozen=True)
class Axis:
    thin: int  # beside a long axis, to keep the call cheap
    usual: int
    most: int = 0  # 0 for an axis that can be of any length


AXES = {
    "rows": Axis(3, 24),
    "width": Axis(8, 64),
    "inner": Axis(8, 64),
    "picks": Axis(3, 8),
    "batch": Axis(2, 4),
    "channels": Axis(4, 16),
    "filters": Axis(4, 16),
    "depth": Axis(4, 4),
    "height": Axis(4, 8),
    "length": Axis(8, 32),
    "heads": Axis(2, 4),
    "queries": Axis(4, 32),
    "keys": Axis(8, 32),
    "tokens": Axis(8, 32, most=256),
    "head": Axis(16, 64, most=512),
    "hidden": Axis(8, 16, most=128),
    "steps": Axis(3, 8, most=128),
    "order": Axis(3, 8, most=128),
}
DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Operator:
    name: str
    call: str
    inputs: str
    family: str = ""
    room: float = 1.0  # how many times the usual rounding it is allowed
    effort: float = 1.0  # its time for each element, where a copy's is 1. It only sets the order of the survey
    dtypes: tuple[str, ...] = DTYPES
    own_axes: tuple[tuple[str, Axis], ...] = ()  # in place of those in AXES

    @cached_property
    def tensors(self) -> list[Input]:
        return parse_inputs(self.inputs)

    @cached_property
    def axes(self) -> dict[str, Axis]:
        """The operator's axes. The first is the one that is most often long."""
        names = [name for tensor in self.tensors for dim in tensor.dims for name in dim.split("*") if name in AXES]
        axes = AXES | dict(self.own_axes)
        return {name: axes["height" if name == "width" and "height" in names else name] for name in names}

    @cached_property
    def picture_axis(self) -> str | None:
        """The first axis of a picture, a volume or a series."""
        sides = (name for name in self.axes if name in ("depth", "height", "length"))
        return next(sides, None) if "channels" in self.axes else None

    @cached_property
    def layouts(self) -> list[str]:
        tables = sum(tensor.is_float and len(tensor.dims) > 1 for tensor in self.tensors)
        turned = "channels_last" if "channels" in self.axes else "transposed"
        return ["plain", *[turned, "mixed"][:tables], "sliced"]

    def along_first_axis(self) -> "Operator":
        """One of ALONG_FIRST_AXIS, with the axis that it reduces first in memory."""
        return replace(self, call=ALONG_FIRST_AXIS[self.name], inputs=self.inputs.replace("rows width", "width rows"))


def _family(name: str, *operators: tuple[str, str, str], **shared: Any) -> list[Operator]:
    return [Operator(*declared, name, **shared) for declared in operators]


TABLE = "x: rows width"
RANKED = "x: rows width ~distinct"
PAIR = "x: rows width; y: rows width"
SCALED = f"{TABLE}; w: width"
SERIES = "x: batch channels length"
IMAGES = "x: batch channels height width"
VOLUMES = "x: batch channels depth height width"
CHANNELWISE = "w: channels; b: channels"
ATTENDED = "q: batch heads queries head; k: batch heads keys head; v: batch heads keys head"
SELF_ATTENDED = "q: batch heads tokens head; k: batch heads tokens head; v: batch heads tokens head"
SAMPLED = "x: batch channels 5 5; grid: batch height width 2 ~place"
MATRICES = "a: batch order order ~regular"
SYSTEMS = f"{MATRICES}; b: batch order 2"
SYMMETRIC = "(a + a.transpose(1, 2))"


def _recurrent(gates: int, states: str, one_step: bool = False) -> str:
    given = [f"{state}: {'' if one_step else '1 '}batch hidden" for state in states]
    weights = f"wi: {gates}*hidden 8 ~weight; wh: {gates}*hidden hidden ~weight; bi: {gates}*hidden; bh: {gates}*hidden"
    return "; ".join(["x: batch 8" if one_step else "x: batch steps 8", *given, weights])


_ONE_LAYER = "[wi, wh, bi, bh], True, 1, 0.0, True, False, True)[0]"

# fmt: off
OPERATORS = [
    *_family(
        "products",
        ("linear", "F.linear(x, w, b)", "x: rows inner; w: width inner; b: width"),
        ("mm", "torch.mm(x, w)", "x: rows inner; w: inner width"),
        ("addmm", "torch.addmm(c, x, w, beta=0.5, alpha=2)", "x: rows inner; w: inner width; c: rows width"),
        ("bmm", "torch.bmm(x, w)", "x: batch rows inner; w: batch inner width"),
        ("baddbmm", "torch.baddbmm(c, x, w)", "x: batch rows inner; w: batch inner width; c: batch rows width"),
        ("matmul", "x @ w", "x: batch rows inner; w: inner width"),
        ("mv", "torch.mv(x, v)", "x: rows inner; v: inner"),
        ("dot", "torch.dot(x, y)", "x: inner; y: inner"),
        ("addr", "torch.addr(c, u, v)", "c: rows width; u: rows; v: width"),
        ("einsum", "torch.einsum('bri,bwi->brw', x, y)", "x: batch rows inner; y: batch width inner"),
        effort=2,
    ),
    *_family(
        "products",
        ("cdist", "torch.cdist(x, y)", "x: rows inner; y: picks inner"),
        effort=4, room=4, dtypes=DTYPES[:1],
    ),
    *_family(
        "convolutions",
        ("conv1d", "F.conv1d(x, w, b, padding=1)", f"{SERIES}; w: filters channels 3; b: filters"),
        ("conv2d", "F.conv2d(x, w, b, padding=1)", f"{IMAGES}; w: filters channels 3 3; b: filters"),
        ("conv2d_1x1", "F.conv2d(x, w)", f"{IMAGES}; w: filters channels 1 1"),
        ("conv2d_strided", "F.conv2d(x, w, stride=2, padding=1)", f"{IMAGES}; w: filters channels 3 3"),
        ("conv2d_dilated", "F.conv2d(x, w, padding=2, dilation=2)", f"{IMAGES}; w: filters channels 3 3"),
        ("conv2d_depthwise", "F.conv2d(x, w, padding=1, groups=len(w))", f"{IMAGES}; w: channels 1 3 3"),
        ("conv3d", "F.conv3d(x, w, b, padding=1)", f"{VOLUMES}; w: filters channels 3 3 3; b: filters"),
        ("conv_transpose1d", "F.conv_transpose1d(x, w, stride=2)", f"{SERIES}; w: channels filters 4"),
        ("conv_transpose2d", "F.conv_transpose2d(x, w, stride=2, padding=1)", f"{IMAGES}; w: channels filters 4 4"),
        ("unfold", "F.unfold(x, 2, stride=2)", IMAGES),
        effort=8, room=2,
    ),
    *_family(
        "norms",
        ("layer_norm", "F.layer_norm(x, w.shape, w, b)", f"{SCALED}; b: width"),
        ("rms_norm", "F.rms_norm(x, w.shape, w, 1e-5)", SCALED),
        ("batch_norm", "F.batch_norm(x, None, None, w, b, training=True)", f"{IMAGES}; {CHANNELWISE}"),
        ("batch_norm_eval", "F.batch_norm(x, b.detach(), w.detach().abs() + 1, w, b)", f"{IMAGES}; {CHANNELWISE}"),
        ("group_norm", "F.group_norm(x, 2, w, b)", f"{IMAGES}; {CHANNELWISE}"),
        ("instance_norm", "F.instance_norm(x, weight=w, bias=b)", f"{IMAGES}; {CHANNELWISE}"),
        ("local_response_norm", "F.local_response_norm(x, 3, alpha=1.0)", IMAGES),
        ("normalize", "F.normalize(x)", TABLE),
        ("weight_norm", "torch._weight_norm(x.contiguous(), g.contiguous())", f"{TABLE}; g: rows 1"),
        ("softmax", "x.softmax(1)", TABLE),
        ("softmax_columns", "x.softmax(0)", TABLE),
        ("log_softmax", "x.log_softmax(1)", TABLE),
        effort=3, room=2,
    ),
    *_family(
        "pools",
        ("max_pool1d", "F.max_pool1d(x, 3, 2, 1)", f"{SERIES} ~distinct"),
        ("max_pool2d", "F.max_pool2d(x, 3, 2, 1)", f"{IMAGES} ~distinct"),
        ("max_pool2d_stride1", "F.max_pool2d(x, 3, 1, 1)", f"{IMAGES} ~distinct"),
        ("max_pool3d", "F.max_pool3d(x, 2)", f"{VOLUMES} ~distinct"),
        ("avg_pool1d", "F.avg_pool1d(x, 3, 2, 1)", SERIES),
        ("avg_pool2d", "F.avg_pool2d(x, 2)", IMAGES),
        ("avg_pool2d_stride1", "F.avg_pool2d(x, 3, 1, 1)", IMAGES),
        ("avg_pool3d", "F.avg_pool3d(x, 2)", VOLUMES),
        ("avg_pool3d_stride1", "F.avg_pool3d(x, 3, 1, 1)", VOLUMES),
        ("adaptive_avg_pool2d", "F.adaptive_avg_pool2d(x, 2)", IMAGES),
        ("adaptive_avg_pool3d", "F.adaptive_avg_pool3d(x, 2)", VOLUMES),
        ("adaptive_max_pool2d", "F.adaptive_max_pool2d(x, 2)", f"{IMAGES} ~distinct"),
        effort=4, room=2,
    ),
    *_family(
        "attention",
        ("attention", "F.scaled_dot_product_attention(q, k, v)", ATTENDED),
        ("attention_causal", "F.scaled_dot_product_attention(q, k, v, is_causal=True)", SELF_ATTENDED),
        ("attention_biased", "F.scaled_dot_product_attention(q, k, v, bias)", f"{ATTENDED}; bias: 1 1 queries keys"),
        effort=8, room=2,
    ),
    *_family(
        "scans",
        ("cumsum", "x.cumsum(1)", TABLE),
        ("cumsum_columns", "x.cumsum(0)", TABLE),
        ("cumprod", "x.cumprod(1)", f"{TABLE} ~near_one"),
        ("cummax", "x.cummax(1).values", RANKED),
        effort=4, room=4,
    ),
    *_family("scans", ("logcumsumexp", "x.logcumsumexp(1)", TABLE), effort=16, room=16),
    *_family(
        "reductions",
        ("sum", "x.sum(1)", TABLE),
        ("sum_columns", "x.sum(0)", TABLE),
        ("sum_all", "x.sum()", TABLE),
        ("mean", "x.mean((2, 3))", IMAGES),
        ("var", "x.var(1, unbiased=False)", TABLE),
        ("std", "x.std(1, unbiased=False)", TABLE),
        ("vector_norm", "torch.linalg.vector_norm(x, dim=1)", TABLE),
        ("amax", "x.amax(1)", RANKED),
        ("min", "x.min(1).values", RANKED),
        ("argmax", "x.gather(1, x.argmax(1, keepdim=True))", RANKED),
        effort=2,
    ),
    *_family(
        "reductions",
        ("prod", "x.prod(1)", f"{TABLE} ~near_one"),
        ("logsumexp", "x.logsumexp(1)", TABLE),
        effort=2, room=4,
    ),
    *_family(
        "sorts",
        ("sort", "x.sort(dim=1, stable=True).values", RANKED),
        ("topk", "x.topk(4).values", RANKED),
        ("kthvalue", "x.kthvalue(3).values", RANKED),
        ("median", "x.median(1).values", RANKED),
        effort=12,
    ),
    *_family(
        "indexing",
        ("embedding", "F.embedding(i, x)", f"i: picks ~rows; {TABLE}"),
        ("embedding_bag", "F.embedding_bag(i, x, mode='sum')", f"i: picks 3 ~rows; {TABLE}"),
        ("index_select", "x.index_select(0, i)", f"{TABLE}; i: picks ~rows"),
        ("index", "x[i]", f"{TABLE}; i: picks ~rows"),
        ("gather", "x.gather(1, i)", f"{TABLE}; i: rows picks ~width"),
        ("scatter", "x.scatter(1, i, y)", f"{TABLE}; i: rows 1 ~width; y: rows 1"),
        ("scatter_add", "x.scatter_add(1, i, y)", f"{TABLE}; i: rows picks ~width; y: rows picks"),
        ("index_add", "x.index_add(0, i, y)", f"{TABLE}; i: picks ~rows; y: picks width"),
        ("index_put", "x.index_put((i,), y, accumulate=True)", f"{TABLE}; i: picks ~rows; y: picks width"),
        ("masked_fill", "x.masked_fill(mask, 2.0)", f"{TABLE}; mask: rows width ~mask"),
        ("masked_select", "x.masked_select(mask)", f"{TABLE}; mask: rows width ~mask"),
        ("where", "torch.where(mask, x, y)", f"{PAIR}; mask: rows 1 ~mask"),
        ("one_hot", "F.one_hot(i, len(w)) * w", "i: rows ~width; w: width"),
        ("arange", "torch.arange(len(x), device=x.device).remainder_(7).to(x.dtype) * x", "x: length"),
        ("cat", "torch.cat([x, y], 1)", PAIR),
        ("stack", "torch.stack([x, y])", PAIR),
        ("transpose", "x.t().contiguous()", TABLE),
        ("flip", "x.flip(0, 1)", TABLE),
        ("roll", "x.roll((1, 2), (0, 1))", TABLE),
        ("tril", "x.tril()", "x: batch rows width"),
        ("repeat_interleave", "x.repeat_interleave(2, 0)", TABLE),
        effort=2, room=2,
    ),
    *_family(
        "resizing",
        ("nearest", "F.interpolate(x, scale_factor=2)", IMAGES),
        ("linear1d", "F.interpolate(x, scale_factor=2, mode='linear')", SERIES),
        ("bilinear", "F.interpolate(x, scale_factor=2, mode='bilinear')", IMAGES),
        ("bilinear_antialias", "F.interpolate(x, scale_factor=0.5, mode='bilinear', antialias=True)", IMAGES),
        ("bicubic", "F.interpolate(x, scale_factor=2, mode='bicubic')", IMAGES),
        effort=4, room=2,
        # A GPU gives these a thread for each pixel, which loops over the batch. Small pictures would take minutes.
        own_axes=(("channels", Axis(2, 2)), ("height", Axis(4, 32)), ("length", Axis(8, 1024))),
    ),
    *_family(
        "resizing",
        ("nearest3d", "F.interpolate(x, scale_factor=2)", VOLUMES),
        ("trilinear", "F.interpolate(x, scale_factor=2, mode='trilinear')", VOLUMES),
        ("grid_sample", "F.grid_sample(x, grid, align_corners=True)", SAMPLED),
        ("pixel_shuffle", "F.pixel_shuffle(x, 2)", "x: batch 4*channels height width"),
        ("pad_constant", "F.pad(x, (1, 2, 2, 1))", IMAGES),
        ("pad_reflect", "F.pad(x, (1, 2, 2, 1), mode='reflect')", IMAGES),
        ("pad_replicate", "F.pad(x, (1, 2, 2, 1), mode='replicate')", IMAGES),
        effort=4, room=2,
    ),
    *_family(
        "recurrent",
        ("lstm", f"torch.lstm(x, (h, c), {_ONE_LAYER}", _recurrent(4, "hc")),
        ("gru", f"torch.gru(x, h, {_ONE_LAYER}", _recurrent(3, "h")),
        ("rnn", f"torch.rnn_tanh(x, h, {_ONE_LAYER}", _recurrent(1, "h")),
        ("lstm_cell", "torch.lstm_cell(x, (h, c), wi, wh, bi, bh)[0]", _recurrent(4, "hc", one_step=True)),
        ("gru_cell", "torch.gru_cell(x, h, wi, wh, bi, bh)", _recurrent(3, "h", one_step=True)),
        effort=16, room=4,
    ),
    *_family(
        "linear algebra",
        ("solve", "torch.linalg.solve(a, b)", SYSTEMS),
        ("inv", "torch.linalg.inv(a)", MATRICES),
        ("slogdet", "torch.linalg.slogdet(a)[1]", MATRICES),
        ("cholesky", f"torch.linalg.cholesky({SYMMETRIC})", MATRICES),
        ("solve_triangular", "torch.linalg.solve_triangular(a, b, upper=True)", SYSTEMS),
        ("qr", "torch.linalg.qr(a)[1].square()", MATRICES),
        ("eigvalsh", f"torch.linalg.eigvalsh({SYMMETRIC})", MATRICES),
        ("svdvals", "torch.linalg.svdvals(a)", MATRICES),
        effort=40, room=8, dtypes=DTYPES[:1],
    ),
    *_family(
        "linear algebra",
        ("rfft", "torch.view_as_real(torch.fft.rfft(x))", TABLE),
        effort=6, room=2, dtypes=DTYPES[:1],
    ),
    *_family(
        "losses",
        ("cross_entropy", "F.cross_entropy(x, i, reduction='none')", f"{TABLE}; i: rows ~width"),
        ("cross_entropy2d", "F.cross_entropy(x, i, reduction='none')", f"{IMAGES}; i: batch height width ~channels"),
        ("bce_with_logits", "F.binary_cross_entropy_with_logits(x, y, reduction='none')", f"{PAIR} ~share"),
        ("mse_loss", "F.mse_loss(x, y, reduction='none')", PAIR),
        ("smooth_l1_loss", "F.smooth_l1_loss(x, y, reduction='none')", PAIR),
        ("kl_div", "F.kl_div(x, y, reduction='none')", f"{PAIR} ~share"),
        ("cosine_similarity", "F.cosine_similarity(x, y)", PAIR),
        effort=3, room=2,
    ),
    *_family(
        "elementwise",
        ("add", "x + w", SCALED),
        ("mul", "x * y", PAIR),
        ("div", "x / y", f"{PAIR} ~positive"),
        ("addcmul", "torch.addcmul(x, y, w)", f"{PAIR}; w: width"),
        ("rsqrt", "x.rsqrt()", f"{TABLE} ~positive"),
        ("exp", "x.exp()", TABLE),
        ("relu", "F.relu(x)", TABLE),
        ("gelu", "F.gelu(x)", TABLE),
        ("silu", "F.silu(x)", TABLE),
        ("sigmoid", "x.sigmoid()", TABLE),
        ("tanh", "x.tanh()", TABLE),
        ("prelu", "F.prelu(x, w)", f"{IMAGES}; w: channels"),
        ("glu", "F.glu(x, 1)", "x: rows 2 width"),
        room=2,
    ),
]
# fmt: on
ALONG_FIRST_AXIS = {
    **{
        name: f"x.{name}(0)"
        for name in ["softmax", "log_softmax", "cumsum", "cumprod", "logcumsumexp", "sum", "amax", "prod", "logsumexp"]
    },
    **{name: f"x.{name}(0).values" for name in ("cummax", "min", "median")},
    **{name: f"x.{name}(0, unbiased=False)" for name in ("var", "std")},
    "normalize": "F.normalize(x, dim=0)",
    "vector_norm": "torch.linalg.vector_norm(x, dim=0)",
    "argmax": "x.gather(0, x.argmax(0, keepdim=True))",
    "sort": "x.sort(dim=0, stable=True).values",
    "topk": "x.topk(4, 0).values",
    "kthvalue": "x.kthvalue(3, 0).values",
    "rfft": "torch.view_as_real(torch.fft.rfft(x, dim=0))",
    "cosine_similarity": "F.cosine_similarity(x, y, 0)",
}
# At 2^31 elements, one call of these takes an H100 from 2 to 16 seconds.
SLOW_ON_A_GPU = ("softmax_columns", "cumsum_columns", "bicubic", "trilinear")
BY_NAME = {operator.name: operator for operator in OPERATORS}
FAMILIES = list(dict.fromkeys(operator.family for operator in OPERATORS))
