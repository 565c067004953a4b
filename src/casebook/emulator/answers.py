"""The server's answers in JSON, for the card that a program's Python sees."""

from __future__ import annotations

from typing import TypedDict


class CardFacts(TypedDict):
    target: str
    card: str
    rocm: str
    choice: str  # the value of --rocm that names this build
    origin: str
    libraries: dict[str, str]  # the version of each


class Touch(TypedDict):
    wave: int
    writes: bool
    instruction: str
    offset: int  # from the kernel's entry


class Race(TypedDict):
    """Two waves that touch one address of the LDS with no barrier between them."""

    kernel: str
    address: int
    touches: list[Touch]


class Reached(TypedDict, total=False):
    """A kernel, with those of its instructions that have run."""

    lanes: int
    lds_bytes: int
    instructions: list[str]
