"""What a watch over a workgroup's waves finds: pairs of instructions that race in the LDS."""

import ctypes
import random
from dataclasses import dataclass, field
from typing import Any

from casebook.emulator.program import Program

MOST_RACES = 16  # in one launch


class Race(ctypes.Structure):
    """As in native/machine.h."""

    _fields_ = [
        ("pair", ctypes.c_uint64),
        ("address", ctypes.c_uint32),
        *((f"{side}_{part}", ctypes.c_uint32) for side in ("first", "second") for part in ("place", "wave", "writes")),
    ]


@dataclass
class Watch:
    seed: int | None  # of the order of the waves; None keeps the usual order
    races: list[dict[str, Any]] = field(default_factory=list)  # as plain data, which a probe can return
    _seen: set[tuple[str, int]] = field(default_factory=set)
    _launches: int = 0

    def next_seed(self) -> int:
        """A new seed for each launch, so that a repeated call may end otherwise."""
        self._launches += 1
        return random.Random(f"{self.seed} {self._launches}").getrandbits(64)

    def note(self, found: list[Race], program: Program) -> None:
        for race in found:
            if (key := (program.kernel.name, race.pair)) not in self._seen:
                self._seen.add(key)
                touches = [_touch(race, side, program) for side in ("first", "second")]
                self.races.append({"kernel": program.kernel.name, "address": race.address, "touches": touches})


def _touch(race: Race, side: str, program: Program) -> dict[str, Any]:
    place, wave, writes = (getattr(race, f"{side}_{part}") for part in ("place", "wave", "writes"))
    instruction = program.read(place).text
    return {"wave": wave, "writes": bool(writes), "instruction": instruction, "offset": place - program.kernel.entry}
