"""Turns a file's bytes into text, however an editor or PowerShell saved it."""

from __future__ import annotations

import importlib.util
import json

# The standard library's one reader of byte-order marks. It knows UTF-8, UTF-16 and UTF-32, and nothing in it is JSON's.
encoding_of = json.detect_encoding


def decode_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(encoding_of(data), errors).replace("\r\n", "\n")


def decode_python(source: bytes) -> str:
    """A script may also name its own encoding in a comment."""
    return importlib.util.decode_source(source) if encoding_of(source) == "utf-8" else decode_text(source)
