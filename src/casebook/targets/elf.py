"""The little of ELF that says where GPU code lies, and which GPU a bare code object is for."""

from functools import cache
from typing import Any, NamedTuple

from casebook.targets.reader import Damaged, Reader

MAGIC = b"\x7fELF"

_HEADER_BYTES = _SECTION_BYTES = 64

# EF_AMDGPU_MACH, from https://llvm.org/docs/AMDGPUUsage.html#amdgpu-ef-amdgpu-mach-table
_PROCESSORS = {
    0x20: "gfx600", 0x21: "gfx601", 0x22: "gfx700", 0x23: "gfx701", 0x24: "gfx702", 0x25: "gfx703", 0x26: "gfx704",
    0x28: "gfx801", 0x29: "gfx802", 0x2A: "gfx803", 0x2B: "gfx810", 0x2C: "gfx900", 0x2D: "gfx902", 0x2E: "gfx904",
    0x2F: "gfx906", 0x30: "gfx908", 0x31: "gfx909", 0x32: "gfx90c", 0x33: "gfx1010", 0x34: "gfx1011", 0x35: "gfx1012",
    0x36: "gfx1030", 0x37: "gfx1031", 0x38: "gfx1032", 0x39: "gfx1033", 0x3A: "gfx602", 0x3B: "gfx705", 0x3C: "gfx805",
    0x3D: "gfx1035", 0x3E: "gfx1034", 0x3F: "gfx90a", 0x40: "gfx940", 0x41: "gfx1100", 0x42: "gfx1013",
    0x43: "gfx1150", 0x44: "gfx1103", 0x45: "gfx1036", 0x46: "gfx1101", 0x47: "gfx1102", 0x48: "gfx1200",
    0x49: "gfx1250", 0x4A: "gfx1151", 0x4B: "gfx941", 0x4C: "gfx942", 0x4E: "gfx1201", 0x4F: "gfx950",
    0x51: "gfx9-generic", 0x52: "gfx10-1-generic", 0x53: "gfx10-3-generic", 0x54: "gfx11-generic", 0x55: "gfx1152",
    0x58: "gfx1153", 0x59: "gfx12-generic", 0x5A: "gfx1251", 0x5F: "gfx9-4-generic",
}  # fmt: skip


class Section(NamedTuple):
    name: str
    start: int
    end: int


def read_header(reader: Reader) -> Any:
    """Parse the ELF header. None for 32-bit and big-endian files, which ROCm never makes."""
    reader.require(_HEADER_BYTES if reader.at(4, 1) != b"\x01" else 0, "the ELF header")
    if reader.at(4, 2) != b"\x02\x01":
        return None
    header = _layouts().Elf_Ehdr.parse(reader.at(0, _HEADER_BYTES))
    reader.require(header.e_shoff + header.e_shnum * header.e_shentsize, "the section table")
    return header


def target_of(header: Any) -> str | None:
    """The target of a GPU code object. None for a processor newer than the table."""
    flags = header.e_flags
    if not (target := _PROCESSORS.get(flags & 0xFF)):
        return None
    if header.e_ident.EI_ABIVERSION >= 2:  # from code object v4: two bits a feature, for unsupported, any, off and on
        settings = {"sramecc": flags >> 10 & 3, "xnack": flags >> 8 & 3}
        return target + "".join(f":{name}{'-+'[bits - 2]}" for name, bits in settings.items() if bits >= 2)
    return target + ":sramecc+" * bool(flags & 0x200) + ":xnack+" * bool(flags & 0x100)


def data_sections(reader: Reader, header: Any) -> list[Section]:
    """The sections that have bytes in the file."""
    if header.e_shentsize != _SECTION_BYTES or header.e_shstrndx >= header.e_shnum:
        raise Damaged("is corrupt: its ELF header describes no valid section table")
    places = [header.e_shoff + index * _SECTION_BYTES for index in range(header.e_shnum)]
    table = [_layouts().Elf_Shdr.parse(reader.at(place, _SECTION_BYTES)) for place in places]
    names = table[header.e_shstrndx]
    reader.require(names.sh_offset + names.sh_size, "the list of section names")
    sections = []
    for entry in table:
        if entry.sh_type == "SHT_PROGBITS" and entry.sh_size:
            reader.require(end := entry.sh_offset + entry.sh_size, "a section")
            name = reader.at(names.sh_offset + entry.sh_name, 64).partition(b"\0")[0].decode("ascii", "replace")
            sections.append(Section(name, entry.sh_offset, end))
    return sections


@cache
def _layouts() -> Any:
    """pyelftools' parsers of headers. Its ELFFile seeks, and so cannot read a file that is being unpacked."""
    from elftools.elf.structs import ELFStructs

    layouts = ELFStructs(little_endian=True, elfclass=64)
    layouts.create_basic_structs()
    layouts.create_advanced_structs()
    return layouts
