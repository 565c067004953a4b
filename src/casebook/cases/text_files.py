"""Turns a user's file into text."""

import tomllib
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from casebook.problems import CasebookError


def decode(data: bytes) -> str:
    """Decode by the byte-order mark if there is one, and otherwise as the first of these encodings that fits."""
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def read_text(path: Path) -> str:
    return decode(path.read_bytes()).replace("\r\n", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CasebookError(f"{path} is not valid TOML: {error}") from None
