"""A gate's answer as Markdown for a pull request, and as JUnit for CI."""

import re
from dataclasses import dataclass
from pathlib import Path

import junitparser

from casebook.faults.ledger import Entry, EntryState, Ledger
from casebook.privacy import scrub
from casebook.terminal import plain

# By an entry's state, and whether it bears on the exit status. In the order of the Markdown's rows.
_RESULTS: dict[tuple[EntryState, bool], str] = {
    ("failed", True): "regressed",
    ("unchecked", True): "undecided",
    ("failed", False): "known fault",
    ("unchecked", False): "not checked",
    ("does not apply", True): "does not apply",
    ("passed", True): "passed",
}
_MOST_ROWS = 100  # GitHub limits a comment's length


@dataclass(frozen=True)
class GateReport:
    command: str
    old: str
    new: str
    ledger: Ledger
    notes: list[str]

    @property
    def _rows(self) -> list[tuple[str, Entry]]:
        """The gravest first. A ledger that judged nothing says so in a row of its own."""
        entries = self.ledger.entries
        if not self.ledger.counting("unchecked"):
            entries = entries + [Entry("the stacks", "can be judged", reason=it) for it in self.ledger.problems]
        return [(result, it) for key, result in _RESULTS.items() for it in entries if (it.state, it.counts) == key]

    def as_markdown(self) -> str:
        lines = [f"### {self.ledger.last_line('regression')}", "", f"From `casebook {self.command}`.", ""]
        lines += [f"- Old: {_code(self.old)}", f"- New: {_code(self.new)}", *(f"- {_code(n)}" for n in self.notes)]
        lines += ["", "| result | in | what | detail |", "|---|---|---|---|"]
        for result, entry in (rows := self._rows)[:_MOST_ROWS]:
            label = f"**{result}**" if result in ("regressed", "undecided") else result
            cells = [_code(text).replace("|", "\\|") for text in (entry.subject, entry.name, entry.reason)]
            lines.append(f"| {' | '.join([label, *cells])} |")
        if len(rows) > _MOST_ROWS:
            lines += ["", f"And {len(rows) - _MOST_ROWS} more, which `--json` lists."]
        return "\n".join(lines) + "\n"

    def as_junit(self) -> bytes:
        marks = {"regressed": junitparser.Failure, "undecided": junitparser.Error}
        suite = junitparser.TestSuite(f"casebook {self.command}")
        suite.add_property("old", _line(self.old))
        suite.add_property("new", _line(self.new))
        for result, entry in self._rows:
            case = junitparser.TestCase(_line(entry.name), _line(entry.subject))
            if result != "passed":
                case.result = [marks.get(result, junitparser.Skipped)(_line(entry.reason), result)]
            suite.add_testcase(case)
        document = junitparser.JUnitXml()
        document.add_testsuite(suite)
        document.update_statistics()
        return bytes(document.tostring())

    def write(self, markdown: Path | None, junit: Path | None) -> None:
        for path, content in ((markdown, self.as_markdown().encode()), (junit, self.as_junit())):
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)


def _line(text: str) -> str:
    return " ".join(re.sub("[\ud800-\udfff\ufffe\uffff]", "", scrub(plain(text))).split())


def _code(text: str) -> str:
    """Text as a code span, in which it can neither link, nor embed, nor mention anyone."""
    line = _line(text).replace("`", "'")[:600]
    return f"`{line}`" if line else ""
