"""Executes one launch: every workgroup, on all cores. The launch ABI is from https://llvm.org/docs/AMDGPUUsage.html."""

import ctypes
import math
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from casebook.emulator.activity import Triple
from casebook.emulator.cards import Card
from casebook.emulator.code_object import KernelCode, address_of
from casebook.emulator.operands import PRIVATE_APERTURE, SHARED_APERTURE
from casebook.emulator.program import Program, cores, instructions
from casebook.emulator.races import MOST_RACES, Race, Watch

_U64 = ctypes.c_uint64
_Translate, _Compile = ctypes.CFUNCTYPE(None, _U64), ctypes.CFUNCTYPE(None)
_LDS_GRANULE = 512
_DYNAMIC_STACK = 1 << 14
_MOST_SCRATCH = 1 << 24  # a wave's must lie within 32 bits
_WAVES_WORTH_A_THREAD = 32
_QUEUE, _QUEUE_APERTURES = 64, 128  # after the packet comes an amd_queue_t, where gfx8 finds its flat addresses
PACKET_BYTES = 256
_SCRATCH_BUFFER = (0, 1 << 31, 2**32 - 1, 1 << 23)  # at address 0, swizzled, and indexed by lane


class StopReason(IntEnum):
    """As in native/machine.h."""

    NONE, BAD_READ, BAD_WRITE, BAD_JUMP, LACKING, ODD_BUFFER, ODD_MODE, TRAPPED, STOPPED, NO_MEMORY = range(10)


class Regions(ctypes.Structure):
    _fields_ = [("all", _U64), ("count", _U64)]


class _Launch(ctypes.Structure):
    """As in native/scheduler.h."""

    _fields_ = [
        ("memory", Regions),
        *((name, _U64) for name in ("code", "scratch_bytes", "failure", "detail")),
        ("races", Race * MOST_RACES),
        *((name, _U64) for name in ("blocks", "code_bytes")),
        ("translate", _Translate),
        ("compile_busy_blocks", _Compile),
        ("poll", _Compile),
        *((name, _U64) for name in ("entry", "lds_bytes", "mode", "thread_id_bits")),
        ("threads", _U64 * 3),
        ("block", _U64 * 3),
        ("first_scalars", ctypes.c_uint32 * 32),
        ("group_registers", ctypes.c_int32 * 4),
        *((name, _U64) for name in ("ids_in_trap_registers", "ids_apart", "groups_at_a_time")),
        *((name, _U64) for name in ("watches_races", "shuffles", "seed", "next_group", "steps_run", "slow_steps")),
    ]


class UnknownLaunch(Exception):
    """Names what a kernel asks of its launch that the emulator cannot give."""


@dataclass(frozen=True)
class Shape:
    threads: Triple
    block: Triple
    dynamic_lds: int

    @cached_property
    def grid(self) -> Triple:
        x, y, z = (-(-threads // size) for threads, size in zip(self.threads, self.block, strict=True))
        return x, y, z


@dataclass(frozen=True)
class LaunchEnd:
    failure: StopReason
    detail: int  # an address, or an offset in the code
    steps: int


def hidden_argument(kind: str, shape: Shape) -> int:
    """What the runtime puts into an argument that the caller does not see."""
    name, axis = kind.removeprefix("hidden_")[:-2], "xyz".find(kind[-1])
    if name == "block_count":
        return shape.threads[axis] // shape.block[axis]
    if name == "group_size":
        return shape.block[axis]
    if name == "remainder":
        return shape.threads[axis] % shape.block[axis]
    # The buffers for printf, malloc and the like are null, so a kernel that uses one stops.
    known = {"grid_dims": 3, "dynamic_lds_size": shape.dynamic_lds}
    known |= {"shared_base": SHARED_APERTURE, "private_base": PRIVATE_APERTURE}
    return known.get(kind.removeprefix("hidden_"), 0)


def execute(
    program: Program,
    card: Card,
    shape: Shape,
    packet: int,
    memory: Regions,
    interrupted: Callable[[], bool],
    watch: Watch | None,
    first_group: int = 0,
) -> LaunchEnd:
    """Run a launch to its end. `packet` is room for the dispatch packet, and the kernel's arguments follow it."""
    kernel, image = program.kernel, program.code.image
    groups, waves = math.prod(shape.grid), -(-math.prod(shape.block) // kernel.lanes)
    lds = kernel.lds_bytes + shape.dynamic_lds
    scratch = -(-kernel.scratch_bytes // 16) * 16 + _DYNAMIC_STACK * (kernel.properties >> 11 & 1)
    if kernel.resources1 >> 12 & 15:
        raise UnknownLaunch("kernels that start in another rounding mode than to nearest")
    if scratch > _MOST_SCRATCH:
        raise UnknownLaunch(f"kernels with {scratch:,} bytes of scratch memory for each thread")
    contents = struct.pack("<6H5I2Q", 0, 3, *shape.block, 0, *shape.threads, scratch, lds, 0, packet + PACKET_BYTES)
    ctypes.memmove(packet, contents, len(contents))
    ctypes.memmove(packet + _QUEUE_APERTURES, struct.pack("<2I", SHARED_APERTURE, PRIVATE_APERTURE), 8)

    launch = _Launch(memory, address_of(image), scratch, blocks=address_of(program.table), code_bytes=len(image))
    launch.entry, launch.mode = kernel.entry, kernel.resources1 >> 12 & 255
    launch.thread_id_bits = 2 ** (10 + 10 * (kernel.resources2 >> 11 & 3)) - 1
    launch.lds_bytes = -(-lds // _LDS_GRANULE) * _LDS_GRANULE
    launch.threads[:], launch.block[:] = shape.threads, shape.block
    scalars = _first_scalars(kernel, card, packet, scratch)
    launch.first_scalars[: len(scalars)] = scalars
    launch.ids_in_trap_registers, launch.ids_apart = card.major >= 12, card.is_gcn
    if watch:
        launch.watches_races, launch.shuffles, launch.seed = True, watch.seed is not None, watch.next_seed()
    launch.group_registers[:] = _group_registers(kernel, card)
    # A launch small enough to be on a card all at once may have workgroups that wait for each other.
    launch.groups_at_a_time = min(max(groups // 4096, 1), 64)
    launch.slow_steps, launch.next_group = program.slow_steps, first_group

    errors: list[BaseException] = []

    def guarded(work: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: int) -> None:
            try:
                work(*arguments)
            except BaseException as error:  # ctypes would swallow it, and unwritten output looks like a fault
                errors.append(error)
                launch.failure = StopReason.STOPPED

        return call

    def compile_busy_blocks() -> None:
        launch.slow_steps = 0
        program.compile_busy_blocks()

    def poll() -> None:
        if interrupted():
            launch.failure = StopReason.STOPPED

    launch.poll = _Compile(guarded(poll))
    launch.translate, launch.compile_busy_blocks = (
        _Translate(guarded(program.translate)),
        _Compile(guarded(compile_busy_blocks)),
    )
    run = instructions(kernel.lanes).run
    helpers = min(cores(), groups, groups * waves // _WAVES_WORTH_A_THREAD) - 1
    threads = [threading.Thread(target=run, args=(ctypes.byref(launch),)) for _ in range(helpers)]

    def run_on_all() -> None:
        for thread in threads:
            thread.start()
        run(ctypes.byref(launch))
        for thread in threads:
            thread.join()

    guarded(run_on_all)()
    for thread in filter(threading.Thread.is_alive, threads):  # none may outlive the memory that was lent to it
        thread.join()
    program.slow_steps = launch.slow_steps
    if errors:
        raise errors[0]
    if watch:
        watch.note([race for race in launch.races if race.pair], program)
    return LaunchEnd(StopReason(launch.failure), launch.detail, launch.steps_run)


def _first_scalars(kernel: KernelCode, card: Card, packet: int, scratch: int) -> list[int]:
    """The registers that the kernel's descriptor asks for, in the order of its bits."""
    offers = [
        ("a descriptor of its scratch memory", _SCRATCH_BUFFER if card.is_gcn else None),
        ("its dispatch packet", divmod(packet, 2**32)[::-1]),
        ("its queue", divmod(packet + _QUEUE, 2**32)[::-1]),
        ("its arguments", divmod(packet + PACKET_BYTES, 2**32)[::-1]),
        ("its dispatch's number", (0, 0)),
        ("the address of its scratch memory", (0, 0) if card.is_gcn else None),
        ("the size of its scratch memory", (scratch,)),
    ]
    scalars: list[int] = []
    for bit, (what, words) in enumerate(offers):
        if kernel.properties >> bit & 1:
            if words is None:
                raise UnknownLaunch(f"launches that give a kernel {what}")
            scalars += words
    return scalars


def _group_registers(kernel: KernelCode, card: Card) -> list[int]:
    registers, free = [], kernel.resources2 >> 1 & 31
    for which in range(4):
        wanted = kernel.resources2 >> 7 + which & 1 and (card.major < 12 or which == 3)
        registers.append(free if wanted else -1)
        free += bool(wanted)
    return registers
