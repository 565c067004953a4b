"""Clang offload bundles, plain and compressed: https://clang.llvm.org/docs/ClangOffloadBundler.html"""

import re
import struct
import zlib
from typing import NamedTuple

from casebook.targets.reader import Damaged, Reader
from casebook.targets.target_ids import SPIRV

PLAIN = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED = b"CCOB"

_ENTRY = struct.Struct("<QQQ")
_ENTRY_ID = re.compile(rb"[a-z0-9]+-[!-~]{1,250}")
_AMD_TARGET = re.compile(rf"-amd-amdhsa-(?:[a-z]*-)?(gfx[0-9a-z-]+(?::[a-z]+[+-])*|{SPIRV})$")
_MOST_ENTRIES = 256
_LONGEST_HEADER = 32 + _MOST_ENTRIES * (_ENTRY.size + 256)

# By version: the size of the whole bundle (from version 2), its unpacked size, and the start of its MD5.
_COMPRESSED_HEADERS = {1: struct.Struct("<8xI8s"), 2: struct.Struct("<8xII8s"), 3: struct.Struct("<8xQQ8s")}
_ZLIB, _ZSTD = 0, 1
# Two of zstd's largest blocks, so the list of targets is always within it.
_PACKED_PREFIX = 1 << 18
_VERIFY_UP_TO = 1 << 20


class Bundle(NamedTuple):
    targets: frozenset[str]
    size: int


def read_bundle(reader: Reader, offset: int) -> Bundle | None:
    """The bundle at `offset`. None if the magic there is only text, as it is in HIP's own libraries."""
    if reader.at(offset, len(COMPRESSED)) == COMPRESSED:
        bundle = _read_compressed(reader, offset)
    else:
        bundle = _parse_plain(reader.at(offset, _LONGEST_HEADER), offset)
    if bundle:
        reader.require(offset + bundle.size, f"the bundle at byte {offset:,}")
    return bundle


def _parse_plain(data: bytes, offset: int) -> Bundle | None:
    count = int.from_bytes(data[24:32], "little")
    if not data.startswith(PLAIN) or not 0 < count <= _MOST_ENTRIES:
        return None
    targets, position, size = set(), 32, 0
    for index in range(count):
        start, length, id_length = _ENTRY.unpack(data[position : position + _ENTRY.size].ljust(_ENTRY.size, b"\0"))
        position += _ENTRY.size + id_length
        entry_id = data[position - id_length : position]
        if len(entry_id) != id_length or not _ENTRY_ID.fullmatch(entry_id):
            if index == 0:
                return None
            raise Damaged(f"is cut short or corrupt: entry {index + 1} of the bundle at byte {offset:,} has no name")
        if length:
            size = max(size, start + length)
            if target := _AMD_TARGET.search(entry_id.decode()):
                targets.add(target[1])
    return Bundle(frozenset(targets), max(size, position))


def _read_compressed(reader: Reader, offset: int) -> Bundle | None:
    import hashlib

    import zstandard

    head = reader.at(offset, 36)
    version, method = struct.unpack_from("<HH", head.ljust(8, b"\xff"), 4)
    layout = _COMPRESSED_HEADERS.get(version)
    if not layout or method not in (_ZLIB, _ZSTD):
        return None
    if not head.startswith(b"\x28\xb5\x2f\xfd" if method == _ZSTD else b"\x78", layout.size):
        return None
    *total, unpacked_size, digest = layout.unpack_from(head)
    size = total[0] if total else None
    where = f"the compressed bundle at byte {offset:,}"
    reader.require(offset + (size or 0), where)
    packed = reader.at(offset, min(size or _PACKED_PREFIX, _PACKED_PREFIX))[layout.size :]
    whole = unpacked_size <= _VERIFY_UP_TO and len(packed) + layout.size < _PACKED_PREFIX
    wanted = max(unpacked_size, 1) if whole else _LONGEST_HEADER
    try:
        if method == _ZSTD:
            data = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(packed).read(wanted)
        else:
            data = zlib.decompressobj().decompress(packed, wanted)
    except (zstandard.ZstdError, zlib.error):
        raise Damaged(f"is corrupt: {where} does not unpack") from None
    if whole and hashlib.md5(data, usedforsecurity=False).digest()[:8] != digest:
        raise Damaged(f"is cut short or corrupt: {where} fails its checksum")
    if not (inner := _parse_plain(data, offset)):
        # Clang compresses bundles of other types too; they list no targets up front.
        return None
    if size is None and method == _ZSTD:
        size = _zstd_end(reader, offset + layout.size + zstandard.frame_header_size(packed)) - offset
    return Bundle(inner.targets, max(size or 0, layout.size))


def _zstd_end(reader: Reader, position: int) -> int:
    """Version 1 does not give its size, but each of zstd's blocks does."""
    while True:
        reader.require(position + 3, "a compressed bundle")
        block = int.from_bytes(reader.at(position, 3), "little")
        is_last, is_one_byte_repeated = block & 1, block >> 1 & 3 == 1
        position += 3 + (1 if is_one_byte_repeated else block >> 3)
        if is_last:
            return position
