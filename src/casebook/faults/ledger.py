"""The ledger: one entry for each thing that a command was asked to check, and the exit status that follows."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

EntryState = Literal["passed", "failed", "unchecked", "does not apply"]
ExitStatus = Literal[0, 1, 2, 130]


@dataclass(frozen=True)
class Entry:
    """One thing to check. It is unchecked until a verdict settles it."""

    subject: str  # a case, an operator or a kind of regression
    name: str
    state: EntryState = "unchecked"
    reason: str = "it was never reached"
    # Whether it bears on the exit status. An accepted fault does not, nor does a minor check that was skipped.
    counts: bool = True

    def settled(self, state: EntryState, reason: str, counts: bool = True) -> Self:
        return replace(self, state=state, reason=reason, counts=counts)


@dataclass(frozen=True)
class Ledger:
    entries: list[Entry]
    interrupted: bool = False

    def counting(self, state: EntryState) -> list[Entry]:
        return [entry for entry in self.entries if entry.state == state and entry.counts]

    def excused(self, state: EntryState) -> list[Entry]:
        return [entry for entry in self.entries if entry.state == state and not entry.counts]

    @property
    def exit_status(self) -> ExitStatus:
        """The status of every command that checks a stack."""
        if self.interrupted:
            return 130
        if self.counting("failed"):
            return 1
        return 2 if self.problems else 0

    @property
    def problems(self) -> list[str]:
        """The reasons why the command cannot say that all is well, apart from its faults."""
        reasons = list(dict.fromkeys(entry.reason for entry in self.counting("unchecked")))
        states = {entry.state for entry in self.entries}
        is_idle = not states & {"passed", "failed"} and states != {"does not apply"}
        return reasons or ["No check reached a verdict."] * is_idle

    def last_line(self, sought: str = "fault", extent: str = "") -> str:
        """The answer, and the `extent` of what it rests on. By default that is the count of entries."""
        counts, failed = Counter(entry.state for entry in self.entries), len(self.counting("failed"))
        answers = {
            0: f"Found no {sought} in what was checked",
            1: f"Found {failed:,} {sought}s" if failed > 1 else f"Found a {sought}",
            2: "Could not tell",
            130: "Interrupted" + f", after {failed:,} {sought}{'s' * (failed > 1)}" * bool(failed),
        }
        answer = "Nothing here applies to this stack" if counts.keys() == {"does not apply"} else None
        parts = [f"{counts[state]:,} {state}" for state in ("passed", "failed", "unchecked")]
        parts[1] += f" ({len(known):,} accepted or not new)" if (known := self.excused("failed")) else ""
        parts += [f"{counts['does not apply']:,} not applicable"] * bool(counts["does not apply"])
        return f"{answer or answers[self.exit_status]}: {extent or ', '.join(parts)}."

    def as_json(self) -> dict[str, object]:
        return {"exit_status": self.exit_status, "ledger": [asdict(entry) for entry in self.entries]}
