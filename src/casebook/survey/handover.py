"""Takes a fault out of a stored survey: as files beside the run, or as a new chapter."""

import json
import re
from pathlib import Path

from casebook.problems import CasebookError, did_you_mean
from casebook.runs.publication import opened_run
from casebook.runs.records import Finding
from casebook.runs.store import LOCAL_RUNS, Run, load_runs, write_whole
from casebook.survey.operators import BY_NAME
from casebook.survey.scripts import TEMPLATES, confirmed_functions, fault_files, headline


def write_fault_files(run: Run) -> list[Path]:
    """They are no part of the run, since its findings give them again."""
    files = {name: text for finding in run.findings for name, text in fault_files(finding, run.stack).items()}
    for name, text in files.items():
        write_whole(run.folder / "faults" / name, text.rstrip("\n"))
    return [run.folder / "faults" / name for name in files]


def chapter_of(name: str, check: str, path: Path | None) -> tuple[str, str]:
    """The notebook and the facts, from the run at `path`, or else from the newest local one that has the fault."""
    if path:
        with opened_run(path) as named:
            runs = [named]
    else:
        runs = load_runs([LOCAL_RUNS])[0]
    faults = {it.check: (it, run) for run in runs for it in run.findings if it.survey and it.survey.fault}
    if check not in faults:
        hint = did_you_mean(check, list(faults)) if faults else "Find some with: casebook run operator-survey"
        raise CasebookError(f'No survey in {path or LOCAL_RUNS} has the fault "{check}". {hint}')
    return _rendered(name, *faults[check])


def _rendered(name: str, finding: Finding, run: Run) -> tuple[str, str]:
    if not (functions := confirmed_functions(finding)):
        raise CasebookError(f'The survey has changed since it found "{finding.check}". Run it again.')
    assert finding.survey and finding.survey.fault
    fault, operator, stack = finding.survey.fault, BY_NAME[finding.survey.operator], run.stack
    witness, edge = fault.witness, finding.boundary
    has_edge = edge and edge.axis == witness.axis and isinstance(edge.last_good, int)
    good = int(edge.last_good or 0) if edge and has_edge else None
    changes: dict[str, dict[str, int | str]] = (
        {f"at most {good:,} along {witness.axis}": {witness.axis: good}} if good else {}
    )
    changes |= {dtype: {"dtype": dtype} for dtype in operator.dtypes if dtype != witness.dtype}
    changes |= {f"the {it} layout": {"layout": it} for it in operator.layouts[:2] if it != witness.layout}
    if stack.emulator:
        seen = f"Found by emulation, not yet confirmed on a card: {stack.label}."
    else:
        seen = f"Seen on {stack.label}, with torch {stack.packages.get('torch')}."
        seen += " That is no ROCm result." * stack.is_control
    libraries = {it.lower() for used in (finding.operators.on_amd.values() if finding.operators else []) for it in used}
    context = {
        "name": name,
        "title": headline(finding),
        "seen": " ".join(seen.split()),
        "operator": operator,
        "backward": finding.survey.backward,
        "fault": fault,
        "witness": witness,
        "good": good,
        "changes": changes,
        "functions": _standing_alone(functions),
        "stack": stack,
        "libraries": sorted(libraries & {"hipblaslt", "rocblas", "miopen", "rocsolver"}),
        "toml": lambda value: json.dumps(value, ensure_ascii=False),
    }
    return TEMPLATES.get_template("chapter.py.txt").render(context), TEMPLATES.get_template("chapter.toml").render(
        context
    )


def _standing_alone(functions: str) -> str:
    """A notebook's own Python may lack torch, so each function imports it."""
    head, _, body = functions.partition("\n\n\n")

    def with_imports(function: re.Match[str]) -> str:
        signature, rest = function[0].split("\n", 1)
        needed = [line for line in head.splitlines() if re.search(rf"\b{line.split()[-1]}\.", rest)]
        return "\n".join([signature, *(f"    {line}" for line in needed), *[""][: len(needed)], rest])

    return re.sub(r"(?ms)^def .*?(?=^\S|\Z)", with_imports, body).rstrip()
