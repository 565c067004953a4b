"""The diagnosis of a paste."""

from pathlib import Path

from casebook.cases import Case, KnownError
from casebook.cases.known_errors import entries, messages_in
from casebook.cases.pasted_text import Text
from casebook.doctor import advice
from casebook.doctor.facts import Facts
from casebook.doctor.paste import is_from_rocm, last_exception, lists_only_cpus, read_facts, tools_in
from casebook.doctor.report import Diagnosis, DoctorReport

_NEXT_STEP = "Run `casebook doctor` with no file in the same environment, or paste `rocminfo` along with the whole log."


def diagnose_paste(raw: str, cases: list[Case], results: list[Path] | None = None) -> DoctorReport:
    text, index = Text(raw), entries(cases)
    facts, tools = read_facts(text), tools_in(text)
    report = DoctorReport(facts, checks={"Read as": ", ".join(tools)} if tools else {})
    for entry, message in messages_in(text, index):
        (report.notes if entry.harmless else report.problems).append(Diagnosis.from_error(entry, message))
    report.understood = bool(tools or facts.gpus or facts.rocm or facts.packages or report.problems or report.notes)
    _check_torch(report, {entry.id: entry for entry in index})
    order = [entry.id for entry in index]
    report.problems.sort(key=lambda problem: order.index(problem.id))

    if not report.problems and (line := last_exception(text)):
        unknown = Diagnosis("unknown-error", "The error index does not know this error.", _NEXT_STEP, message=line)
        (report.problems if is_from_rocm(line) else report.notes).append(unknown)
        report.understood |= is_from_rocm(line)
    elif not report.understood:
        summary = "This text holds no message that the error index knows, and no output of a ROCm tool."
        report.notes.append(Diagnosis("unknown-text", summary, _NEXT_STEP))
    if not facts.gpus and not report.problems and lists_only_cpus(text):
        report.problems.append(advice.NO_COMPUTE_GPU)
    if tools and not facts.gpus and not report.problems:
        summary = "The paste names no AMD GPU. It may be cut short, and some tools print no names."
        fix = "Paste all of `rocminfo`, or run `casebook doctor` on the machine."
        report.notes.append(Diagnosis("no-gpu-named", summary, fix))
    report.notes += _advice(facts)
    report.add_cases(cases, results)
    return report


def _check_torch(report: DoctorReport, index: dict[str, KnownError]) -> None:
    facts = report.facts
    if facts.torch_build in ("cuda", "cpu") and not facts.torch_sees_gpu:
        # With no AMD GPU in sight, this may be a sound machine of another make.
        diagnosis = advice.wrong_torch(facts.torch_build, facts, index)
        if facts.gpus:
            report.add_problem(diagnosis)
        elif all(problem.id != diagnosis.id for problem in report.problems):
            report.notes.append(diagnosis)
    elif facts.torch_build == "rocm" and facts.torch_sees_gpu is False and not report.problems:
        report.add_problem(Diagnosis.from_error(index["no-hip-gpus"], "Is CUDA available: False"))


def _advice(facts: Facts) -> list[Diagnosis]:
    card = advice.main_gpu(facts.gpus)
    diagnoses = [advice.support(card), advice.integrated_first(facts.gpus, facts.gpus[0])] if card else []
    if advice.OVERRIDE in facts.variables:
        diagnoses.append(advice.override_note(facts.variables[advice.OVERRIDE]))
    return [diagnosis for diagnosis in diagnoses if diagnosis]
