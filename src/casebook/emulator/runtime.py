"""The Python half of the stand-in HIP runtime: it loads code objects, and executes each launch."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from casebook.emulator.activity import ActivityLog
from casebook.emulator.builds import RocmBuild
from casebook.emulator.cards import Card
from casebook.emulator.code_object import CodeObject, KernelCode, UnknownFormat, address_of, code_at, code_in
from casebook.emulator.execution import (
    PACKET_BYTES,
    LaunchEnd,
    Regions,
    Shape,
    StopReason,
    UnknownLaunch,
    execute,
    hidden_argument,
)
from casebook.emulator.program import Program
from casebook.emulator.races import Watch
from casebook.emulator.stand_in import build_stand_in, hip_version

_U64, _TEXT, _POINTERS = ctypes.c_uint64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64)
_INVALID_VALUE, _LAUNCH_FAILURE, _NOT_SUPPORTED = 1, 719, 801
_LDS_BYTES, _ARGUMENT_ROOM = 65536, 1 << 16
_CALLBACKS = {
    "load_module": ctypes.CFUNCTYPE(_U64, _TEXT, _U64),
    "find_kernel": ctypes.CFUNCTYPE(_U64, _U64, _TEXT),
    "launch": ctypes.CFUNCTYPE(ctypes.c_int, _U64, _POINTERS, _U64, _POINTERS, _POINTERS),
    "occupancy": ctypes.CFUNCTYPE(ctypes.c_int, _U64, _U64, _U64),
    "lacks": ctypes.CFUNCTYPE(None, _TEXT),
}


class _Card(ctypes.Structure):
    """As in native/hip.h."""

    _fields_ = [
        ("name", _TEXT),
        ("target", _TEXT),
        *((name, _U64) for name in ("memory", "multiprocessors", "l2_cache", "lanes", "major", "minor", "hip_version")),
        *_CALLBACKS.items(),
        ("steps_run", _U64),
    ]


class Runtime:
    """A process's one HIP runtime. Its callers know a module or a kernel by its place in a list, from 1."""

    def __init__(self, card: Card, build: RocmBuild, activity: ActivityLog) -> None:
        self.hip = ctypes.CDLL(str(build_stand_in(build)))
        self.hip.casebook_regions.restype = Regions
        self.errors: list[BaseException] = []  # raised once the library's call has returned
        self._card, self._activity = card, activity
        self.modules: list[CodeObject] = []
        self._kernels: list[tuple[CodeObject, KernelCode]] = []
        self._kernel_numbers: dict[tuple[int, bytes], int] = {}
        self._programs: dict[tuple[int, bool], Program] = {}  # by kernel, and whether its races are watched
        self.watch: Watch | None = None
        self.first_group = 0  # the workgroups before this one are left out of each launch
        self.latest: Program | None = None
        self._packet = mmap.mmap(-1, PACKET_BYTES + _ARGUMENT_ROOM, mmap.MAP_PRIVATE)
        self._native = native = _Card.in_dll(self.hip, "casebook_card")
        native.name, native.target = f"AMD {card.name}".encode(), card.target.encode()
        native.hip_version = hip_version(build)
        for name in ("memory", "multiprocessors", "l2_cache", "lanes", "major", "minor"):
            setattr(native, name, getattr(card, name))
        for name, signature in _CALLBACKS.items():
            refusal = _NOT_SUPPORTED if name == "launch" else 0
            setattr(native, name, signature(self._guarded(getattr(self, f"_{name}"), refusal)))
        self._other_hook, sys.unraisablehook = sys.unraisablehook, self._keep_interrupt

    def lend(self, address: int, size: int) -> None:
        self.hip.casebook_lend(_U64(address), _U64(size))

    def take_back(self, address: int, size: int) -> None:
        self.hip.casebook_take_back(_U64(address), _U64(size))

    def _keep_interrupt(self, lost: Any) -> None:
        """Keep a signal's exception, which comes as a callback starts and so before its `try`."""
        frame = lost.exc_traceback and lost.exc_traceback.tb_frame
        if frame and frame.f_globals.get("__name__") in (__name__, execute.__module__):
            self.errors.append(lost.exc_value)
        else:
            self._other_hook(lost)

    def _guarded(self, callback: Callable[..., Any], refusal: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return callback(*arguments)
            except UnknownLaunch as error:
                self.errors.append(self._activity.lacks(str(error)))
            except Exception as error:  # the emulator's own mistake must not pass for the library's
                from casebook.emulator.integrity import damage

                lack = f"a way past its own error ({type(error).__name__}: {error})"
                lack = str(error) if isinstance(error, UnknownFormat) else lack
                self.errors.append(self._activity.lacks(f"sound files: {found}" if (found := damage()) else lack))
                self.errors[-1].__cause__ = error
            except BaseException as error:
                self.errors.append(error)
            return refusal

        return call

    def _lacks(self, what: bytes) -> None:
        raise UnknownLaunch(what.decode())

    def _load_module(self, file: bytes | None, image: int) -> int:
        target = self._card.target
        elf = code_in(Path(os.fsdecode(file)).read_bytes(), target) if file else code_at(image, target)
        if not elf:
            return 0
        self.modules.append(CodeObject(elf))
        return len(self.modules)

    def _find_kernel(self, module: int, name: bytes) -> int:
        if (module, name) not in self._kernel_numbers:
            code = self.modules[module - 1]
            if kernel := code.kernel(name.decode()):
                self._kernels.append((code, kernel))
            self._kernel_numbers[module, name] = len(self._kernels) if kernel else 0
        return self._kernel_numbers[module, name]

    def _occupancy(self, number: int, threads: int, lds: int) -> int:
        """Workgroups that fit a multiprocessor: four SIMDs, each with its most waves and its registers."""
        kernel = self._kernels[number - 1][1]
        most, registers = (10, 256 * 64) if self._card.is_gcn else (16, 1536 * 32)
        waves = 4 * min(most, registers // kernel.lanes // max(kernel.vector_registers, 1))
        return min(waves // -(-threads // kernel.lanes), _LDS_BYTES // max(kernel.lds_bytes + lds, 1))

    def _launch(self, number: int, sizes: Any, lds: int, arguments: Any, packed: Any) -> int:
        code, kernel = self._kernels[number - 1]
        shape = Shape((sizes[0], sizes[1], sizes[2]), (sizes[3], sizes[4], sizes[5]), lds)
        if self.errors:
            return _NOT_SUPPORTED
        if math.prod(shape.block) > kernel.most_threads:
            return _LAUNCH_FAILURE
        if kernel.lds_bytes + lds > _LDS_BYTES or (kernel.arguments and not arguments and not packed):
            return _INVALID_VALUE
        if self._activity.listed is not None:
            self._activity.listed.append({"name": kernel.name, "grid": list(shape.grid), "block": list(shape.block)})
            return 0
        self._write_arguments(kernel, shape, arguments, packed)
        key = number, bool(self.watch)
        if key not in self._programs:
            self._programs[key] = Program(code, kernel, self._card, watches_races=bool(self.watch))
        program = self.latest = self._programs[key]
        self._activity.launched(kernel.name, shape.grid, shape.block, program.id_reads)
        own = [(address_of(memory), len(memory)) for memory in (code.image, self._packet)]
        for region in own:
            self.lend(*region)
        try:
            memory, packet = self.hip.casebook_regions(), own[1][0]
            ending = execute(
                program, self._card, shape, packet, memory, lambda: bool(self.errors), self.watch, self.first_group
            )
        finally:
            for region in own:
                self.take_back(*region)
        self._native.steps_run += ending.steps
        if self.errors:
            return _NOT_SUPPORTED
        if ending.failure:
            _report(ending, program)
        return 0

    def _write_arguments(self, kernel: KernelCode, shape: Shape, arguments: Any, packed: Any) -> None:
        contents = bytearray(kernel.argument_bytes)
        if packed:
            given = ctypes.string_at(packed[1], _U64.from_address(packed[3]).value)
            contents[: len(given)] = given
        for index, (offset, size, kind) in enumerate(kernel.arguments):
            if kind.startswith("hidden_"):
                contents[offset : offset + size] = hidden_argument(kind, shape).to_bytes(size, "little")
            elif not packed:
                contents[offset : offset + size] = ctypes.string_at(arguments[index], size)
        self._packet[PACKET_BYTES : PACKET_BYTES + len(contents)] = contents


def _report(ending: LaunchEnd, program: Program) -> NoReturn:
    if ending.failure == StopReason.LACKING:
        raise UnknownLaunch(f"the instruction {program.read(ending.detail).text}")
    reasons = {
        StopReason.ODD_BUFFER: "buffers that are swizzled or indexed past 4 GiB, or on GCN indexed at all",
        StopReason.NO_MEMORY: "the host memory for a workgroup's registers and scratch",
        StopReason.ODD_MODE: "other rounding modes than to nearest",
        StopReason.TRAPPED: "a handler for a kernel's trap",
    }
    if ending.failure in reasons:
        raise UnknownLaunch(reasons[ending.failure])
    # A card's runtime prints this and aborts: VMFaultHandler in ROCR-Runtime's runtime.cpp.
    what = {StopReason.BAD_READ: "read", StopReason.BAD_WRITE: "wrote", StopReason.BAD_JUMP: "jumped"}[ending.failure]
    print(f"The emulated kernel {program.kernel.name} {what} outside every allocation.", file=sys.stderr)
    print(
        f"Memory access fault by GPU node-1 (emulated) on address {ending.detail & -4096:#x}. "
        "Reason: Page not present or supervisor privilege.",
        file=sys.stderr,
        flush=True,
    )
    os.abort()
