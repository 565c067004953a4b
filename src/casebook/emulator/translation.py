"""Turns machine code into steps: calls of the functions in native/instructions.h.

It knows instructions, and nothing of the kernel that they belong to. What it does not know becomes a step that stops
the launch, and only if it is reached.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from casebook.emulator.cards import Family
from casebook.emulator.disassembly import Instruction
from casebook.emulator.gcn import respelled
from casebook.emulator.instinct_steps import instinct_steps
from casebook.emulator.memory_steps import is_memory, memory_steps
from casebook.emulator.operands import (
    EXEC,
    LITERAL,
    MODE,
    PRIVATE_APERTURE,
    SHARED_APERTURE,
    SPARE_SCALAR,
    VCC,
    NotKnown,
    Parsed,
    Step,
    encode,
    parse,
    step_of,
)
from casebook.emulator.vector_steps import ORDERS, dual_steps, vector_steps

_LONGEST_BLOCK = 400  # the compiler's time grows faster than a function's length
# Waits, hints and cache control. Here every instruction is complete before the next starts.
_IDLE = re.compile(
    r"s_(wait|nop|setprio|delay_alu|clause|sleep|denorm_mode|(set_)?inst_prefetch|prefetch|[di]cache_inv|gl1_inv)"
    r"|s_version|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)|s_barrier_signal -1|s_round_mode 0x0|v_nop"
    r"|buffer_gl\d_inv|buffer_(wbinvl1|wbl2|inv)|global_(inv|wb)|s_dcache_wb|s_wakeup|s_(inc|dec)perflevel|s_ttracedata|ds_nop"
    r"|s_setreg_b32 hwreg\(HW_REG_FLAT_SCR_"  # a flat address finds the lane's scratch memory without it
    # It leaves the waits between instructions to the kernel: https://github.com/llvm/llvm-project/pull/170319
    r"|s_setreg_imm32_b32 hwreg\(HW_REG_WAVE_SCHED_MODE, 0, 2\)"
)
_ENDS_BLOCK = re.compile(r"s_(c?branch|setpc|barrier|endpgm|trap)|lacking")
_CYCLES_A_MICROSECOND, _TICKS_A_MICROSECOND = 2400, 100  # the clock rate and the wall clock rate that HIP reports
_CLOCK_READS = {
    "s_memtime": _CYCLES_A_MICROSECOND,
    "s_memrealtime": _TICKS_A_MICROSECOND,
    "sendmsg(MSG_RTN_GET_REALTIME)": _TICKS_A_MICROSECOND,
}
_MODE_NAMES = ("HW_REG_MODE", "HW_REG_WAVE_MODE")
_REGISTER_VALUES = {
    **dict.fromkeys(_MODE_NAMES, MODE),
    **dict.fromkeys(("HW_REG_SHADER_CYCLES", "HW_REG_SHADER_CYCLES_LO"), SPARE_SCALAR),
    "HW_REG_SHADER_CYCLES_HI": SPARE_SCALAR + 1,
    # The top 16 bits of each aperture. Up to LLVM 15, getSegmentAperture in SIISelLowering.cpp reads them here.
    "HW_REG_SH_MEM_BASES": LITERAL | SHARED_APERTURE | PRIVATE_APERTURE >> 16,
}
# Operands that no register holds. Each is put into a spare one before the instruction that names it.
_WORKED_OUT = {
    "src_vccz": Step("is_empty", encode("src_vccz"), VCC),
    "src_execz": Step("is_empty", encode("src_execz"), EXEC),
    "src_lds_direct": Step("read_lds_directly", encode("src_lds_direct")),
}
_RDNA3_NAMES = {
    "s_add_co_ci_u32": "s_addc_u32",
    "s_sub_co_ci_u32": "s_subb_u32",
}


class Block(NamedTuple):
    steps: tuple[Step, ...]
    end: int


def translate_block(
    read: Callable[[int], Instruction],
    offset: int,
    exists: Callable[[str], bool],
    family: Family,
    lanes: int,
    watches_races: bool = False,
) -> Block:
    """The steps from `offset` up to the first branch or barrier."""
    steps: list[Step] = []
    while len(steps) < _LONGEST_BLOCK and not (steps and _ENDS_BLOCK.match(steps[-1].function)):
        instruction = read(offset)
        end = instruction.end
        try:
            if instruction.text.startswith("s_set_gpr_idx_on"):
                own, end = _indexed_steps(read, instruction)
            else:
                own = _flow_steps(instruction) or _steps(instruction.text, instruction.first_word, family, lanes)
            if not all(exists(step.function) for step in own):
                raise NotKnown
        except NotKnown:
            own = (Step("lacking", m=offset),)
        steps += _watched(own, instruction) if watches_races else own
        offset = end
    return Block(tuple(steps), offset)


def _watched(steps: tuple[Step, ...], instruction: Instruction) -> Iterator[Step]:
    is_flat = instruction.text.startswith("flat_")
    for step in steps:
        if step.function == "ds" or (is_flat and step.function == "global"):
            yield Step("watch_lds", a=step.a, c=instruction.offset, e=is_flat, m=step.m)
        yield step


def _indexed_steps(read: Callable[[int], Instruction], first: Instruction) -> tuple[tuple[Step, ...], int]:
    """The steps of GCN's moves with an index, up to the instruction that turns it off, and the offset after that.

    LLVM puts only moves there, and nothing else is known.
    """
    steps: list[Step] = []
    instruction, mode = first, 0
    while (parsed := parse(instruction.text)).name != "s_set_gpr_idx_off":
        if parsed.name == "s_set_gpr_idx_on":
            mode = instruction.first_word >> 8 & 15  # a bit for each source, and then one for the result
            steps.append(Step(parsed.name, a=encode(parsed.operands[0]), m=mode))
        elif parsed.name == "v_mov_b32_e32":
            steps.append(
                step_of("v_move_relative", [*map(encode, parsed.operands), 255 * (mode & 1), 255 * (mode >> 3)])
            )
        elif not _IDLE.match(instruction.text):
            raise NotKnown
        instruction = read(instruction.end)
    return tuple(steps), instruction.end


def _flow_steps(instruction: Instruction) -> tuple[Step, ...]:
    """The steps of the instructions whose meaning depends on where they stand."""
    name, _, rest = instruction.text.partition(" ")
    distance = (instruction.first_word & 0xFFFF ^ 0x8000) - 0x8000
    target = (instruction.end + 4 * distance) % 2**64
    if name.startswith(("s_branch", "s_cbranch")):
        return (Step(name, m=target),)
    if name not in ("s_getpc_b64", "s_call_b64", "s_swappc_b64"):
        return ()
    result, _, source = rest.partition(", ")
    here = Step("s_getpc_b64", encode(result), m=instruction.end)
    if name == "s_swappc_b64":
        return Step("s_mov_b64", SPARE_SCALAR, encode(source)), here, Step("s_setpc_b64", a=SPARE_SCALAR)
    return (here, Step("s_branch", m=target)) if name == "s_call_b64" else (here,)


@lru_cache(maxsize=1 << 16)
def _steps(text: str, first_word: int, family: Family, lanes: int) -> tuple[Step, ...]:
    if _IDLE.match(text):
        return ()
    parts = [parse(part) for part in text.split(" :: ")]
    try:
        if len(parts) == 2:
            steps = dual_steps(*parts)
        else:
            parts = respelled(parts[0], family) if family.has_older_names else parts
            steps = [step for part in parts for step in _single_steps(part, first_word, family, lanes)]
    except (ValueError, TypeError, KeyError, IndexError):  # other operands than any known form has
        raise NotKnown from None
    if any(part.modifiers for part in parts):
        raise NotKnown
    return (*(step for name, step in _WORKED_OUT.items() if name in text), *steps)


def _single_steps(parsed: Parsed, first_word: int, family: Family, lanes: int) -> list[Step]:
    if is_memory(parsed.name):
        return memory_steps(parsed, first_word, family)
    if parsed.name.startswith("v_"):
        return (family.is_gcn and instinct_steps(parsed, family)) or vector_steps(
            parsed, family.shares_out_terms, lanes
        )
    if parsed.name.startswith(("s_getreg", "s_setreg")):
        return _hardware_register_steps(parsed, first_word)
    return [_scalar_step(parsed, first_word)]


def _scalar_step(parsed: Parsed, first_word: int) -> Step:
    name = _RDNA3_NAMES.get(parsed.name) or parsed.name.replace("_co_", "_").replace("_num_", "_")
    if not name.startswith("s_"):
        raise NotKnown
    if rate := _CLOCK_READS.get(parsed.operands[1] if name == "s_sendmsg_rtn_b64" else name):
        return Step("read_clock", encode(parsed.operands[0]), e=rate)
    operands = [encode(text) for text in parsed.operands]
    if short := re.fullmatch(r"(s_(?:mov|cmov|add|mul|cmp))k(_.+)", name):  # with a 16-bit constant
        name, constant = short[1] + short[2], first_word & 0xFFFF
        operands[1] = LITERAL | (constant if name.endswith("u32") else ((constant ^ 0x8000) - 0x8000) % 2**32)
        if short[1] in ("s_add", "s_mul"):
            operands.insert(0, operands[0])
        name = {"s_mov_i32": "s_mov_b32", "s_cmov_i32": "s_cmov_b32"}.get(name, name)
    if comparison := re.fullmatch(r"s_cmp_([a-z]+)_(\w+)", name):
        return step_of(f"s_cmp_{comparison[2]}", [0, *operands], m=ORDERS[comparison[1]])
    if name.startswith(("s_bitcmp", "s_setpc")):
        return step_of(name, [0, *operands])
    if name.startswith(("s_cmov", "s_bitset", "s_fmac")):  # these read their result first
        return step_of(name.replace("cmov", "cselect").replace("fmac", "fma"), [*operands, operands[0]])
    if name == "s_barrier_wait" and first_word & 0xFFFF == 0xFFFF:
        return Step("s_barrier")
    if name == "s_trap":
        return Step(name, m=first_word & 0xFF)
    return step_of(re.sub("fmaak|fmamk", "fma", name), operands)


def _hardware_register_steps(parsed: Parsed, first_word: int) -> list[Step]:
    first_bit, width = first_word >> 6 & 31, (first_word >> 11 & 31) + 1
    field, is_read = first_bit | width << 8, parsed.name.startswith("s_getreg")
    register = re.split(r"[(,)]", parsed.operands[is_read])[1]
    if not is_read:
        if register not in _MODE_NAMES:
            raise NotKnown
        return [Step("set_mode", a=encode(parsed.operands[1]), m=field)]
    steps, source = [], _REGISTER_VALUES[register]  # the others tell of the hardware, which is not there
    if "CYCLES" in register:
        steps.append(Step("read_clock", SPARE_SCALAR, e=_CYCLES_A_MICROSECOND))
    return [*steps, Step("get_field", encode(parsed.operands[0]), source, m=field)]
