"""Turns a user's file into text."""

from pathlib import Path

from bs4.dammit import UnicodeDammit


def decode(data: bytes) -> str:
    """Decode by the byte-order mark if there is one, and otherwise as the first of these encodings that fits."""
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def read_text(path: Path) -> str:
    return decode(path.read_bytes()).replace("\r\n", "\n")
