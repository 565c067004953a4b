"""The cards that the emulator presents, and how their families differ.

Sizes are from https://rocm.docs.amd.com/en/latest/reference/gpu-specs.html. HIP counts two compute units as one
multiprocessor on RDNA cards. The families' features are those of LLVM's AMDGPU.td and GCNSubtarget.h.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from casebook.problems import CasebookError

_GIB, _MIB, _KIB = 2**30, 2**20, 2**10


@dataclass(frozen=True)
class Family:
    """How one family of cards differs. The defaults are RDNA 3's, whose instructions' names the emulator uses."""

    lanes: int = 32
    lds_bytes: int = 64 * _KIB
    waves_per_simd: int = 16
    generic_target: str = "gfx11-generic"  # whose code it runs too
    # A launch.
    packs_thread_ids: bool = True  # into one register
    group_ids_in_trap_registers: bool = False
    scratch_is_a_buffer: bool = False
    # Instructions.
    has_older_names: bool = False  # which gcn.py respells
    is_gcn: bool = False  # with its rules for buffers, comparisons, 16-bit results and counters in the LDS
    is_gcn3: bool = False  # where every sum has a carry, and M0 limits the LDS
    permutes_whole_wave: bool = False
    shares_out_terms: bool = False  # of a matrix product, among the wave's rows of lanes
    fp8_has_no_minus_zero: bool = False  # AMD's own "FNUZ" formats, in place of the Open Compute Project's


RDNA3 = Family()
RDNA4 = Family(
    generic_target="gfx12-generic", group_ids_in_trap_registers=True, permutes_whole_wave=True, shares_out_terms=True
)
RDNA2 = Family(generic_target="gfx10-3-generic", packs_thread_ids=False, scratch_is_a_buffer=True, has_older_names=True)
GCN5 = replace(RDNA2, lanes=64, waves_per_simd=8, generic_target="gfx9-generic", is_gcn=True, permutes_whole_wave=True)
GCN3 = replace(GCN5, generic_target="", is_gcn3=True)
CDNA2 = replace(GCN5, generic_target="", packs_thread_ids=True)
CDNA3 = replace(CDNA2, generic_target="gfx9-4-generic", scratch_is_a_buffer=False, fp8_has_no_minus_zero=True)
CDNA4 = replace(CDNA3, lds_bytes=160 * _KIB, fp8_has_no_minus_zero=False)


@dataclass(frozen=True)
class Card:
    target: str
    name: str
    family: Family
    multiprocessors: int
    memory: int
    l2_cache: int
    register_bytes: int = 768 * _KIB  # of a multiprocessor's vector registers
    dies: int = 1  # each with an L2 cache of its own
    features: str = ""  # as HIP gives them after the target

    @property
    def major(self) -> int:
        return int(self.target[3:-2])

    @property
    def minor(self) -> int:
        return int(self.target[-2], 16)

    @property
    def lanes(self) -> int:
        return self.family.lanes


_ECC = ":sramecc+:xnack-"
CARDS = {
    card.target: card
    for card in (
        Card("gfx803", "Radeon RX 580", GCN3, 36, 8 * _GIB, 2 * _MIB, 256 * _KIB),
        Card("gfx906", "Radeon VII", GCN5, 60, 16 * _GIB, 4 * _MIB, 256 * _KIB),
        Card("gfx90a", "Instinct MI250", CDNA2, 104, 64 * _GIB, 8 * _MIB, 512 * _KIB, 1, _ECC),  # one of its two GPUs
        Card("gfx942", "Instinct MI300X", CDNA3, 304, 192 * _GIB, 4 * _MIB, 512 * _KIB, 8, _ECC),
        Card("gfx950", "Instinct MI355X", CDNA4, 256, 288 * _GIB, 4 * _MIB, 512 * _KIB, 8, _ECC),
        Card("gfx1030", "Radeon RX 6800", RDNA2, 30, 16 * _GIB, 4 * _MIB, 512 * _KIB),
        Card("gfx1100", "Radeon RX 7900 XTX", RDNA3, 48, 24 * _GIB, 6 * _MIB),
        Card("gfx1101", "Radeon RX 7800 XT", RDNA3, 30, 16 * _GIB, 4 * _MIB),
        Card("gfx1102", "Radeon RX 7600", RDNA3, 16, 8 * _GIB, 2 * _MIB, 512 * _KIB),
        Card("gfx1151", "Radeon 8060S", RDNA3, 20, 32 * _GIB, 2 * _MIB),  # its share of the memory is a setting
        Card("gfx1200", "Radeon RX 9060 XT", RDNA4, 16, 16 * _GIB, 4 * _MIB),
        Card("gfx1201", "Radeon RX 9070 XT", RDNA4, 32, 16 * _GIB, 8 * _MIB),
    )
}


def find_card(name: str) -> Card:
    """The card of this target, or of the target that a product of this name has."""
    if (target := name.lower().partition(":")[0]) not in CARDS:
        from casebook.products import likely_arch

        target = likely_arch(name) or likely_arch(f"RX {name}") or likely_arch(f"Radeon {name}") or ""
    if target not in CARDS:
        its_target = f", which is a {target}" if target else ""
        raise CasebookError(f'The emulator has no target "{name}"{its_target}. Choose from: {", ".join(CARDS)}.')
    return CARDS[target]
