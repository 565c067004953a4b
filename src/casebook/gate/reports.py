"""A gate's answer as Markdown for a pull request, and as JUnit for CI."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import junitparser

from casebook.privacy import scrub
from casebook.problems import CasebookError
from casebook.terminal import plain

# "undecided" keeps the gate from opening, and "not checked" does not.
Result = Literal["regressed", "undecided", "accepted", "not checked", "passed"]
_HEADLINES = {0: "No regression in what was checked", 1: "The new stack has regressed", 2: "Could not tell"}
_MOST_ROWS = 100  # GitHub limits a comment's length


@dataclass(frozen=True)
class Entry:
    result: Result
    subject: str  # a case, or a kind of regression
    name: str
    detail: str


@dataclass(frozen=True)
class GateReport:
    command: str
    old: str
    new: str
    entries: list[Entry]
    notes: list[str]

    @property
    def exit_status(self) -> int:
        results = {entry.result for entry in self.entries}
        return 1 if "regressed" in results else 2 if "undecided" in results else 0

    def as_markdown(self) -> str:
        lines = [f"### {_HEADLINES[self.exit_status]}", "", f"From `casebook {self.command}`.", ""]
        lines += [f"- Old: {_code(self.old)}", f"- New: {_code(self.new)}", *(f"- {_code(n)}" for n in self.notes)]
        order = get_args(Result)
        entries = sorted(self.entries, key=lambda entry: order.index(entry.result))
        lines += ["", "| result | in | what | detail |", "|---|---|---|---|"]
        for entry in entries[:_MOST_ROWS]:
            result = f"**{entry.result}**" if entry.result in ("regressed", "undecided") else entry.result
            cells = [_code(text).replace("|", "\\|") for text in (entry.subject, entry.name, entry.detail)]
            lines.append(f"| {' | '.join([result, *cells])} |")
        if len(entries) > _MOST_ROWS:
            lines += ["", f"And {len(entries) - _MOST_ROWS} more, which `--json` lists."]
        return "\n".join(lines) + "\n"

    def as_junit(self) -> bytes:
        marks = {"regressed": junitparser.Failure, "undecided": junitparser.Error}
        suite = junitparser.TestSuite(f"casebook {self.command}")
        suite.add_property("old", _line(self.old))
        suite.add_property("new", _line(self.new))
        for entry in self.entries:
            case = junitparser.TestCase(_line(entry.name), _line(entry.subject))
            if entry.result != "passed":
                case.result = [marks.get(entry.result, junitparser.Skipped)(_line(entry.detail), entry.result)]
            suite.add_testcase(case)
        document = junitparser.JUnitXml()
        document.add_testsuite(suite)
        document.update_statistics()
        return bytes(document.tostring())

    def write(self, markdown: Path | None, junit: Path | None) -> None:
        if markdown:
            markdown.write_text(self.as_markdown(), encoding="utf-8")
        if junit:
            junit.write_bytes(self.as_junit())


def require_writable(*paths: Path | None) -> None:
    """Now, and not after minutes of work."""
    for path in filter(None, paths):
        if path.is_dir():
            raise CasebookError(f"{path} is a folder. Name the report's file.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise CasebookError(f"Cannot write {path}: {error.strerror}.") from None


def _line(text: str) -> str:
    return " ".join(re.sub("[\ud800-\udfff\ufffe\uffff]", "", scrub(plain(text))).split())


def _code(text: str) -> str:
    """In a code span, a stranger's text can neither link, nor embed, nor mention anyone."""
    line = _line(text).replace("`", "'")[:600]
    return f"`{line}`" if line else ""
