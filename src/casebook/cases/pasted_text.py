"""Pasted bytes as plain text, whatever terminal, editor or web page they passed through."""

import re
import string
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from casebook.problems import CasebookError
from casebook.worker.text import decode_text, encoding_of

LIMIT_BYTES = 200_000_000

# A log repeats itself, so this many sightings of one kind of line say all that it has to say.
_MOST_SIGHTINGS = 20_000

_NOT_TEXT = {
    b"\x1f\x8b": "is a gzip archive. Unpack it, or pipe it in: zcat FILE | casebook doctor -",
    b"PK\x03\x04": "is a zip archive. Unpack it first.",
    b"\x89PNG": "is a picture. Copy the text from the terminal instead.",
    b"\xff\xd8\xff": "is a picture. Copy the text from the terminal instead.",
    b"%PDF": "is a PDF. Copy the text out of it.",
    b"\x7fELF": "is a program or library. `casebook targets` reads those.",
}
_LOOK_ALIKES = {"\xa0": " ", "\u202f": " ", "\u3000": " ", "：": ":", "‘": "'", "’": "'", "“": '"', "”": '"', "–": "-"}
# What JSON logs, notebooks and web pages leave behind.
_ESCAPES = {
    "\\u001b": "\x1b",
    "\\x1b": "\x1b",
    "\\033": "\x1b",
    "^[": "\x1b",
    "\\r\\n": "\n",
    "\\n": "\n",
    "\\t\\t": " ",
}
_ENTITIES = {"&nbsp;": " ", "&gt;": ">", "&lt;": "<", "&quot;": '"', "&#39;": "'", "&#x27;": "'", "<br>": "\n"}
# A clipboard often drops the escape character, and keeps the rest of a colour code.
_COLOUR = re.compile(r"\[(?:(?<=\x1b\[)[0-9;?]{0,30}[A-Za-z]|\d\d?(?:;\d{1,3}){0,8}m)")
_NOISE = bytes([*range(9), *range(14, 32), 127]) + b"*`"
_TO_SPACES = bytes.maketrans(b"\t\x0b\x0c\r", b"   \n")
_HEX_DIGITS = string.hexdigits.encode()
_NOT_ALPHANUMERIC = bytes(set(range(256)) - set((string.ascii_letters + string.digits).encode()))


def decode(data: bytes, name: str) -> str:
    if len(data) > LIMIT_BYTES:
        raise CasebookError(
            f"{name} is over the limit of {LIMIT_BYTES // 10**6} MB. Pass its end: tail -c 50M FILE | casebook doctor -"
        )
    for magic, complaint in _NOT_TEXT.items():
        if data.startswith(magic):
            raise CasebookError(f"{name} {complaint}")
    # Text that `cmd` appended to PowerShell's file is not UTF-16, and shows as a plain word.
    if encoding_of(data) == "utf-16" and not re.search(rb"[a-z]{4} [a-z]{2}", data[-100_000:]):
        return decode_text(data, errors="ignore")
    # Every message is ASCII, so dropping zero bytes reads any other wide or mixed encoding.
    return data.replace(b"\0", b"").decode("utf-8", errors="ignore")


class Text:
    """ASCII with no colours, control characters or Markdown emphasis, searched without regard to case."""

    def __init__(self, raw: str) -> None:
        if not raw.isascii():
            for look_alike, plain in _LOOK_ALIKES.items():
                raw = raw.replace(look_alike, plain)
            raw = raw.encode("ascii", errors="ignore").decode()
        for escaped, plain in (_ESCAPES | _ENTITIES | {"\r\n": "\n"}).items():
            if escaped[0] in raw:
                raw = raw.replace(escaped, plain)
        self.plain = _COLOUR.sub("", raw).encode().translate(_TO_SPACES, _NOISE).decode()
        self.lower = self.plain.lower()

    @cached_property
    def _squeezed(self) -> bytes:
        return _squeeze(self.lower)

    @cached_property
    def _outline(self) -> bytes:
        """Each line once, less its numbers. A log shrinks to almost nothing, and what this lacks, the log lacks."""
        return b"\n".join(set(self.lower.encode().translate(None, _HEX_DIGITS).split(b"\n")))

    def place_of(self, literal: str) -> int:
        """Where some lower-case text within one line first stands, or -1."""
        return self.lower.find(literal) if literal.encode().translate(None, _HEX_DIGITS) in self._outline else -1

    def says(self, message: str) -> bool:
        """Only letters and digits count, so a message is found though it is wrapped, quoted or boxed."""
        parts = [_squeeze(part) for part in message.lower().split("…")]
        if not all(parts) or parts[0] not in self._squeezed:
            return False
        if len(parts) > 1:
            return re.search(b".{0,12}".join(parts), self._squeezed) is not None
        if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", message.lower()):
            # A status code is not the start of an address, nor the middle of a longer number.
            code = re.escape(message.lower())
            return self.first(rf"{code}(?<![\w.]{code})(?![\w?]|\.\d)") is not None
        return True

    def find(self, pattern: str) -> Iterator[re.Match[str]]:
        """Matches in the lower-case text. A pattern that starts with a literal is searched many times faster."""
        literal = re.match(r"[a-z0-9_ /:]*(?![?*{])", pattern)
        start = self.place_of(literal[0]) if literal else 0
        return islice(re.compile(pattern).finditer(self.lower, start), _MOST_SIGHTINGS) if start >= 0 else iter(())

    def first(self, pattern: str) -> re.Match[str] | None:
        return next(self.find(pattern), None)

    def as_written(self, match: re.Match[str], group: int | str = 1) -> str:
        return self.plain[slice(*match.span(group))] if match[group] else ""


def _squeeze(text: str) -> bytes:
    return text.encode().translate(None, _NOT_ALPHANUMERIC)
