"""Runs AMD's own libraries and their kernels on a CPU. book/manual/emulator.md says what is real and what assumed."""

from casebook.emulator.activity import Unsupported

__all__ = ["Unsupported"]
