"""The data behind the two things that a reader can ask of the site: "what is this error?" and "what affects me?"."""

import json
from typing import Any

from casebook.cases import Case
from casebook.cases.known_errors import entries
from casebook.cases.releases import release_name, release_of, release_order
from casebook.cases.standing import Assessment, assess
from casebook.current_release import ROCM
from casebook.doctor.products import product_table
from casebook.runs.known_stacks import observations_on
from casebook.site.evidence import Evidence
from casebook.site.render import with_code_spans

# A reader may have one of these, though no run or report names it.
_COMMON_RELEASES = ("6.1.0", "6.2.0", "6.3.0", "6.4.0", "7.0.0", "7.1.0", "7.2.0", "10.0.0", "10.1.0", ROCM)


def _script(name: str, data: Any) -> str:
    """A script and not JSON, which a book opened from disk could not fetch."""
    return f"window.{name} = {json.dumps(data, separators=(',', ':'))};\n"


def errors_script(cases: list[Case]) -> str:
    titles = {case.name: case.title for case in cases}
    listed = [
        entry.model_dump()
        | {"meaning": with_code_spans(entry.meaning), "fix": with_code_spans(entry.fix)}
        | {"cases": {name: titles[name] for name in entry.cases}}
        for entry in entries(cases)
    ]
    return _script("casebookErrors", listed)


def picker_script(evidence: Evidence) -> str:
    products = product_table()
    faults = [case for case in evidence.cases.values() if case.kind == "fault"]
    from_runs = observations_on(evidence.stacks)
    tested = [(arch, observation.rocm) for (_, arch), found in from_runs.items() for observation in found]
    tested += [(report.arch, report.rocm) for case in evidence.cases.values() for report in case.reports]
    gpus = {arch: [*target.supported, *target.others] for arch, target in products.targets.items()}
    gpus |= {arch: [] for arch in sorted(arch for arch, _ in tested) if arch and arch not in gpus}
    named = {*_COMMON_RELEASES, *(rocm for _, rocm in tested), *(case.scope.fixed_rocm for case in faults)}
    releases = sorted(filter(release_of, set(map(release_name, named))), key=release_order, reverse=True)

    answers: dict[tuple[str, str, str], int] = {}

    def answer(case: Case, arch: str, rocm: str) -> str:
        found = assess(case, arch, rocm, from_runs=from_runs.get((case.name, arch), []))
        note = " ".join(dict.fromkeys(observation.summary for observation in found.emulated))
        return chr(ord("a") + answers.setdefault((_heading(found), found.basis, note), len(answers)))

    # One letter for each case keeps thousands of pairs small.
    grid = {arch: ["".join(answer(case, arch, rocm) for case in faults) for rocm in releases] for arch in gpus}
    cases = [
        {"name": case.name, "title": case.title}
        | {key: with_code_spans(getattr(case, key)) for key in ("affected", "fixed_in", "workaround")}
        for case in faults
    ]
    data = {"gpus": gpus, "releases": releases, "cases": cases, "answers": list(answers), "grid": grid}
    return _script("casebookPicker", data)


def _heading(found: Assessment) -> str:
    """The picker has two headings of its own for what is untested."""
    if found.standing == "untested" and found.basis == "emulated":
        return "right when emulated"
    return "depends" if found.depends_on_packages else found.standing
