"""The steps of the instructions that only Instinct cards have.

They are listed in https://llvm.org/docs/AMDGPU/AMDGPUAsmGFX90a.html, AMDGPUAsmGFX940.html and AMDGPUAsmGFX950.html.
"""

import re
from collections.abc import Callable

from casebook.emulator.cards import Family
from casebook.emulator.operands import (
    FORMATS,
    HIGH_HALF,
    NEGATE,
    SPARE,
    SPARE_SOURCE,
    NotKnown,
    Parsed,
    Step,
    encode,
    is_inline_constant,
    is_register,
    step_of,
)

_MATRIX = re.compile(r"v_mfma_[fi]\d\d_(\d+)x\d+x(\d+)_?(?:\d+b_)?(f8f6f4|[a-z]+\d+)(?:_1k|_(\w+))?")
_BITS = {"f64": 64, "f32": 32, "xf32": 32, "f16": 16, "bf16": 16}  # the others have 8
_CLAMP = 1


def instinct_steps(parsed: Parsed, family: Family) -> list[Step]:
    """The steps of an instruction that only Instinct cards have. None for any other."""
    for pattern, make in _MAKERS:
        if found := re.fullmatch(pattern, parsed.name):
            return make(found, parsed, family)
    return []


def _matrix(form: re.Match[str], parsed: Parsed, family: Family) -> list[Step]:
    result, left, right, before = map(encode, parsed.operands)
    size, terms, formats = int(form[1]), int(form[2]), [form[3], form[4] or form[3]]
    sharing, shared, right_lanes = (parsed.number(name) for name in ("cbsz", "abid", "blgp"))
    if form[3] == "f8f6f4":  # these two fields give the formats, of which the narrower ones are not known
        formats, sharing, right_lanes = [("fp8", "bf8")[choice] for choice in (sharing, right_lanes)], 0, 0
    if form[3] == "f64":
        negated, sharing, right_lanes = parsed.numbers("neg"), 0, 0
        left, right, before = (source | NEGATE * negated[n] for n, source in enumerate((left, right, before)))
    if family.fp8_has_no_minus_zero:
        formats = [f"{name}_fnuz" if name in ("fp8", "bf8") else name for name in formats]
    first, *last = map(int, re.findall(r"\d+", parsed.operands[1]))
    in_a_lane = (max([first, *last]) - first + 1) * 32 // _BITS.get(formats[0], 8)
    count = in_a_lane * 64 // (size * terms)
    if not count or 2**sharing > count or shared >= 2**sharing:
        raise NotKnown
    blocks = bytes([*map(FORMATS.index, formats), size, count, in_a_lane, sharing, shared, right_lanes])
    return [Step("v_mfma", result, left, right, before, m=int.from_bytes(blocks, "little"))]


def _word(operand: int, upper: int) -> int:
    """One word of a source that is a pair of registers."""
    if upper and is_inline_constant(operand):
        raise NotKnown
    return operand + upper * is_register(operand)


def _pairs(form: re.Match[str], parsed: Parsed, family: Family) -> list[Step]:
    """The steps of two fp32 operations at once. Both read their sources before either writes."""
    result, *sources = map(encode, parsed.operands)
    low, high, clamp = parsed.numbers("op_sel"), parsed.numbers("op_sel_hi", 1), _CLAMP * parsed.flag("clamp")
    if form[1] == "mov_b32":
        first, second = ([_word(source, low[n])] for n, source in enumerate(sources))
    else:
        first, second = (
            [_word(source, upper[n]) | NEGATE * negated[n] for n, source in enumerate(sources)]
            for upper, negated in ((low, parsed.numbers("neg_lo")), (high, parsed.numbers("neg_hi")))
        )
    name = f"v_{form[1]}"
    if all(source & ~NEGATE != result for source in second):
        return [step_of(name, [result, *first], m=clamp), step_of(name, [result + 1, *second], m=clamp)]
    steps = [step_of(name, [SPARE, *first], m=clamp), step_of(name, [result + 1, *second], m=clamp)]
    return [*steps, Step("v_mov_b32", result, SPARE)]


def _three_bits(form: re.Match[str], parsed: Parsed, family: Family) -> list[Step]:
    *high_sources, high_result = parsed.numbers("op_sel")[:4]
    halves = zip(map(encode, parsed.operands), (high_result, *high_sources), strict=True)
    return [step_of(form[0], [operand | HIGH_HALF * high for operand, high in halves], e=parsed.number("bitop3"))]


def _swapped_rows(form: re.Match[str], parsed: Parsed, family: Family) -> list[Step]:
    parsed.modifiers.clear()  # they concern idle lanes
    one, other = map(encode, parsed.operands)
    return [Step("swap_rows", one, other, e=other, m=int(form[1]))]


def _from_scaled(form: re.Match[str], parsed: Parsed, family: Family) -> list[Step]:
    """8-bit floats to wider ones, times the power of two in a scale."""
    (result, source, scale), (low, high, *_) = map(encode, parsed.operands), parsed.numbers("op_sel")
    is_pair, wide, narrow = form.groups()
    places = (2 * low, 2 * low + 1) if is_pair else (low + 2 * high,)
    if not is_pair and wide != "f32":
        raise NotKnown
    steps = []
    for spare, byte in enumerate(places, SPARE_SOURCE):
        steps += [Step(f"v_cvt_f32_{narrow}", spare, source, e=byte), Step("times_scale", spare, spare, scale)]
    if wide != "f32":
        return [*steps, Step(f"v_cvt_pk_{wide}_f32", result, SPARE_SOURCE, SPARE_SOURCE + 1)]
    return [*steps, *(Step("v_mov_b32", result + n, SPARE_SOURCE + n) for n in range(len(places)))]


def _to_scaled(form: re.Match[str], parsed: Parsed, family: Family) -> list[Step]:
    """A pair of numbers, over the power of two in a scale, to 8-bit floats in half a register."""
    (result, *sources, scale), (narrow, wide) = map(encode, parsed.operands), form.groups()
    result |= HIGH_HALF * parsed.numbers("op_sel")[len(sources) + 1]
    spares, steps = (SPARE_SOURCE, SPARE_SOURCE + 1), []
    for n, spare in enumerate(spares):
        if wide != "f32":
            steps.append(Step(f"v_cvt_f32_{wide}", spare, sources[0] | HIGH_HALF * n))
        steps.append(Step("over_scale", spare, sources[n] if wide == "f32" else spare, scale))
    return [*steps, Step(f"v_cvt_pk_{narrow}_f32", result, *spares)]


_MAKERS: list[tuple[re.Pattern[str] | str, Callable[[re.Match[str], Parsed, Family], list[Step]]]] = [
    (_MATRIX, _matrix),
    (r"v_pk_((?:fma|mul|add)_f32|mov_b32)", _pairs),
    (r"v_bitop3_b\d\d", _three_bits),
    (r"v_permlane(16|32)_swap_b32", _swapped_rows),
    (r"v_cvt_scalef32_(pk_)?(f32|f16|bf16)_(fp8|bf8)", _from_scaled),
    (r"v_cvt_scalef32_pk_(fp8|bf8)_(f32|f16|bf16)", _to_scaled),
]
