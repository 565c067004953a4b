"""Finds the GPU code in one file."""

import re
import struct
from collections import Counter
from dataclasses import dataclass, field

from casebook.offload_bundles import COMPRESSED, PLAIN
from casebook.targets import bundles, elf, kpack
from casebook.targets.reader import Damaged, Reader
from casebook.targets.target_ids import target_in_name

_MARKS = (PLAIN, COMPRESSED, kpack.REFERENCE)
_OVERLAP = max(map(len, _MARKS))
# HIP's compiler fills the first. TensorFlow keeps its generated kernels among the constants.
_FAT_SECTION = ".hip_fatbin"
_SECTIONS = (_FAT_SECTION, ".rocm_kpack_ref", ".rodata", ".lrodata", ".data", ".ldata", ".kernel")
_WINDOWS, _STATIC_LIBRARY = b"MZ", b"!<arch>\n"


@dataclass
class Contents:
    kind: str = "library"
    # How many separately loaded units of code have each set of targets.
    units: Counter[frozenset[str]] = field(default_factory=Counter)
    reference: kpack.Reference | None = None


def read_contents(reader: Reader, name: str) -> Contents:
    """Find a file's units of GPU code, if it has any. Raises Damaged for one that is cut or corrupt."""
    start = reader.at(0, 64)
    contents = Contents()
    if start.startswith(elf.MAGIC):
        _read_elf(reader, name, contents)
    elif start.startswith((PLAIN, COMPRESSED)):
        contents.kind = "code object"
        _search(reader, 0, reader.size, contents, only_bundles=True)
    elif start.startswith(kpack.ARCHIVE) and name.endswith(".kpack"):
        return Contents("kpack", Counter(kpack.read_archive(reader).values()))
    elif start.startswith(_STATIC_LIBRARY) or (start.startswith(_WINDOWS) and _is_whole_windows_binary(reader)):
        _search(reader, 0, reader.size, contents)
    elif name.endswith((".hsaco", ".kpack")):
        raise Damaged("is empty" if not start else "is corrupt: it does not start as GPU code does")
    elif not start and re.search(r"\.(so(\.\d+)*|dll|co)$", name):
        raise Damaged("is empty")
    return contents


def _read_elf(reader: Reader, name: str, contents: Contents) -> None:
    if not (header := elf.read_header(reader)):
        return
    if header.e_machine == "EM_AMDGPU":
        if not (target := elf.target_of(header) or target_in_name(name)):
            raise Damaged(f"is for a GPU newer than this version knows (EF_AMDGPU_MACH {header.e_flags & 0xFF:#x})")
        contents.kind = "code object"
        contents.units[frozenset([target])] = 1
    elif reader.on_disk and header.e_shnum and header.e_shstrndx != 0xFFFF:
        for section in elf.data_sections(reader, header):
            if section.name.startswith(_SECTIONS):
                _search(reader, section.start, section.end, contents, only_bundles=section.name == _FAT_SECTION)
    else:
        # The section table comes last, too late for a file that is being unpacked.
        _search(reader, 0, reader.size, contents)


def _is_whole_windows_binary(reader: Reader) -> bool:
    head = reader.at(0, 1 << 12)
    signature_at = int.from_bytes(head[60:64], "little")
    if head[signature_at : signature_at + 4] != b"PE\0\0" or signature_at + 24 > len(head):
        return False
    count, optional_size = struct.unpack_from("<H12xH", head, signature_at + 6)
    table = head[signature_at + 24 + optional_size :]
    for size, start in struct.iter_unpack("<16xII16x", table[: min(count, len(table) // 40) * 40]):
        reader.require(start + size, "a section")
    return True


def _search(reader: Reader, position: int, end: int, contents: Contents, only_bundles: bool = False) -> None:
    """Add the bundles in this range to `contents`. It hops from header to header, and reads no code."""
    first, span = position, 1 << 13
    while position < end:
        data = reader.at(position, min(span + _OVERLAP, end - position))
        hits = [(index, mark) for mark in _MARKS if 0 <= (index := data.find(mark)) < span]
        index, mark = min(hits, default=(span, b""))
        if only_bundles and position == first and data[:index].strip(b"\0"):
            raise Damaged(f"is corrupt: no bundle starts at byte {first:,}")
        position += index
        if not mark:
            span = min(span * 4, 1 << 20)
            continue
        span = 1 << 13
        if mark == kpack.REFERENCE:
            contents.reference = kpack.read_reference(reader, position) or contents.reference
        elif bundle := bundles.read_bundle(reader, position):
            if bundle.code:
                contents.units[frozenset(bundle.code)] += 1
            position += bundle.size
            continue
        elif only_bundles and (mark == PLAIN or position == first or position % 4096 == 0):
            raise Damaged(f"is cut short, corrupt or too new: the bundle at byte {position:,} has no valid header")
        position += len(mark)
