"""Pasted bytes as plain text, whatever terminal, editor or web page they passed through."""

import html
import re
import string
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice

from casebook.cases import text_files
from casebook.problems import CasebookError

LIMIT_BYTES = 200_000_000

# A log repeats itself, so this many sightings of one kind of line say all that it has to say.
_MOST_SIGHTINGS = 20_000
# Past this many characters, lines that differ only in their numbers are read once, wherever that is enough.
LARGE = 1_000_000
_CHUNK = 65_536
LONGEST_QUOTE = 300

_NOT_TEXT = {
    b"\x1f\x8b": "is a gzip archive. Unpack it, or pipe it in: zcat FILE | casebook doctor -",
    b"PK\x03\x04": "is a zip archive. Unpack it first.",
    b"\x89PNG": "is a picture. Copy the text from the terminal instead.",
    b"\xff\xd8\xff": "is a picture. Copy the text from the terminal instead.",
    b"%PDF": "is a PDF. Copy the text out of it.",
    b"\x7fELF": "is a program or library. `casebook targets` reads those.",
}
LOOK_ALIKES = {"\xa0": " ", "\u202f": " ", "\u3000": " ", "：": ":", "‘": "'", "’": "'", "“": '"', "”": '"', "–": "-"}
# What JSON logs, notebooks and web pages leave behind.
ESCAPES = {
    "\\u001b": "\x1b",
    "\\x1b": "\x1b",
    "\\033": "\x1b",
    "^[": "\x1b",
    "\\r\\n": "\n",
    "\\n": "\n",
    "\\t\\t": " ",
    "<br>": "\n",
    "\r\n": "\n",
}
ENTITY = re.compile(r"&#?\w{1,8};")
# In text with such a path, the \n of \nodes.py is no line break.
WINDOWS_PATH = re.compile(r":\\(?<=\b[A-Z]:\\)[A-Za-z]{2}")
# Healthy programs print these errors as they look for optional parts, or count none.
ASIDES = [
    re.compile(r"unavailable_reason[^\n}]{0,600}"),
    re.compile(r"A matching Triton is not available[\s\S]{0,900}?No module named 'triton'"),
    re.compile(r"dlerror: lib(?:cu|nv)[^\n]{0,300}"),
    re.compile(r" 0 (?:new )?(?:un)?correctable hardware errors"),
]
# A clipboard often drops the escape character, and keeps the rest of a colour code.
COLOUR = re.compile(r"\[(?:(?<=\x1b\[)[0-9;?]{0,30}[A-Za-z]|\d\d?(?:;\d{1,3}){0,8}m)")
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
    return text_files.decode(data)


class Paste:
    """ASCII with no colours, control characters or Markdown emphasis, searched without regard to case."""

    def __init__(self, raw: str) -> None:
        raw = without_entities(raw.replace("\0", ""))
        if not raw.isascii():
            for look_alike, plain in LOOK_ALIKES.items():
                raw = raw.replace(look_alike, plain)
            raw = raw.encode("ascii", errors="ignore").decode()
        for escaped, plain in ESCAPES.items():
            if escaped[0] in raw and not (escaped == "\\n" and WINDOWS_PATH.search(raw)):
                raw = raw.replace(escaped, plain)
        for aside in ASIDES:
            raw = aside.sub("", raw)
        self.plain = COLOUR.sub("", raw).encode().translate(_TO_SPACES, _NOISE).decode()
        self.lower = self.plain.lower()

    @cached_property
    def _squeezed(self) -> bytes:
        return _squeeze(self.lower)

    @cached_property
    def _outline(self) -> bytes:
        """Each line once, less its numbers. A log shrinks to almost nothing, and what this lacks, the log lacks."""
        return b"\n".join(dict.fromkeys(self.lower.encode().translate(None, _HEX_DIGITS).split(b"\n")))

    @cached_property
    def _squeezed_outline(self) -> bytes:
        return self._outline.translate(None, _NOT_ALPHANUMERIC)

    @cached_property
    def distinct_lines(self) -> list[str]:
        """Every line, or of a large text the last of each kind."""
        lines = self.plain.split("\n")
        if len(self.plain) <= LARGE:
            return lines
        return list(
            dict(zip(self.lower.encode().translate(None, _HEX_DIGITS).split(b"\n"), lines, strict=True)).values()
        )

    def place_of(self, literal: str) -> int:
        """Where some lower-case text within one line first stands, or -1."""
        return self.lower.find(literal) if self._may_hold(literal) else -1

    def _may_hold(self, literal: str) -> bool:
        return literal.encode().translate(None, _HEX_DIGITS) in self._outline

    def says(self, message: str) -> bool:
        """Whether the text holds a message. Only letters and digits count, so it may be wrapped or boxed."""
        return (
            self._status_code(message) is not None if _is_status_code(message) else self._squeezed_place(message) >= 0
        )

    def start_of(self, message: str) -> int:
        """Where a message that the text says begins."""
        if _is_status_code(message) and (found := self._status_code(message)):
            return found.start()
        letters, place = self._squeezed_place(message), 0
        while (in_chunk := len(_squeeze(self.lower[place : place + _CHUNK]))) <= letters and place < len(self.lower):
            letters, place = letters - in_chunk, place + _CHUNK
        first = next(islice(re.compile("[a-z0-9]").finditer(self.lower, place), letters, None))
        return first.start()

    def _status_code(self, message: str) -> re.Match[str] | None:
        """Find a status code where it is neither the start of an address nor part of a longer number."""
        code = re.escape(message.lower())
        return self.first(rf"{code}(?<![\w.]{code})(?![\w?]|\.\d)")

    def _squeezed_place(self, message: str) -> int:
        parts = [_squeeze(part) for part in message.lower().split("…")]
        if len(self.lower) > LARGE and any(
            part.translate(None, _HEX_DIGITS) not in self._squeezed_outline for part in parts
        ):
            return -1
        start = self._squeezed.find(parts[0]) if all(parts) else -1
        if start < 0 or len(parts) == 1:
            return start
        found = re.compile(b".{0,12}".join(parts)).search(self._squeezed, start)
        return found.start() if found else -1

    def find(self, pattern: str) -> Iterator[re.Match[str]]:
        """Matches in the lower-case text. A pattern with a literal outside its groups is searched many times faster."""
        if not all(map(self._may_hold, _literals_of(pattern))):
            return iter(())
        literal = re.match(r"[a-z0-9_ /:]*(?![?*{])", pattern)
        start = self.place_of(literal[0]) if literal else 0
        return islice(re.compile(pattern).finditer(self.lower, start), _MOST_SIGHTINGS) if start >= 0 else iter(())

    def first(self, pattern: str) -> re.Match[str] | None:
        return next(self.find(pattern), None)

    def as_written(self, match: re.Match[str], group: int | str = 1) -> str:
        return self.plain[slice(*match.span(group))] if match[group] else ""


def without_entities(text: str) -> str:
    """Decode the HTML entities that end in a semicolon. &copy=1 in an address is none."""
    return ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def line_at(text: str, place: int) -> str:
    """The line around a place. Of a long one, the part that starts shortly before it."""
    start, end = text.rfind("\n", 0, place) + 1, text.find("\n", place)
    if place - start > LONGEST_QUOTE // 2:
        start = place - LONGEST_QUOTE // 3
    return " ".join(text[start : min(start + LONGEST_QUOTE, len(text) if end < 0 else end)].split())


def words_of(text: str) -> str:
    """The text's words, each between spaces, so that `in` finds only whole ones."""
    return f" {' '.join(re.findall('[a-z0-9]+', text.lower()))} "


@cache
def _literals_of(pattern: str) -> list[str]:
    """Pieces of text that every match holds: what is left without the escapes, classes, groups and optional parts."""
    flat, groups = re.sub(r"\\.|\[(?:\\.|[^\]])*\]", ".", pattern), 1
    while groups:
        flat, groups = re.subn(r"\([^()]*\)", ".", flat)
    return [] if "|" in flat else re.findall("[a-z_ /:-]{3,}", re.sub(r".[?*{]", ".", flat))


def _is_status_code(message: str) -> bool:
    return re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", message.lower()) is not None


def _squeeze(text: str) -> bytes:
    return text.encode().translate(None, _NOT_ALPHANUMERIC)
