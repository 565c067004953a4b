"""A kernel as the host runs it.

Each block is translated when a wave first reaches it, and runs step by step. Blocks that run often are compiled, with
the same steps inlined, and are kept on disk under a digest of those steps.
"""

import ctypes
import hashlib
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from os import sched_getaffinity
from pathlib import Path

from casebook.emulator import toolchain
from casebook.emulator.cards import Card
from casebook.emulator.code_object import CodeObject, Kernel
from casebook.emulator.disassembly import instruction_at
from casebook.emulator.operands import Step
from casebook.emulator.translation import translate_block

_RUNS_WORTH_COMPILING = 500


class _Block(ctypes.Structure):
    """As in native/scheduler.h."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("compiled", "steps", "length", "end", "runs")]


def cores() -> int:
    return len(sched_getaffinity(0))


def instruction_library(lanes: int) -> Path:
    path = toolchain.compiled_folder() / f"instructions{lanes}.so"
    return toolchain.shared_library(path, '#include "scheduler.h"\n', [f"-DLANES={lanes}"])


@cache
def instructions(lanes: int) -> ctypes.CDLL:
    return ctypes.CDLL(str(instruction_library(lanes)))


@cache
def _address_of(lanes: int, function: str) -> int | None:
    found = getattr(instructions(lanes), function, None)
    return ctypes.cast(found, ctypes.c_void_p).value if found else None


class Program:
    def __init__(self, code: CodeObject, kernel: Kernel, card: Card) -> None:
        self.code, self.kernel = code, kernel
        self.read = partial(instruction_at, code.image, target=card.target, lanes=kernel.lanes)
        self.table = mmap.mmap(-1, 2 * len(code.image), mmap.MAP_PRIVATE)  # a block's address for each word of code
        self.slow_steps = 0
        self._rdna4 = card.major >= 12
        self._blocks: dict[int, tuple[_Block, tuple[Step, ...], object]] = {}
        self._translating, self._compiling = threading.Lock(), threading.Lock()
        self._folder = toolchain.compiled_folder() / _digest((card.target, kernel.name, kernel.lanes))
        self._compiled = [ctypes.CDLL(str(path)) for path in self._folder.glob("*.so")]

    def translate(self, offset: int) -> None:
        with self._translating:
            if offset in self._blocks:
                return
            address = partial(_address_of, self.kernel.lanes)
            steps, end = translate_block(
                self.read, offset, lambda name: bool(address(name)), self._rdna4, self.kernel.lanes
            )
            words = [word for function, *operands in steps for word in (address(function), *operands)]
            calls = (ctypes.c_uint64 * len(words))(*words)
            block = _Block(self._compiled_form(steps), ctypes.addressof(calls), len(steps), end)
            self._blocks[offset] = block, steps, calls
            ctypes.c_uint64.from_buffer(self.table, 2 * offset).value = ctypes.addressof(block)

    def compile_busy_blocks(self, least_runs: int = _RUNS_WORTH_COMPILING) -> None:
        with self._compiling:
            slow = [(block, steps) for block, steps, _ in list(self._blocks.values()) if not block.compiled]
            busy = sorted(
                {steps for block, steps in slow if block.runs >= least_runs}, key=lambda steps: (len(steps), steps)
            )
            shares = [share for first in range(cores()) if (share := busy[first :: cores()])]
            with ThreadPoolExecutor() as pool:
                self._compiled += [ctypes.CDLL(str(path)) for path in pool.map(self._compile, shares)]
            for block, steps in slow:
                block.compiled = self._compiled_form(steps)

    def _compile(self, blocks: list[tuple[Step, ...]]) -> Path:
        lanes = self.kernel.lanes
        source = '#include "instructions.h"\n' + "".join(map(_function_source, blocks))
        path = self._folder / f"{_digest(source)}.so"
        return toolchain.shared_library(path, source, [f"-DLANES={lanes}"], needs=[instruction_library(lanes)])

    def _compiled_form(self, steps: tuple[Step, ...]) -> int:
        name = f"block_{_digest(steps)}" if self._compiled else ""
        found = next((function for library in self._compiled if (function := getattr(library, name, None))), None)
        return ctypes.cast(found, ctypes.c_void_p).value or 0 if found else 0


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _function_source(steps: tuple[Step, ...]) -> str:
    calls = "".join(f"  {function}(w, g, {', '.join(map(hex, operands))});\n" for function, *operands in steps)
    return f'extern "C" void block_{_digest(steps)}(Wave &__restrict w, Group &__restrict g) {{\n{calls}}}\n'
