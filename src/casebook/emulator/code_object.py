"""AMDGPU code objects: the ELF files that hold kernels. The format is in https://llvm.org/docs/AMDGPUUsage.html."""

import ctypes
import io
import mmap
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgpack
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection

from casebook.offload_bundles import PACKING_BYTES, PLAIN, parse_bundle, parse_packing

_ELF = b"\x7fELF"
_DESCRIPTOR = struct.Struct("<III4xq24xIIH")
_METADATA_NOTE = 32
_ABSOLUTE, _RELATIVE = 3, 13  # R_AMDGPU_ABS64 and R_AMDGPU_RELATIVE64


class UnknownFormat(Exception):
    """Names what cannot be read."""


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str  # the runtime fills in those that start with "hidden_"


@dataclass(frozen=True)
class KernelCode:
    name: str
    entry: int
    lds_bytes: int
    scratch_bytes: int
    resources1: int
    resources2: int
    properties: int
    arguments: tuple[Argument, ...]
    argument_bytes: int
    most_threads: int
    vector_registers: int

    @property
    def lanes(self) -> int:
        return 32 if self.properties >> 10 & 1 else 64


def code_at(address: int, target: str) -> bytes | None:
    """The code object for `target` in an image that a library has in memory. HIP is not told its length."""
    head = ctypes.string_at(address, PACKING_BYTES)
    if head.startswith(_ELF):
        header = ctypes.string_at(address, 64)
        table, entry_size, count = struct.unpack_from("<Q10xHH", header, 40)
        return ctypes.string_at(address, table + entry_size * count)
    if (packing := parse_packing(head)) and packing.size:
        return code_in(ctypes.string_at(address, packing.size), target)
    if head.startswith(PLAIN):
        return code_in(memoryview((ctypes.c_char * 2**40).from_address(address)), target)
    raise UnknownFormat(f"kernels in a kpack archive, or in any other image that starts with {head[:6]!r}")


def code_in(data: bytes | memoryview, target: str) -> bytes | None:
    """The code object for `target` in a file's contents: itself, or a part of a clang offload bundle."""
    if packing := parse_packing(bytes(data[:PACKING_BYTES])):
        data = packing.unpack(bytes(data), packing.unpacked_size)
    if bundle := parse_bundle(data):
        parts = {name.partition(":")[0]: part for name, part in bundle.code.items()}
        part = parts.get(target) or parts.get(f"{target[:-2]}-generic")
        return bytes(data[part]) if part else None
    if bytes(data[:4]) == _ELF:
        return bytes(data)
    raise UnknownFormat(f"code objects that start with {bytes(data[:6])!r}")


class CodeObject:
    """One code object, laid out in memory as a card's loader would."""

    def __init__(self, elf: bytes) -> None:
        self._elf = ELFFile(io.BytesIO(elf))
        self._symbols = section_of(self._elf, ".dynsym")
        self._index = section_of(self._elf, ".gnu.hash") or section_of(self._elf, ".hash")
        if not self._index:
            raise UnknownFormat("code objects that are not linked")

    def kernel(self, name: str) -> KernelCode | None:
        symbol = self._index.get_symbol(f"{name}.kd")
        if symbol is None:
            return None
        place = symbol["st_value"]
        lds, scratch, _, entry, first, second, properties = _DESCRIPTOR.unpack_from(self.image, place)
        facts = self._metadata[f"{name}.kd"]
        arguments = tuple(Argument(it[".offset"], it[".size"], it[".value_kind"]) for it in facts.get(".args", []))
        sizes = facts[".kernarg_segment_size"], facts[".max_flat_workgroup_size"], facts[".vgpr_count"]
        return KernelCode(name, place + entry, lds, scratch, first, second, properties, arguments, *sizes)

    @cached_property
    def image(self) -> mmap.mmap:
        segments = list(self._elf.iter_segments("PT_LOAD"))
        image = mmap.mmap(-1, max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments), mmap.MAP_PRIVATE)
        for segment in segments:
            image[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()
        table = section_of(self._elf, ".rela.dyn")
        for relocation in table.iter_relocations() if table else ():
            if relocation["r_info_type"] not in (_ABSOLUTE, _RELATIVE):
                raise UnknownFormat(f"relocations of type {relocation['r_info_type']}")
            target = self._symbols.get_symbol(relocation["r_info_sym"])["st_value"] + relocation["r_addend"]
            struct.pack_into("<Q", image, relocation["r_offset"], address_of(image) + target)
        return image

    @cached_property
    def _metadata(self) -> dict[str, dict[str, Any]]:
        kernels: dict[str, dict[str, Any]] = {}
        for section in (section for section in self._elf.iter_sections() if isinstance(section, NoteSection)):
            for note in section.iter_notes():
                if note["n_type"] == _METADATA_NOTE:
                    listed = msgpack.unpackb(note["n_descdata"], strict_map_key=False, use_list=False)
                    kernels |= {kernel[".symbol"]: kernel for kernel in listed.get("amdhsa.kernels", ())}
        return kernels


def section_of(elf: ELFFile, name: str) -> Any:
    """The section of this name, or None. Its class, and so its methods, follow from its name."""
    return elf.get_section_by_name(name)


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
