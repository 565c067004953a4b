"""A kernel as the host runs it.

Each block is translated when a wave first reaches it, and runs step by step. Blocks that run often are compiled, with
the same steps inlined, and are kept on disk under a digest of those steps.
"""

import ctypes
import mmap
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from os import sched_getaffinity
from pathlib import Path

from casebook.emulator import toolchain
from casebook.emulator.cards import Card
from casebook.emulator.code_object import CodeObject, KernelCode
from casebook.emulator.compiled_forms import EVERY_SURPRISE, Form, digest
from casebook.emulator.disassembly import Instruction, instruction_at
from casebook.emulator.operands import Step
from casebook.emulator.translation import translate_block

_RUNS_WORTH_COMPILING = 500


class _Block(ctypes.Structure):
    """As in native/scheduler.h."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("compiled", "steps", "length", "end", "slow_runs", "surprises")]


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
    def __init__(self, code: CodeObject, kernel: KernelCode, card: Card, watches_races: bool = False) -> None:
        self.code, self.kernel = code, kernel
        self.id_reads: list[str] = []  # on gfx12, the instructions reached so far that read a workgroup's position
        self.reached: dict[int, str] = {}  # every instruction reached so far, by its offset
        self.table = mmap.mmap(-1, 2 * len(code.image), mmap.MAP_PRIVATE)  # a block's address for each word of code
        self.slow_steps = 0
        self._card, self._watches_races = card, watches_races
        self._blocks: dict[int, tuple[_Block, tuple[Step, ...], object]] = {}
        self._translating, self._compiling = threading.Lock(), threading.Lock()
        self._folder = toolchain.compiled_folder() / digest((card.target, kernel.name, kernel.lanes))
        self._compiled = [ctypes.CDLL(str(path)) for path in self._folder.glob("*.so") if toolchain.is_sound(path)]

    def read(self, offset: int) -> Instruction:
        instruction = instruction_at(self.code.image, offset, self._card.target, self.kernel.lanes)
        self.reached[offset] = instruction.text
        if (
            self._card.major >= 12
            and re.search(r"ttmp[79]\b", instruction.text)
            and instruction.text not in self.id_reads
        ):
            self.id_reads.append(instruction.text)
        return instruction

    def translate(self, offset: int) -> None:
        with self._translating:
            if offset in self._blocks:
                return
            address = partial(_address_of, self.kernel.lanes)
            steps, end = translate_block(
                self.read,
                offset,
                lambda name: bool(address(name)),
                self._card.major,
                self.kernel.lanes,
                self._watches_races,
            )
            words = [word or 0 for function, *operands in steps for word in (address(function), *operands)]
            calls = (ctypes.c_uint64 * len(words))(*words)
            block = _Block(0, ctypes.addressof(calls), len(steps), end)
            self._use_compiled(block, steps)
            self._blocks[offset] = block, steps, calls
            ctypes.c_uint64.from_buffer(self.table, 2 * offset).value = ctypes.addressof(block)

    def compile_busy_blocks(self, least_runs: int = _RUNS_WORTH_COMPILING) -> None:
        """Compile the blocks that run often, and again those that keep meeting a surprise."""
        with self._compiling:
            busy = [(block, steps) for block, steps, _ in list(self._blocks.values()) if block.slow_runs >= least_runs]
            forms = {Form(steps, block.surprises) for block, steps in busy}
            new = sorted((form for form in forms if not self._address(form)), key=lambda form: (len(form.steps), form))
            shares = [share for first in range(cores()) if (share := new[first :: cores()])]
            with ThreadPoolExecutor() as pool:
                self._compiled += [ctypes.CDLL(str(path)) for path in pool.map(self._compile, shares)]
            for block, steps in busy:
                block.slow_runs = 0
                self._use_compiled(block, steps)

    def _compile(self, forms: list[Form]) -> Path:
        lanes = self.kernel.lanes
        source = '#include "instructions.h"\n' + "".join(form.source() for form in forms)
        path = self._folder / f"{digest(source)}.so"
        return toolchain.shared_library(path, source, [f"-DLANES={lanes}"], [instruction_library(lanes)])

    def _use_compiled(self, block: _Block, steps: tuple[Step, ...]) -> None:
        """Point a block at its compiled form that allows for the most, if it has one."""
        for surprises in range(EVERY_SURPRISE, -1, -1) if self._compiled else ():
            if address := self._address(Form(steps, surprises)):
                block.compiled, block.surprises = address, block.surprises | surprises
                return

    def _address(self, form: Form) -> int | None:
        name = form.name
        found = next((function for library in self._compiled if (function := getattr(library, name, None))), None)
        return ctypes.cast(found, ctypes.c_void_p).value if found else None
