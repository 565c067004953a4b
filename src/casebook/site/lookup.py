"""The data behind the two things that a reader can ask of the site: "what is this error?" and "what affects me?"."""

import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from casebook.cases import Case, release_of
from casebook.cases.known_errors import entries
from casebook.current_release import ROCM
from casebook.doctor.products import product_table
from casebook.site.evidence import Evidence, release_name, release_order
from casebook.site.render import with_code_spans

# A reader may have one of these, though no run or report names it.
_COMMON_RELEASES = ("6.1.0", "6.2.0", "6.3.0", "6.4.0", "7.0.0", "7.1.0", "7.2.0", "10.0.0", "10.1.0", ROCM)


def _script(name: str, data: Any) -> str:
    """A script and not JSON, which a book opened from disk could not fetch."""
    return f"window.{name} = {json.dumps(data, separators=(',', ':'))};\n"


def errors_script(cases: list[Case]) -> str:
    titles = {case.name: case.title for case in cases}
    listed = [
        asdict(entry)
        | {"meaning": with_code_spans(entry.meaning), "fix": with_code_spans(entry.fix)}
        | {"cases": {name: titles[name] for name in entry.cases}}
        for entry in entries(cases)
    ]
    return _script("casebookErrors", listed)


def picker_script(evidence: Evidence) -> str:
    products = product_table()
    faults = [case for case in evidence.cases.values() if case.kind == "fault"]
    # A run on a card outranks a report; then come the emulator, and what follows from the case's scope.
    # A card that only posed as the target says nothing of the real one.
    known = {
        (row.arch, row.rocm, name): (cell.verdict, "reported" if cell.reported else "measured")
        for row in [*evidence.reported, *evidence.measured]
        for name, cell in row.cells.items()
        if cell.verdict in ("reproduced", "clean") and not cell.partial and not cell.override
    }
    emulated: dict[tuple[str, str, str], list[tuple[str, str]]] = defaultdict(list)
    for row in evidence.emulated:
        for name, cell in row.cells.items():
            if cell.verdict in ("reproduced", "clean") and not cell.partial:
                ran = f" in {', '.join(row.ran[name])}" if row.ran[name] and cell.verdict == "clean" else ""
                emulated[row.arch, row.rocm, name].append((cell.verdict, f"{row.label}: {cell.verdict}{ran}."))
    gpus = {arch: [*target.supported, *target.others] for arch, target in products.targets.items()}
    gpus |= {arch: [] for arch, _, _ in sorted([*known, *emulated]) if arch and arch not in gpus}
    tested = [rocm for _, rocm, _ in [*known, *emulated]]
    named = {*_COMMON_RELEASES, *tested, *(case.scope.fixed_rocm for case in faults)}
    releases = sorted(filter(release_of, set(map(release_name, named))), key=release_order, reverse=True)

    answers: dict[tuple[str, str, str], int] = {}

    def answer(case: Case, arch: str, rocm: str) -> str:
        standing: str = case.standing(arch, rocm)
        verdict, basis = known.get((arch, rocm, case.name), ("", "inferred"))
        on_emulator = emulated.get((arch, rocm, case.name), [])
        if verdict:
            standing = "affected" if verdict == "reproduced" else "fixed" if standing == "fixed" else "not affected"
        elif any(found == "reproduced" for found, _ in on_emulator):
            standing, basis = "affected", "emulated"
        elif on_emulator and standing == "untested":  # a pass there never overrules what follows from upstream
            standing, basis = "right when emulated", "emulated"
        elif standing == "untested" and case.scope.packages and arch in (case.scope.archs or [arch]):
            standing = "depends"
        note = " ".join(text for _, text in on_emulator)
        return chr(ord("a") + answers.setdefault((standing, basis, note), len(answers)))

    # One letter for each case keeps thousands of pairs small.
    grid = {arch: ["".join(answer(case, arch, rocm) for case in faults) for rocm in releases] for arch in gpus}
    cases = [
        {"name": case.name, "title": case.title}
        | {key: with_code_spans(getattr(case, key)) for key in ("affected", "fixed_in", "workaround")}
        for case in faults
    ]
    data = {"gpus": gpus, "releases": releases, "cases": cases, "answers": list(answers), "grid": grid}
    return _script("casebookPicker", data)
