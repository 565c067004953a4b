"""The ledger's entries for one case of a run."""

from fnmatch import fnmatchcase

from casebook.cases import Case
from casebook.faults.ledger import Entry
from casebook.runs.causes import MISHAPS
from casebook.runs.records import DECIDED, CaseRecord, Finding, StackFacts


def case_entries(case: Case, record: CaseRecord, stack: StackFacts, needs_verdict: bool) -> list[Entry]:
    """One for each check of the stack. With `needs_verdict`, a missing main verdict keeps the answer open."""
    main, excuse = _main_findings(case, record, stack), _why_it_does_not_apply(case, stack)
    is_open = needs_verdict and not any(found.verdict in DECIDED or found.shows_fault for found in main)
    entries = []
    for found in record.findings:
        entry, is_main = Entry(case.name, found.check), any(found is it for it in main)
        if found.shows_fault:
            entries.append(entry.settled("failed", found.reason))
        elif found.cause in ("stopped", "lost link") or (found.tests_stack and found.cause in MISHAPS):
            entries.append(entry.settled("unchecked", f"{case.name}, {found.check}: {found.reason}"))
        elif found.verdict == "clean" and (found.tests_stack or is_main):
            entries.append(entry.settled("passed", found.reason))
        elif found.verdict == "reproduced" and is_main:
            entries.append(entry.settled("does not apply", f"it is not the stack's fault: {found.reason}"))
        elif excuse and found.tests_stack:
            entries.append(entry.settled("does not apply", excuse))
        elif found.tests_stack or is_main:
            reason = f"{case.name}, {found.check}: {found.reason}"
            entries.append(entry.settled("unchecked", reason, counts=is_open and is_main))
    if not (main or (excuse and entries)):
        reason = f"{case.name} recorded no main check of the stack."
        entries.append(Entry(case.name, "its main check", reason=reason, counts=needs_verdict))
    return entries


def _main_findings(case: Case, record: CaseRecord, stack: StackFacts) -> list[Finding]:
    """The findings that can give the case its verdict. With no check of the stack, they are what it examined."""
    checks = [found for found in record.findings if found.tests_stack and found.cause != "stopped"]
    if not checks or _why_it_does_not_apply(case, stack):
        return [found for found in record.findings if found.evidence != "model" and not found.tests_stack]
    if not case.main_checks:
        return checks[:1]
    return [found for found in checks if any(fnmatchcase(found.check, pattern) for pattern in case.main_checks)]


def _why_it_does_not_apply(case: Case, stack: StackFacts) -> str:
    if case.needs_gpu and stack.vendor == "cpu":
        return "the fault needs a GPU"
    system = case.scope.system
    return f"the fault is only on {system}" if system and stack.system and system != stack.system else ""
