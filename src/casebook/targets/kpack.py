"""TheRock's kpack: a library keeps a reference, and its GPU code lies in one archive for each GPU.

The format is that of https://github.com/ROCm/rocm-systems/tree/develop/shared/kpack
"""

import re
import struct
from typing import Any, NamedTuple

from casebook.offload_bundles import SPIRV
from casebook.targets.reader import LOOK_BACK, Damaged, Reader

ARCHIVE = b"KPAK"
# MessagePack strings: a length byte, then the key.
REFERENCE = b"\xb2kpack_search_paths"
_NAME_KEY = b"\xabkernel_name"
ANY_GPU = "@GFXARCH@"

_HEADER = struct.Struct("<4xIQ")
_LARGEST_TABLE = 1 << 25
_TARGET = re.compile(rf"gfx[0-9a-z-]+(:[a-z]+[+-])*|{SPIRV}")


class Reference(NamedTuple):
    library: str
    archives: list[str]  # relative to the library's folder; may hold ANY_GPU


def read_reference(reader: Reader, offset: int) -> Reference | None:
    start = max(offset - LOOK_BACK // 2, 0)
    data = reader.at(start, 1 << 16)
    archives = _unpack(data[offset - start + len(REFERENCE) :])
    library = _unpack(data.partition(_NAME_KEY)[2])
    if isinstance(library, str) and isinstance(archives, list) and all(isinstance(path, str) for path in archives):
        return Reference(library, archives)
    return None


def read_archive(reader: Reader) -> dict[str, frozenset[str]]:
    """The targets of each unit of code, which is named `LIBRARY#NUMBER`."""
    reader.require(_HEADER.size, "the kpack header")
    version, table_at = _HEADER.unpack(reader.at(0, _HEADER.size))
    reader.require(table_at + 1, "the kpack's table of contents")
    table = _unpack(reader.at(table_at, _LARGEST_TABLE))
    units = table.get("toc") if isinstance(table, dict) else None
    if not isinstance(units, dict) or not all(isinstance(targets, dict) for targets in units.values()):
        raise Damaged(f"is cut short, corrupt or too new: this kpack (version {version}) has no table of contents")
    return {str(unit): frozenset(filter(_TARGET.fullmatch, map(str, targets))) for unit, targets in units.items()}


def _unpack(data: bytes) -> Any:
    import msgpack

    try:
        return msgpack.unpackb(data)
    except msgpack.ExtraData as first:
        return first.unpacked
    except (ValueError, msgpack.UnpackException):
        return None
