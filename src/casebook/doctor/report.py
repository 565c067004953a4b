"""The doctor's answer, for people and for programs."""

import shutil
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from casebook.cases import Case
from casebook.cases.facts import KnownError
from casebook.cases.releases import release_of
from casebook.cases.standing import Basis, Standing, assess
from casebook.doctor.advice import Question
from casebook.doctor.facts import Facts, Gpu
from casebook.runs.known_stacks import read_observations
from casebook.terminal import plain
from casebook.worker.machine import rocm_in_use

_WRONG_RESULTS = ("wrong-numbers", "nan-loss", "black-picture")


@dataclass(frozen=True)
class Symptom:
    """A further entry of the error index that matched, and that probably follows from a problem."""

    id: str
    line: str


@dataclass(frozen=True)
class Diagnosis:
    """One thing that the doctor found, with its fix: a problem, or a note."""

    id: str
    summary: str
    fix: str
    source: str | None = None
    case: str | None = None
    message: str | None = None  # the string of the error index that was found
    line: str | None = None  # the line of the log that holds it
    more: tuple[str, ...] = ()  # the sources of the steps that were fitted to this log
    symptoms: tuple[Symptom, ...] = ()
    survived: bool = False  # the program went on after it

    @classmethod
    def from_error(cls, entry: KnownError, message: str | None = None, summary: str = "", fix: str = "") -> "Diagnosis":
        case = entry.cases[0] if entry.cases else None
        more = () if fix else tuple(entry.more)
        return cls(entry.id, summary or entry.meaning, fix or entry.fix, entry.source, case, message, more=more)


@dataclass(frozen=True)
class RelevantCase:
    case: Case
    standing: Standing
    basis: Basis

    def may_explain(self, problem: Diagnosis) -> bool:
        if problem.id in _WRONG_RESULTS and self.case.silent and self.standing == "affected":
            return True
        return problem.case == self.case.name or problem.id in self.case.message_ids

    @property
    def why(self) -> str:
        if self.standing == "untested" and (also := self.case.scope.also):
            return f"known on this GPU, and depends on {also}"
        if self.standing == "untested":
            return "known on this GPU, with other versions" + "; right on the emulator" * (self.basis == "emulated")
        return {
            "measured": "reproduced in a run on a stack like this",
            "emulated": "reproduced on AMD's kernels, emulated; no card has run these versions",
        }.get(self.basis, "reported on a stack like this")


@dataclass
class DoctorReport:
    facts: Facts
    problems: list[Diagnosis] = field(default_factory=list)
    notes: list[Diagnosis] = field(default_factory=list)
    checks: dict[str, str] = field(default_factory=dict)  # what else was looked at, and what was seen
    cases: list[RelevantCase] = field(default_factory=list)
    understood: bool = True  # whether the text is of a kind that the doctor knows
    doubt: Diagnosis | None = None  # why health is not shown, though no problem may have been found
    question: Question | None = None  # what would change the first problem's fix

    @property
    def exit_status(self) -> int:
        return 1 if self.problems else 2 if self.doubt else 0

    def add_problem(self, problem: Diagnosis) -> None:
        if all(known.id != problem.id for known in self.problems):
            self.problems.append(problem)

    def add_cases(self, cases: list[Case], results: list[Path] | None = None) -> None:
        """Add the cases that touch this stack, or its GPU with other versions. `results` are folders of runs."""
        facts = self.facts
        targets = [gpu.target or "" for gpu in facts.gpus or [Gpu()]]
        from_runs = read_observations(cases, set(filter(None, targets)), results)
        rocm = rocm_in_use(facts.packages, None, facts.rocm)  # a wheel names its nightly, and reports do too
        for case in cases:
            found = [
                assess(case, arch, rocm, facts.packages, from_runs.get((case.name, arch), []), facts.system)
                for arch in targets
            ]
            affected = [answer for answer in found if answer.standing == "affected"]
            untested = [answer for answer in found if answer.standing == "untested" and answer.seen_on_target]
            if answer := next(iter(affected + untested), None):
                self.cases.append(RelevantCase(case, answer.standing, answer.basis))

    def as_json(self) -> dict[str, Any]:
        release = release_of(self.facts.rocm)
        return {
            "gpus": [{"name": gpu.name, "arch": gpu.arch, "likely_arch": gpu.target} for gpu in self.facts.gpus],
            "rocm": f"{release.major}.{release.minor}" if release else None,
            "rocm_version": self.facts.rocm,
            "packages": self.facts.packages,
            "programs": self.facts.programs,
            "problems": [asdict(problem) for problem in self.problems],
            "question": self.question and asdict(self.question),
            "notes": [asdict(note) for note in filter(None, [self.doubt, *self.notes])],
            "cases": [
                {"case": it.case.name, "title": it.case.title, "standing": it.standing, "basis": it.basis}
                for it in self.cases
            ],
            "checks": self.checks,
        }

    def as_text(self) -> str:
        facts = self.facts
        rows: list[tuple[str, str | None]] = [("Program", ", ".join(facts.programs))] * bool(facts.programs)
        rows += [("GPU", str(gpu)) for gpu in facts.gpus] + [("ROCm", facts.rocm)] * bool(facts.rocm)
        rows += (facts.packages | self.checks).items()
        width = max((len(label) for label, _ in rows), default=0)
        blocks = ["\n".join(f"{label:{width}}  {value}" for label, value in rows)]
        problems = [_paragraph(f"Problem {n}", problem) for n, problem in enumerate(self.problems, 1)]
        blocks += [*problems[:1], _asked(self.question) if self.question else "", *problems[1:]]
        blocks += ["No known problem was found in what was checked."] * (self.exit_status == 0)
        blocks += [_paragraph("Note" if self.problems else "Cannot tell", self.doubt)] if self.doubt else []
        blocks += [_paragraph("Note", note) for note in self.notes]
        return plain("\n\n".join(filter(None, [*blocks, self._cases_as_text()])))

    def _cases_as_text(self) -> str:
        """Every case, or after a problem those that may explain it and a count of the rest."""
        listed = [it for it in self.cases if not self.problems or any(map(it.may_explain, self.problems))]
        lines = ["Cases that touch this stack; `casebook run CASE` tests one:"] * bool(listed)
        lines += [f"  {it.case.name}: {it.case.title} ({it.why})" for it in listed]
        if rest := len(self.cases) - len(listed):
            lines.append(f"Other cases that touch this stack: {rest}. `--json` lists them.")
        return "\n".join(lines)


def _paragraph(label: str, diagnosis: Diagnosis) -> str:
    quoted = diagnosis.line or diagnosis.message
    lines = [f"{label} [{diagnosis.id}]" + (f": {quoted}" if quoted else "")]
    lines += _wrapped(diagnosis.summary + " The program went on after it." * diagnosis.survived)
    lines += [f"  Symptom [{symptom.id}]: {symptom.line}" for symptom in diagnosis.symptoms]
    if len(steps := diagnosis.fix.splitlines()) > 1:
        lines += ["  Fix:", *(line for step in steps for line in _wrapped(f"- {step}", hanging="  "))]
    else:
        lines += _wrapped(f"Fix: {diagnosis.fix}")
    lines += [f"  Case: {diagnosis.case}"] * bool(diagnosis.case)
    return "\n".join(lines + [f"  Source: {url}" for url in (diagnosis.source, *diagnosis.more) if url])


def _asked(question: Question) -> str:
    advice = f"Add `--{question.about}` with its name. The fix differs for: {', '.join(question.choices)}."
    if question.about == "gpu":
        advice = 'The answer can change the fix. Add `--gpu` with a name such as "RX 7900 XTX".'
    return "\n".join([f"Question: {question.text}", *_wrapped(advice)])


def _wrapped(text: str, hanging: str = "") -> list[str]:
    width = min(max(shutil.get_terminal_size((100, 0)).columns, 40), 100)
    # A command stays on one line, so that it can be copied.
    pieces = text.split("`")
    pieces[1::2] = [piece.replace(" ", "\0") for piece in pieces[1::2]]
    wrapper = textwrap.TextWrapper(width, "  ", f"  {hanging}", break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in wrapper.wrap("`".join(pieces))]
