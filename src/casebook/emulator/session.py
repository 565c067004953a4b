"""Answers the questions of one emulated program's processes, and keeps the record of what ran and what was lacking.

Each public method is a question. Those that native/hip asks are answered in bytes, and the rest in JSON.
"""

import hashlib
import mmap
import os
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from casebook.emulator import images, launch_abi, toolchain
from casebook.emulator.answers import CardFacts, Race, Reached, Touch
from casebook.emulator.cards import Card
from casebook.emulator.client import Unsupported
from casebook.emulator.code_object import CodeObject, KernelCode
from casebook.emulator.launch_abi import StopReason, words
from casebook.emulator.libraries import Libraries
from casebook.emulator.process import Asker
from casebook.emulator.program import Program, place_of
from casebook.emulator.settings import Variables

_MOST_KERNELS = 1 << 22


class _Module(NamedTuple):
    code: CodeObject
    library: str


class _Kernel(NamedTuple):
    module: _Module
    code: KernelCode


def _texts(*texts: object) -> bytes:
    return b"".join(os.fsencode(str(text)) + b"\0" for text in texts)


class EmulatorSession:
    def __init__(self, card: Card, rocm: str | None) -> None:
        self._card, self._libraries = card, Libraries(card, rocm)
        self.variables = Variables(card, self._libraries, self.lacked)
        # The runtime knows each of these by its place in the list.
        self._modules: list[_Module] = []
        self._kernels: list[_Kernel] = []
        self._programs: list[Program | None] = [None]
        self._numbers: dict[object, int] = {}
        self._turn = threading.RLock()
        self._counts_file = os.memfd_create("launches")
        os.ftruncate(self._counts_file, 8 * _MOST_KERNELS)
        self._counts = memoryview(mmap.mmap(self._counts_file, 0)).cast("Q")
        self._lacks: dict[str, None] = {}
        self._untold: list[tuple[str, list[int]]] = []  # lacks, each with the ancestry of the process that met it
        self._on_cpu: dict[str, None] = {}
        self._substitutes: dict[str, None] = {}
        self._races: defaultdict[int, dict[object, Race]] = defaultdict(dict)

    # Libraries.
    def library(self, asker: Asker, name: str, needer: str) -> bytes:
        return os.fsencode(self._libraries.for_loader(asker, name, needer) or "")

    def load(self, asker: Asker, library: str) -> str:
        return str(self._libraries.for_bridge(asker, library))

    def has_kernels(self, asker: Asker, library: str) -> bool:
        return self._libraries.has_kernels(asker, library)

    def facts(self, asker: Asker) -> CardFacts:
        return self._libraries.facts(asker)

    def settings(self, asker: Asker) -> bytes:
        return _texts(*(text for setting in self.variables.of(asker).items() for text in setting))

    def save(self, asker: Asker) -> None:
        self.variables.keep_miopens_kernels(asker)

    # Kernels.
    def card(self, _: Asker) -> bytes:
        card = self._card
        sizes = card.memory, card.multiprocessors, card.l2_cache, card.lanes, card.major, card.minor
        more = card.family.lds_bytes, card.register_bytes, card.dies
        counts = f"/proc/{os.getpid()}/fd/{self._counts_file}"
        return words(*sizes, *more, self._counts.nbytes) + _texts(
            f"AMD {card.name} (emulated)", card.target + card.features, counts
        )

    def module(self, asker: Asker, form: str, source: str, caller: str) -> bytes:
        """Load an image's code for this card. The answer is empty if it has none."""
        target, owner = self._card.target, asker.file_at(int(caller)) or asker.path("")
        if form == "file":
            elf = images.code_in_bytes(Path(source).read_bytes(), target)
        elif form == "wrapper":
            elf = images.code_in_wrapper(asker.peek, int(source), target, owner, asker.environment)
        else:
            elf = images.code_in(lambda offset, size: asker.peek(int(source) + offset, size), target)
        library = self._libraries.title_of(owner)
        if not elf:
            if form == "wrapper" and self._libraries.is_fetched(owner):  # a program's own gap is one on a card too
                raise Unsupported(f"kernels for {target} in {library}")
            return b""
        number = self._number(hashlib.sha256(elf).digest(), self._modules, lambda: _Module(CodeObject(elf), library))
        code = self._modules[number].code
        return words(number, len(code.pointers), *(offset for pair in code.pointers for offset in pair)) + code.image

    def kernel(self, _: Asker, module: str, name: str) -> bytes:
        found = self._modules[int(module)]
        with self._turn:
            if not (code := found.code.kernel(name)):
                return b""
        number = self._number((module, name), self._kernels, lambda: _Kernel(found, code))
        return launch_abi.kernel_facts(number, code, self._card)

    def variable(self, _: Asker, module: str, name: str) -> bytes:
        with self._turn:
            place = self._modules[int(module)].code.variable(name)
        return b"" if place is None else words(place.start, place.stop)

    def program(self, _: Asker, kernel: str, watches_races: str, packet: str) -> bytes:
        module, code = self._kernels[int(kernel)]
        start, watches = launch_abi.wave_start(code, self._card, int(packet)), watches_races == "1"
        number = self._number(
            (int(kernel), watches), self._programs, lambda: Program(module.code, code, self._card, watches)
        )
        libraries = toolchain.instruction_library(code.lanes), *self._program(number).compiled
        return words(number) + start + _texts(*libraries, "")

    def block(self, _: Asker, number: str, offset: str) -> bytes:
        program = self._program(number)
        steps, end = program.block_at(int(offset))
        calls = [word for name, *operands in steps for word in (place_of(program.kernel.lanes, name) or 0, *operands)]
        return words(end, len(steps), *calls) + _best_form(program, int(offset))

    def compile(self, _: Asker, number: str, busy: str) -> bytes:
        program, numbers = self._program(number), list(map(int, busy.split()))
        program.compile(dict(zip(numbers[::2], numbers[1::2], strict=True)))
        return _texts(*program.compiled, "") + b"".join(_best_form(program, offset) for offset in numbers[::2])

    def failure(self, _: Asker, number: str, reason: str, detail: str) -> bytes:
        program = self._program(number)
        if int(reason) == StopReason.LACKING:
            raise Unsupported(f"the instruction {program.read(int(detail)).text}")
        return launch_abi.memory_fault(program.kernel, StopReason(int(reason)), int(detail)).encode()

    def race(self, asker: Asker, number: str, address: str, *both: str) -> None:
        program, sides = self._program(number), (list(map(int, both[:3])), list(map(int, both[3:])))
        entry = program.kernel.entry
        touches = [
            Touch(wave=wave, writes=bool(writes), instruction=program.read(place).text, offset=place - entry)
            for place, wave, writes in sides
        ]
        found = Race(kernel=program.kernel.name, address=int(address), touches=touches)
        self._races[asker.pid].setdefault((program.kernel.name, frozenset(side[0] for side in sides)), found)

    # What probes ask about kernels.
    def races(self, asker: Asker) -> list[Race]:
        return list(self._races.pop(asker.pid, {}).values())

    def describe(self, _: Asker, *kernels: str) -> list[tuple[str, list[str]]]:
        """Each kernel's name, and its instructions that read the workgroup's position."""

        def id_reads(kernel: int) -> list[str]:
            programs = (self._programs[self._numbers.get((kernel, watches), 0)] for watches in (False, True))
            return next((program.id_reads for program in programs if program), [])

        return [(self._kernels[it].code.name, id_reads(it)) for it in map(int, kernels)]

    def reached(self, _: Asker, number: str) -> Reached:
        program = self._program(number)
        instructions = [text for _, text in sorted(program.reached.items())]
        return {"lanes": program.kernel.lanes, "lds_bytes": program.kernel.lds_bytes, "instructions": instructions}

    # The record.
    def lacks(self, _: Asker, what: str) -> None:
        raise Unsupported(what)

    def lacked(self, asker: Asker, what: str) -> None:
        with self._turn:
            self._lacks[what] = None
            if (what, asker.ancestry) not in self._untold:
                self._untold.append((what, asker.ancestry))

    def on_cpu(self, _: Asker, operator: str) -> None:
        self._on_cpu[operator] = None

    def substituted(self, _: Asker, libraries: str) -> None:
        self._substitutes[libraries] = None

    def has_runtime(self, asker: Asker) -> bool:
        return bool(self._kernels and self._libraries.runtime_of(asker))

    def new_lacks(self, asker: Asker) -> list[str]:
        """What this process or its children have lacked since it last asked, and all that its parents have."""
        with self._turn:
            lacks = [what for what, line in self._untold if asker.pid in line or line[0] in asker.ancestry]
            self._untold = [(what, line) for what, line in self._untold if asker.pid not in line]
        return list(dict.fromkeys(lacks))

    def summary(self, _: Asker) -> dict[str, object]:
        kernels: Counter[str] = Counter()
        launches: Counter[str] = Counter()
        for kernel, count in zip(self._kernels, self._counts, strict=False):
            kernels[kernel.module.library] += bool(count)
            launches[kernel.module.library] += count
        ran = [(library, kernels[library], count) for library, count in launches.most_common() if count]
        return {
            "ran": ran,
            "on_cpu": list(self._on_cpu),
            "substitutes": list(self._substitutes),
            "lacks": list(self._lacks),
        }

    def _number(self, key: object, listed: list[Any], make: Any) -> int:
        with self._turn:
            if key not in self._numbers:
                listed.append(make())
                self._numbers[key] = len(listed) - 1
            return self._numbers[key]

    def _program(self, number: int | str) -> Program:
        program = self._programs[int(number)]
        assert program
        return program


def _best_form(program: Program, offset: int) -> bytes:
    form = program.best_form(offset)
    return words(form.surprises if form else 0) + _texts(form.name if form else "")
