"""Lists an offload bundle's targets and checks it, while reading as little of it as will do."""

import hashlib

from casebook.offload_bundles import LONGEST_HEADER, PACKING_BYTES, Bundle, Packing, parse_bundle, parse_packing
from casebook.targets.reader import Damaged, Reader

# Two of zstd's largest blocks, so the list of targets is always within it.
_PACKED_PREFIX = 1 << 18
_VERIFY_UP_TO = 1 << 20


def read_bundle(reader: Reader, offset: int) -> Bundle | None:
    """The bundle at `offset`. None if the magic there is only text, as it is in HIP's own libraries."""
    where = f"the bundle at byte {offset:,}"
    try:
        if packing := parse_packing(reader.at(offset, PACKING_BYTES)):
            reader.require(offset + (packing.size or 0), where)
            bundle = _read_compressed(reader, offset, packing)
        else:
            bundle = parse_bundle(reader.at(offset, LONGEST_HEADER))
    except ValueError as error:
        raise Damaged(f"is cut short or corrupt: {where} {error}") from None
    if bundle:
        reader.require(offset + bundle.size, where)
    return bundle


def _read_compressed(reader: Reader, offset: int, packing: Packing) -> Bundle | None:
    packed = reader.at(offset, min(packing.size or _PACKED_PREFIX, _PACKED_PREFIX))
    whole = packing.unpacked_size <= _VERIFY_UP_TO and len(packed) < _PACKED_PREFIX
    data = packing.unpack(packed, max(packing.unpacked_size, 1) if whole else LONGEST_HEADER)
    if whole and hashlib.md5(data, usedforsecurity=False).digest()[:8] != packing.digest:
        raise ValueError("fails its checksum")
    if not (inner := parse_bundle(data)):
        return None  # clang compresses bundles of other types too, which list no targets up front
    size = packing.size
    if size is None and packing.is_zstd:
        size = _zstd_end(reader, offset + packing.header_size) - offset
    return inner._replace(size=max(size or 0, packing.header_size))


def _zstd_end(reader: Reader, position: int) -> int:
    """Where a zstd frame ends, by the sizes of its blocks. A bundle of version 1 does not say."""
    import zstandard

    position += zstandard.frame_header_size(reader.at(position, 18))
    while True:
        reader.require(position + 3, "a compressed bundle")
        block = int.from_bytes(reader.at(position, 3), "little")
        is_last, is_one_byte_repeated = block & 1, block >> 1 & 3 == 1
        position += 3 + (1 if is_one_byte_repeated else block >> 3)
        if is_last:
            return position
