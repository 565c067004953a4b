"""What a newer run of a stack takes the place of. A finding yields only to a newer verdict on the same check."""

from casebook.runs.records import DECIDED, INCIDENTAL, CaseRecord, Finding
from casebook.runs.surveyed import Surveyed

_JUDGED = ("right", "wrong", "crashed", "device error")


def left_standing(old: CaseRecord, new: CaseRecord, keep_disagreement: bool) -> list[Finding]:
    """The verdicts of `old` that `new` does not replace. With `keep_disagreement`, as on a card, it overrules none."""
    same_question = _parameters(old) == _parameters(new)
    if old.versions != new.versions and same_question and not keep_disagreement and (new.decided or not old.decided):
        return []  # a revised case may drop a check, and anyone can repeat a control or the emulator
    newer = {(found.check, found.evidence): found for found in new.findings if _is_verdict(found)}

    def stands(found: Finding) -> bool:
        if not (answer := newer.get((found.check, found.evidence))):
            return True
        if found.survey and answer.survey and not _judged(found.survey) <= _judged(answer.survey):
            return _is_fault(found) or not _is_fault(answer)
        # Other sizes, as in a sweep, do not take a fault back.
        takes_back = _is_fault(found) and not _is_fault(answer) and not same_question and not found.survey
        return takes_back or (keep_disagreement and found.verdict != answer.verdict)

    return [found for found in old.findings if _is_verdict(found) and stands(found)]


def says_more(old: CaseRecord, new: CaseRecord, on_card: bool) -> bool:
    """Whether the older record, and not the newer, should speak for their stack."""
    if new.verdict == "reproduced" and old.verdict != "reproduced":
        return False
    if old.versions != new.versions:
        skips_on_purpose = new.verdict is None or (new.verdict == "skipped" and bool(new.decided_checks))
        return old.decided and not new.decided and (on_card or not skips_on_purpose)
    keeps_a_fault = any(found.shows_fault for found in left_standing(old, new, on_card))
    is_less = (old.decided and not new.decided) or new.decided_checks < old.decided_checks
    return is_less or (keeps_a_fault and new.verdict != "reproduced")


def _parameters(record: CaseRecord) -> dict[str, object]:
    return {name: value for name, value in record.parameters.items() if name not in INCIDENTAL}


def _is_fault(found: Finding) -> bool:
    return found.verdict == "reproduced" or found.shows_fault


def _is_verdict(found: Finding) -> bool:
    return found.verdict in DECIDED or found.shows_fault


def _judged(survey: Surveyed) -> set[str]:
    return {cell for cell, state in survey.states.items() if state in _JUDGED}
