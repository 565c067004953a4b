"""Takes a fault out of a stored survey: as files beside the run, or as a new chapter."""

import json
from pathlib import Path

from casebook.faults.drafts import Draft, write_chapter
from casebook.problems import CasebookError, did_you_mean
from casebook.runs.publication import opened_run
from casebook.runs.records import Finding
from casebook.runs.store import LOCAL_RUNS, Run, load_runs, write_whole
from casebook.survey.operators import BY_NAME
from casebook.survey.reproducer import fault_files, stored_fault

_PROBE = """\
def suspect({parameters}, dtype, layout, seed, device):
    sizes = {{{sizes}}}
    call, inputs = {call}, {inputs}
    options = {{"backward": {backward}, "room": {room}, "seed": seed, "device": device, "pictures": True}}
    verdict = check_call(call, inputs, sizes, "{axis}", dtype, layout, **options)
    return {{"skip": verdict["summary"]}} if "untried" in verdict else verdict"""


def write_fault_files(run: Run) -> list[Path]:
    """Write each fault's reproducer and report beside the run. Its findings can give them again."""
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
    finding, run = faults[check]
    if not (fault := stored_fault(finding, run.stack)):
        raise CasebookError(f'The survey has changed since it found "{check}". Run it again.')
    return write_chapter(_draft(name, finding), fault)


def _draft(name: str, finding: Finding) -> Draft:
    assert finding.survey and finding.survey.fault
    operator, witness, edge = BY_NAME[finding.survey.operator], finding.survey.fault.witness, finding.boundary
    operator, axis = operator.along_first_axis() if witness.first_axis else operator, witness.axis
    good = edge.last_good if edge and edge.axis == axis and isinstance(edge.last_good, int) else None
    changes: dict[str, dict[str, int | str]] = {f"at most {good:,} along {axis}": {axis: good}} if good else {}
    changes |= {dtype: {"dtype": dtype} for dtype in operator.dtypes if dtype != witness.dtype}
    changes |= {f"the {it} layout": {"layout": it} for it in operator.layouts[:2] if it != witness.layout}
    probe = _PROBE.format(
        parameters=", ".join(witness.sizes),
        sizes=", ".join(f'"{size}": {size}' for size in witness.sizes),
        call=json.dumps(operator.call),
        inputs=json.dumps(operator.inputs),
        backward=finding.survey.backward,
        room=operator.room,
        axis=axis,
    )
    signature = {"operators": finding.survey.fault.operators, "dtypes": [witness.dtype]}
    return Draft(
        name=name,
        probe=probe,
        method=[
            "The probe makes that call. `check_call` compares its result with a short call in float64, on the CPU."
        ],
        imports=["from casebook.worker.survey.checking import check_call"],
        sizes=witness.sizes,
        settings={"dtype": witness.dtype, "layout": witness.layout, "seed": witness.seed},
        choices={"dtype": operator.dtypes, "layout": operator.layouts},
        axis=axis if good else None,
        smallest=min(operator.axes[axis].thin, good) if good else 1,
        last_good=good,
        control={axis: good} if good else {"layout": "plain", "dtype": "float32"},
        changes=changes,
        symptom=f"`{operator.call}`: {witness.summary.rstrip('.')}.",
        workaround=f"Keep {axis} at {good:,} or less." if good else "None is known.",
        signature=signature | ({"last_good": good} if good else {}),
        libraries=[it for used in finding.operators.on_amd.values() for it in used] if finding.operators else [],
    )
