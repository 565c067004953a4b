"""Clang offload bundles, plain and compressed: https://clang.llvm.org/docs/ClangOffloadBundler.html"""

import re
import struct
import zlib
from typing import NamedTuple

PLAIN, COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
# Portable code, which a recent HIP compiles on the spot for whatever GPU it finds.
SPIRV = "amdgcnspirv"

_ENTRY = struct.Struct("<QQQ")
_ENTRY_ID = re.compile(rb"[a-z0-9]+-[!-~]{1,250}")
_AMD_TARGET = re.compile(rf"-amd-amdhsa-(?:[a-z]*-)?(gfx[0-9a-z-]+(?::[a-z]+[+-])*|{SPIRV})$")
_MOST_ENTRIES = 256
LONGEST_HEADER = 32 + _MOST_ENTRIES * (_ENTRY.size + 256)

# By version: the size of the whole bundle (from version 2), its unpacked size, and the start of its MD5.
_COMPRESSED_HEADERS = {1: struct.Struct("<8xI8s"), 2: struct.Struct("<8xII8s"), 3: struct.Struct("<8xQQ8s")}
_STREAM_STARTS = {0: b"\x78", 1: b"\x28\xb5\x2f\xfd"}  # by method: zlib, zstd
PACKING_BYTES = 36


class Bundle(NamedTuple):
    code: dict[str, slice]  # by AMD target
    size: int


class Packing(NamedTuple):
    """The header of a compressed bundle."""

    header_size: int
    is_zstd: bool
    size: int | None
    unpacked_size: int
    digest: bytes

    def unpack(self, bundle: bytes, count: int) -> bytes:
        """The first `count` bytes of the plain bundle. Raises ValueError."""
        import zstandard

        packed = memoryview(bundle)[self.header_size :]
        try:
            if self.is_zstd:
                return zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(packed).read(count)
            return zlib.decompressobj().decompress(packed, count)
        except (zstandard.ZstdError, zlib.error):
            raise ValueError("does not unpack") from None


def parse_bundle(data: bytes | memoryview) -> Bundle | None:
    """Read a plain bundle, or give None if `data` starts with none. Raises ValueError if its entries are damaged."""
    count = int.from_bytes(data[24:32], "little")
    if bytes(data[:24]) != PLAIN or not 0 < count <= _MOST_ENTRIES:
        return None
    code, position, size = {}, 32, 0
    for index in range(count):
        fields = bytes(data[position : position + _ENTRY.size])
        start, length, id_length = _ENTRY.unpack(fields.ljust(_ENTRY.size, b"\0"))
        position += _ENTRY.size + id_length
        entry_id = bytes(data[position - id_length : position][:256])
        if len(entry_id) != id_length or not _ENTRY_ID.fullmatch(entry_id):
            if index == 0:
                return None
            raise ValueError(f"has no name for its entry {index + 1}")
        if length:
            size = max(size, start + length)
            if target := _AMD_TARGET.search(entry_id.decode()):
                code[target[1]] = slice(start, start + length)
    return Bundle(code, max(size, position))


def parse_packing(head: bytes) -> Packing | None:
    """Read a compressed bundle's header, or give None if these PACKING_BYTES start none of a known version."""
    version, method = struct.unpack_from("<HH", head[:8].ljust(8, b"\xff"), 4)
    layout, start = _COMPRESSED_HEADERS.get(version), _STREAM_STARTS.get(method)
    if not (head.startswith(COMPRESSED) and layout and start and head.startswith(start, layout.size)):
        return None
    *total, unpacked_size, digest = layout.unpack_from(head)
    return Packing(layout.size, bool(method), total[0] if total else None, unpacked_size, digest)
