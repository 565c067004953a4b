"""The steps of vector instructions. Packed, paired and lane-crossing forms are spelled out in simpler ones."""

import re

from casebook.emulator.operands import (
    ABSOLUTE,
    CLEARS_HIGH_HALF,
    EXEC,
    FORMATS,
    FROM_HALF,
    HIGH_HALF,
    NEGATE,
    SPARE,
    SPARE_PERMUTED,
    SPARE_SCALAR,
    VCC,
    NotKnown,
    Parsed,
    Step,
    encode,
    is_inline_constant,
    register_of,
    step_of,
    with_register,
)

# A comparison is the set of orders in which it holds: less, equal, greater and unordered.
_POSITIVE = {"f": 0, "lt": 1, "eq": 2, "le": 3, "gt": 4, "lg": 5, "ge": 6, "o": 7}
ORDERS = _POSITIVE | {f"n{name}": 15 - orders for name, orders in _POSITIVE.items()} | {"ne": 5, "u": 8, "t": 15}

_CLAMP, _SCALES = 1, {("mul", 2): 2, ("mul", 4): 4, ("div", 2): 8}
_LEFT_SIGNED, _RIGHT_SIGNED, _SUM_SIGNED = 1 << 4, 1 << 5, 1 << 6
_FETCH_INACTIVE, _ZERO_IF_UNBOUND, _ROTATES_WAVE, _BROADCASTS = 1 << 8, 1 << 9, 1 << 10, 1 << 11
_MATRIX = re.compile(r"v_wmma_(\w+?)_16x16x(\d\d)_([a-z]+\d+)(?:_(\w+))?")
_INTEGER_DOT = re.compile(r"(v_dot\d)_([iu])32_(iu|i|u)\d+")
_RELATIVE_MOVE = re.compile(r"v_movrel(s?)(d?)_b32")
_SPELLINGS = [
    (r"(_e32|_e64)?(_dpp)?$", ""),
    (r"^v_dual_", "v_"),
    (r"_num_|_iflag_|_pseudo_", "_"),
    (r"_co_ci_", "_co_"),
    (r"^v_mad_co_", "v_mad_"),
    (r"^v_fma(ak|mk)_", "v_fma_"),
    (r"^v_(pk_(add|sub))_([iu]16)", r"v_\1_nc_\3"),
]
_ACCUMULATING = re.compile(r"(v_fma|v_pk_fma)c((?:_dx9_zero)?_f\d\d)|(v_dot\d)acc(_f32_b?f16|_i32_i\d+)")
_WITH_CARRY_OUT = re.compile(r"v_(add_co|sub_co|subrev_co|mad_[iu]64|div_scale)_")
_SATURATING = re.compile(r"v_(add|sub|subrev)_(nc|co)_|v_mad_[iu]16")
_REAL_RESULT = re.compile(r"v_(?!cvt|frexp_exp|pack)\w+_f\d\d|v_cvt_f\d\d_\w+|v_dot2_f32_bf16")


def vector_steps(parsed: Parsed, rdna4: bool, lanes: int) -> list[Step]:
    name = parsed.name
    for pattern, replacement in _SPELLINGS:
        name = re.sub(pattern, replacement, name, count=1)
    operands = [encode(text) for text in parsed.operands]
    # Cards and LLVM differ on whether these fill both halves: https://github.com/llvm/llvm-project/issues/94116, and
    # https://github.com/llvm/llvm-project/pull/72709. The text cannot tell such a constant from a literal either.
    if re.match(r"v_pk_fmac|v_dot2(acc)?_b?f|v_dot2acc_i", name) and any(map(is_inline_constant, operands[1:3])):
        raise NotKnown
    if accumulating := _ACCUMULATING.fullmatch(name):
        name, operands = "".join(filter(None, accumulating.groups())), [*operands, operands[0]]
    if parsed.flag("clears_high_half"):  # from gcn.py
        operands[0] |= CLEARS_HIGH_HALF
    if name.startswith("v_cmpx"):
        operands = [EXEC, *operands[-2:]]
    if not parsed.name.endswith("_dpp"):
        return _plain_steps(name, operands, parsed, rdna4, lanes)
    if name.startswith("v_cmpx"):
        raise NotKnown
    first = 2 if _WITH_CARRY_OUT.match(name) else 1
    gathers = [gather := _gather_step(parsed, register_of(operands[first]))]
    if ":" in parsed.operands[first]:  # a pair of registers. The first gather may narrow EXEC, so that is put back
        gathers = [gather._replace(d=gather.d + 1, a=gather.a + 1), Step(f"s_mov_b{lanes}", EXEC, SPARE_SCALAR), gather]
    operands[first] = with_register(operands[first], SPARE_PERMUTED)
    return _keeping_exec([*gathers, *_plain_steps(name, operands, parsed, rdna4, lanes)], lanes)


def dual_steps(first: Parsed, second: Parsed) -> list[Step]:
    """The steps of two instructions that read all their sources before either writes."""
    (early,), (late,) = (vector_steps(parsed, False, 32) for parsed in (first, second))
    sources = late.a, late.b, late.c
    if early.d not in map(register_of, sources):
        return [early, late]
    a, b, c = (with_register(source, SPARE) if register_of(source) == early.d else source for source in sources)
    return [Step("copy_all_lanes", SPARE, early.d), early, late._replace(a=a, b=b, c=c)]


def _plain_steps(name: str, operands: list[int], parsed: Parsed, rdna4: bool, lanes: int) -> list[Step]:
    if name.startswith("v_wmma"):
        return [_matrix_step(name, operands, parsed, rdna4)]
    if dot := _INTEGER_DOT.fullmatch(name):
        left, right, *_ = _signed_sources(parsed) if dot[3] == "iu" else [dot[3] == "i"] * 2
        signs = _LEFT_SIGNED * left | _RIGHT_SIGNED * right | _SUM_SIGNED * (dot[2] == "i")
        return [step_of(dot[1], operands, m=signs | _CLAMP * parsed.flag("clamp"))]
    if relative := _RELATIVE_MOVE.fullmatch(name):
        return [step_of("v_move_relative", [*operands, *(0xFFFFFFFF * bool(side) for side in relative.groups())])]
    if re.fullmatch(r"v_cvt_(f32_(fp|bf)8\w*|sr_\w+)", name):
        return [step_of(name, operands, e=parsed.number("byte_sel") % 4)]
    if name.startswith("v_dot2_f32"):
        _negate_dot_sources(operands, parsed)
    if name.startswith("v_pk_"):
        return _packed_steps(name.replace("_pk_", "_"), operands, parsed)
    if name.startswith("v_fma_mix"):
        return [_mixed_step(name, operands, parsed)]
    if name.startswith("v_permlane"):
        fetch_inactive, zero, *_ = parsed.numbers("op_sel")
        return [step_of(name, operands, m=fetch_inactive * _FETCH_INACTIVE | zero * _ZERO_IF_UNBOUND)]
    if name.startswith("v_swap_b"):
        one, other, move = *operands, name.replace("swap", "mov")
        return [Step(move, SPARE, one), Step(move, one, other), Step(move, other, SPARE)]
    if name.startswith("v_s_"):  # on scalars, whichever lanes are active
        compute = Step(name.replace("v_s_", "v_"), SPARE, operands[1], m=_output_modifiers(name, parsed))
        steps = [Step("s_mov_b64", EXEC, 1), Step("v_mov_b32", SPARE, 0), compute]
        return [*_keeping_exec(steps, 64), Step("v_readlane_b32", operands[0], SPARE, 0)]
    if "op_sel" in parsed.modifiers and not name.startswith("v_dot2_f32"):
        *high_sources, high_result = map(int, re.findall(r"\d", parsed.modifiers.pop("op_sel")))
        for place, high in enumerate([high_result, *high_sources]):
            operands[place] |= HIGH_HALF * high
    if comparison := re.fullmatch(r"v_cmpx?_([a-z]+)_(\w+)", name):
        if comparison[1] == "class":
            return [step_of(f"v_cmp_class_{comparison[2]}", operands)]
        return [step_of(f"v_cmp_{comparison[2]}", operands, m=ORDERS[comparison[1]])]
    carry_out = operands.pop(1) if _WITH_CARRY_OUT.match(name) else 0
    if name == "v_cndmask_b32" and len(operands) == 3:
        operands.append(VCC)
    modifiers = _output_modifiers(name, parsed)
    if "subrev" in name:
        name, operands[1:3] = name.replace("subrev", "sub"), operands[2:0:-1]
    return [step_of(name, operands, carry_out, modifiers)]


def _output_modifiers(name: str, parsed: Parsed) -> int:
    if _REAL_RESULT.fullmatch(name):
        scales = [_SCALES[how, parsed.number(how)] for how in ("mul", "div") if how in parsed.modifiers]
        return _CLAMP * parsed.flag("clamp") | sum(scales)
    return _CLAMP * parsed.flag("clamp") if _SATURATING.match(name) else 0


def _packed_steps(name: str, operands: list[int], parsed: Parsed) -> list[Step]:
    modifiers, steps = _output_modifiers(name, parsed), []
    halves = [(0, parsed.numbers("op_sel"), parsed.numbers("neg_lo"))]
    halves += [(HIGH_HALF, parsed.numbers("op_sel_hi", 1), parsed.numbers("neg_hi"))]
    for half, high, negated in halves:
        sources = [source | HIGH_HALF * high[n] | NEGATE * negated[n] for n, source in enumerate(operands[1:])]
        steps.append(step_of(name, [SPARE | half, *sources], m=modifiers))
    return [*steps, Step("v_mov_b32", operands[0], SPARE)]


def _mixed_step(name: str, operands: list[int], parsed: Parsed) -> Step:
    high, is_half = parsed.numbers("op_sel"), parsed.numbers("op_sel_hi")
    sources = [source | (FROM_HALF | HIGH_HALF * high[n]) * is_half[n] for n, source in enumerate(operands[1:])]
    result = operands[0] | HIGH_HALF * ("mixhi" in name)
    return step_of(re.sub("mix(lo|hi)", "mix", name), [result, *sources], m=_CLAMP * parsed.flag("clamp"))


def _signed_sources(parsed: Parsed) -> list[int]:
    """Whether each factor of an integer product is signed. The bits that negate real numbers say so."""
    return parsed.numbers("neg_lo")[:2]  # Tensile sets the third too, for the sum, which is always signed


def _negate_dot_sources(operands: list[int], parsed: Parsed) -> None:
    low, high = parsed.numbers("neg_lo"), parsed.numbers("neg_hi")
    if low[:2] != high[:2] or high[2]:
        raise NotKnown
    for place in range(3):
        operands[1 + place] |= NEGATE * low[place]


def _matrix_step(name: str, operands: list[int], parsed: Parsed, rdna4: bool) -> Step:
    form = _MATRIX.fullmatch(name)
    if not form:
        raise NotKnown
    sums, terms, factors = form[1], int(form[2]), [form[3], form[4] or form[3]]
    result, left, right, before = operands
    saturates, negated = False, [0, 0]
    if sums == "i32":
        factors = ["ui"[signed] + form[3][2:] for signed in _signed_sources(parsed)]
        saturates = parsed.flag("clamp")
    else:
        low, high = parsed.numbers("neg_lo"), parsed.numbers("neg_hi")
        negated = [low[side] | high[side] << 1 for side in range(2)]
        before |= NEGATE * low[2] | ABSOLUTE * high[2]
    half = HIGH_HALF * parsed.numbers("op_sel")[2] if sums.endswith("16") and not rdna4 else 0
    parsed.modifiers.pop("op_sel_hi", None)  # unused, and MIOpen's kernels leave it as they like
    product = bytes([*map(FORMATS.index, (*factors, sums)), terms, rdna4, saturates, *negated])
    return Step("v_wmma", result | half, left, right, before | half, m=int.from_bytes(product, "little"))


def _keeping_exec(steps: list[Step], lanes: int) -> list[Step]:
    move = f"s_mov_b{lanes}"
    return [Step(move, SPARE_SCALAR, EXEC), *steps, Step(move, EXEC, SPARE_SCALAR)]


def _gather_step(parsed: Parsed, source: int) -> Step:
    choices, with_source, flags = _wave_sources(parsed)
    rows, banks = parsed.number("row_mask", 15), parsed.number("bank_mask", 15)
    written = sum(1 << lane for lane in range(64) if rows >> lane // 16 & banks >> lane // 4 % 4 & 1)
    flags |= _FETCH_INACTIVE * parsed.flag("fi") | _ZERO_IF_UNBOUND * parsed.flag("bound_ctrl")
    return Step("gather_rows", SPARE_PERMUTED, source, choices, with_source, written, flags)


def _wave_sources(parsed: Parsed) -> tuple[int, int, int]:
    """What gather_rows takes: where the lanes read, which of them have a source, and how to read the first."""
    every = 2**64 - 1
    if "row_bcast" in parsed.modifiers:
        return parsed.number("row_bcast") + 1, every, _BROADCASTS
    whole_wave = {
        "wave_shl": (1, every >> 1),
        "wave_rol": (1, every),
        "wave_shr": (63, every - 1),
        "wave_ror": (63, every),
    }
    for name, (distance, with_source) in whole_wave.items():
        if parsed.flag(name):
            return distance, with_source, _ROTATES_WAVE
    row = _row_sources(parsed)
    choices = sum(lane % 16 << 4 * place for place, lane in enumerate(row))
    return choices, sum(1 << lane for lane in range(64) if 0 <= row[lane % 16] < 16), 0


def _row_sources(parsed: Parsed) -> list[int]:
    """The lane that each lane of a row of 16 reads. It may lie outside the row."""
    lanes = range(16)
    for name, size in (("quad_perm", 4), ("dpp8", 8)):
        if name in parsed.modifiers:
            if name == "dpp8":
                parsed.modifiers["bound_ctrl"] = "1"
            pattern = parsed.numbers(name)
            return [lane - lane % size + pattern[lane % size] for lane in lanes]
    name = next((name for name in parsed.modifiers if name.startswith("row_") and name != "row_mask"), "")
    amount = parsed.number(name)
    return {
        "row_shl": [lane + amount for lane in lanes],
        "row_shr": [lane - amount for lane in lanes],
        "row_ror": [(lane - amount) % 16 for lane in lanes],
        "row_mirror": [lane ^ 15 for lane in lanes],
        "row_half_mirror": [lane ^ 7 for lane in lanes],
        **dict.fromkeys(("row_share", "row_newbcast"), [amount] * 16),
        "row_xmask": [lane ^ amount for lane in lanes],
    }[name]
