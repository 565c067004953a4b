"""Spells an instruction of GCN, CDNA or RDNA 2 as one or more of RDNA3's, whose names the emulator goes by.

The instructions are listed in https://llvm.org/docs/AMDGPU/AMDGPUAsmGFX8.html and AMDGPUAsmGFX9.html.
"""

import re
from dataclasses import replace

from casebook.emulator.cards import Family
from casebook.emulator.operands import NotKnown, Parsed

_SIZES = {"byte": "b8", "ubyte": "u8", "sbyte": "i8", "short": "b16", "ushort": "u16", "sshort": "i16", "dword": "b32"}
_SIZES |= {f"dwordx{words}": f"b{32 * words}" for words in (2, 3, 4, 8, 16)}
_RENAMED = [
    (r"(_e32|_e64)$", ""),
    (r"^s_(and|or)n2_", r"s_\1_not1_"),
    (r"^s_(and|or)n1_", r"s_\1_not0_"),
    (r"^s_ff1_", "s_ctz_"),
    (r"^s_flbit_i32_b", "s_clz_i32_u"),
    (r"^s_flbit_i32_i64", "s_cls_i32_i64"),
    (r"^([sv])_(flbit|ffbh)_i32$", r"\1_cls_i32"),
    (r"^v_ffbh_u32", "v_clz_i32_u32"),
    (r"^v_ffbl_b32", "v_ctz_i32_b32"),
    (r"^v_cvt_flr_", "v_cvt_floor_"),
    (r"^v_cvt_rpi_", "v_cvt_nearest_"),
    (r"^v_cvt_pkrtz_", "v_cvt_pk_rtz_"),
    (r"^v_(mul|fma|fmac)_legacy_f32", r"v_\1_dx9_zero_f32"),
    (r"^v_accvgpr_(read|write|mov)_", "v_mov_"),
    (r"^v_dot2c_(f32_b?f16)", r"v_dot2acc_\1"),
    (r"^v_dot(\d)c_", r"v_dot\1acc_"),
    (r"^(v_cmpx?)_tru_", r"\1_t_"),
    (r"^v_(add)c_(co_)?|^v_(sub)b(rev)?_(co_)?", r"v_\1\3\4_co_ci_"),
    (r"^v_(add|sub|subrev)_([iu](16|32))", r"v_\1_nc_\2"),
    (r"^ds_read", "ds_load"),
    (r"^ds_write", "ds_store"),
    (r"^ds_wrxchg", "ds_storexchg"),
    (r"^(ds_load|ds_store)2st64", r"\1_2addr_stride64"),
    (r"^(ds_load|ds_store)2", r"\1_2addr"),
]
_SIZED = re.compile(rf"(\w+_(?:load|store))_({'|'.join(_SIZES)})(_d16(?:_hi)?)?")
_ATOMIC = re.compile(r"((?:buffer|flat|global)_atomic)_([su]?(?=min|max))?([a-z]+)(_x2)?")
_HALF_RESULT = re.compile(
    r"v_(?!cmp|pk_|pack|dot|sad|cvt|mfma|bitop3|mad_[iu]32|fma_mix|mad_mix)\w+_[fiub]16|v_cvt_[fiu]16_\w+"
)
# On gfx9 these keep the other half of their result's register. The rest clear it, as all do on gfx8:
# zeroesHigh16BitsOfDest in LLVM's GCNSubtarget.cpp.
_KEEPS_OTHER_HALF = re.compile(r"v_(mad|fma|div_fixup|min3|max3|med3)_[fiu]16|v_(add|sub)_nc_i16")
_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{n}": (8 * n, 8) for n in range(4)}
_WRAPPED = re.compile(r"(-?\|?|neg\(|sext\()([^|()]+)(\|?\)?)")


def respelled(parsed: Parsed, family: Family) -> list[Parsed]:
    name, operands, modifiers = parsed.name, list(parsed.operands), parsed.modifiers
    name, form = re.fullmatch(r"(.+?)(_sdwa|_dpp)?", name).groups("")  # type: ignore[union-attr]
    form = "_sdwa" if "src0_sel" in modifiers else form  # gfx8's comparisons are printed without it
    if family.is_gcn3:  # there, every sum has a carry
        name = re.sub(r"^v_(add|sub|subrev)_u32", r"v_\1_co_u32", name)
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    if not name.startswith("v_"):
        access = _memory(Parsed(name, operands, modifiers))
        return [access, *(_other_half_cleared(access) if family.is_gcn else [])]
    clears = family.is_gcn and bool(_HALF_RESULT.fullmatch(name))
    clears &= family.is_gcn3 or not _KEEPS_OTHER_HALF.fullmatch(name)
    if re.fullmatch(r"v_cvt_(pk_)?(f32_(fp|bf)8|(sr_)?(fp|bf)8_f32)", name):
        name, form = _choosing_bytes(name, operands, modifiers), ""
        name = re.sub(r"(fp|bf)8", r"\g<0>_fnuz", name) if family.fp8_has_no_minus_zero else name
    if name.startswith("v_cmpx") and not family.is_gcn:
        operands.insert(0, "exec")  # which alone it writes
    if unfused := re.fullmatch(r"v_ma(?:c|dak|dmk)(_f16|_f32)", name):
        name, operands = f"v_mad{unfused[1]}", [*operands, operands[0]][:4]
    name = re.sub(r"_legacy(_[fiu]16)$", r"\1", name)  # gfx9's name for gfx8's form, which differs only in that
    if form == "_sdwa":
        return _on_fields(Parsed(name, operands, modifiers), clears)
    if form and name.startswith("v_cmpx"):
        raise NotKnown
    return _plain(Parsed(name + form, operands, modifiers), clears)


def _choosing_bytes(name: str, operands: list[str], modifiers: dict[str, str]) -> str:
    """Says which part of a register holds 8-bit floats, in RDNA 4's way."""
    field = modifiers.pop("src0_sel", "DWORD")
    if "_sr_" in name:
        *_, low, high = re.findall(r"\d", modifiers.pop("op_sel", "0,0"))
        modifiers["byte_sel"] = str(int(low) + 2 * int(high))
    elif name.startswith("v_cvt_f32"):
        modifiers["byte_sel"] = str(_FIELDS[field][0] // 8)
    elif field == "WORD_1":
        modifiers["op_sel"] = "[1,0]"
    return name


def _memory(parsed: Parsed) -> Parsed:
    if "_load_lds_" in parsed.name:
        parsed = replace(parsed, name=parsed.name.replace("_lds", ""))
        parsed.modifiers["lds"] = "1"
    if real := re.fullmatch(r"(\w+_atomic)_f(min|max|cmpswap)(_x2)?", parsed.name):
        return replace(parsed, name=f"{real[1]}_{real[2]}_f{64 if real[3] else 32}")
    if sized := _SIZED.fullmatch(parsed.name):
        return replace(parsed, name=f"{sized[1]}{sized[3] or ''}_{_SIZES[sized[2]]}")
    if atomic := _ATOMIC.fullmatch(parsed.name):
        space, sign, verb, wide = atomic.groups()
        return replace(parsed, name=f"{space}_{verb}_{'i' if sign == 's' else 'u'}{64 if wide else 32}")
    if parsed.name.startswith("ds_cmpst_"):  # it takes the expected value first, and ds_cmpstore the new one
        *place, expected, new = parsed.operands
        return Parsed(parsed.name.replace("cmpst", "cmpstore"), [*place, new, expected], parsed.modifiers)
    return parsed


def _other_half_cleared(access: Parsed) -> list[Parsed]:
    """Have a load into half a register clear the other half, as it does with ECC. Tensile counts on that on gfx906.

    See d16PreservesUnusedBits in LLVM's GCNSubtarget.h, and HasEccHalf in Tensile.
    """
    if "_load" not in access.name or "_d16" not in access.name:
        return []
    result = access.operands[0]
    return [_made("v_and_b32", result, "0xffff0000" if "_d16_hi" in access.name else "0xffff", result)]


def _plain(parsed: Parsed, clears: bool) -> list[Parsed]:
    if parsed.name.startswith("v_cmpx") and parsed.operands[0] != "exec":  # it writes its result as well as EXEC
        return [parsed, _made("s_mov_b64", parsed.operands[0], "exec")]
    if clears:
        parsed.modifiers["clears_high_half"] = "1"
    return [parsed]


def _on_fields(parsed: Parsed, clears: bool) -> list[Parsed]:
    """Sub-dword addressing: each source, and the result, may be a byte or a half of its register."""
    operands, before = list(parsed.operands), []
    first = 2 if "_co_" in parsed.name else 1
    for place in range(2):
        start, width = _FIELDS[parsed.modifiers.pop(f"src{place}_sel", "DWORD")]
        if first + place < len(operands) and (wrapped := _WRAPPED.fullmatch(operands[first + place])):
            opening, source, closing = wrapped.groups()
            signed = opening == "sext("
            if width < 32:
                if not re.fullmatch(r"[sv]\d+|vcc_\w+|\d+", source):  # which bits a constant has there is not known
                    raise NotKnown
                field = f"spare_field{place}"
                before.append(_made(f"v_bfe_{'i' if signed else 'u'}32", field, source, str(start), str(width)))
                source = field
            operands[first + place] = source if signed else opening + source + closing
    start, width = _FIELDS[parsed.modifiers.pop("dst_sel", "DWORD")]
    unused = parsed.modifiers.pop("dst_unused", "UNUSED_PAD")
    if width == 32:
        return [*before, *_plain(replace(parsed, operands=operands), clears)]
    result, operands[0] = operands[0], "spare_result"
    kept = result if unused == "UNUSED_PRESERVE" else "0"
    after = [_made("v_lshlrev_b32", "spare_result", str(32 - width), "spare_result")]
    after += [_made("v_ashrrev_i32", "spare_result", str(32 - width - start), "spare_result")]
    written = 2**32 - 2**start if unused == "UNUSED_SEXT" else 2**width - 1 << start
    after += [_made("v_bfi_b32", result, hex(written), "spare_result", kept)]
    return [*before, *_plain(replace(parsed, operands=operands), False), *after]


def _made(name: str, *operands: str) -> Parsed:
    return Parsed(name, list(operands), {})
