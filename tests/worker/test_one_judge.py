"""A chapter, a hunt and the survey give one verdict on the same call, with and without a planted fault."""

import pytest
import torch

from casebook.worker.operators import check_operator
from casebook.worker.oracle import judge_product
from casebook.worker.oracle.call import Call
from casebook.worker.oracle.clean_process import judge_cleanly
from casebook.worker.survey.checking import check_call
from casebook.worker.torch_internals import DispatchMode

ROWS, INNER, COLUMNS, EDGE = 300, 16, 8, 256
DAMAGES = {
    "none": (lambda output: None, True),
    "one last bit": (lambda output: output[EDGE:].mul_(1 + torch.finfo(output.dtype).eps / 2), True),
    "rows left at zero": (lambda output: output[EDGE:].zero_(), False),
    "a fifth too large": (lambda output: output[EDGE:].mul_(1.2), False),
    "one NaN": (lambda output: output[EDGE, 3].fill_(float("nan")), False),
}


class Planted(DispatchMode):
    def __init__(self, damage):
        super().__init__()
        self.damage = damage

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.mm.default and len(output) > EDGE and output.dtype != torch.float64:
            self.damage(output)
        return output


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("damage", "ok"), DAMAGES.values(), ids=DAMAGES)
def test_one_fault_gets_one_verdict(damage, ok, dtype):
    torch.manual_seed(0)
    a, b = (torch.randn(shape).to(getattr(torch, dtype)) for shape in [(ROWS, INNER), (INNER, COLUMNS)])
    sizes = {"rows": ROWS, "inner": INNER, "columns": COLUMNS}
    with Planted(damage):
        product = judge_product(a @ b, a, b)
        chapter = check_operator("aten.mm.default", lambda: ([a, b], {}))
        hunt = judge_cleanly(Call("aten.mm.default", [a, b], {}), {"result": a @ b})
        survey = check_call("a @ b", "a: rows inner; b: inner columns", sizes, "rows", dtype)
    assert [it["ok"] for it in (product, chapter, hunt, survey)] == [ok] * 4
    assert [it["worst_ratio"] <= 1 for it in (product, chapter, hunt, survey)] == [ok] * 4
    if not ok:
        assert product["first_wrong_row"] == survey["place"][0] == EDGE
        assert min(place[0] for it in (chapter, hunt) for place, *_ in it["spots"]) >= EDGE
    assert chapter["kind"] == hunt["kind"]
    assert (hunt["kind"] == "right") == (survey["kind"] == "right") == ok
