"""An inventory, as text for a person and as JSON."""

from collections.abc import Iterator

from casebook.targets.inventory import GpuFile, Inventory
from casebook.targets.target_ids import runs_on, sorted_targets

_FILE_FIELDS = ("path", "targets", "kind", "bundles", "group", "note")


def as_json(inventory: Inventory, gpus: list[str]) -> dict[str, object]:
    return {
        "files": [{name: getattr(file, name) for name in _FILE_FIELDS} for file in inventory.files],
        "need": gpus,
        "missing": sorted({path for gpu in gpus for path in inventory.missing(gpu)}),
        "not_offered": sorted({path for gpu in gpus for path in inventory.not_offered(gpu)}),
        "partial": sorted({file.path for gpu in gpus for file in inventory.partial(gpu)}),
        "undecided": sorted({name for gpu in gpus for name in inventory.undecided(gpu)}),
        "unreadable": [{"path": file.path, "reason": file.reason} for file in inventory.unreadable],
    }


def as_lines(inventory: Inventory, gpus: list[str]) -> Iterator[str]:
    groups = inventory.groups()
    for name, files in groups.items():
        yield f"{name}  ({_describe(files)})"
        yield "    " + (" ".join(_targets(files)) or "no GPU code found")
        if files[0].note:
            yield f"    {files[0].note}"
    if not groups:
        yield f"No AMD GPU code found in {_count(inventory.examined, 'file')}."
        return
    for gpu in gpus:
        yield ""
        yield from _answer(inventory, gpu)


def _answer(inventory: Inventory, gpu: str) -> Iterator[str]:
    groups = inventory.groups()
    missing = inventory.missing(gpu)
    not_offered = inventory.not_offered(gpu)
    apart = sum(files[0].code_elsewhere for files in groups.values())
    judged = len(groups) - apart - len(not_offered)
    if missing:
        yield f"No code for {gpu} in {len(missing)} of {judged}:"
    elif judged:
        yield f"Code for {gpu} is in {judged} of {judged}."
    for name in missing:
        near = [target for target in _targets(groups[name]) if runs_on(target, gpu.partition(":")[0])]
        if any(runs_on(target, gpu) for target in near):
            yield f"    {name}  (needs both a TensileLibrary index and code for it, and has only one)"
        else:
            yield f"    {name}" + (f"  (has only {' '.join(near)})" if near else "")
    if apart:
        yield f"Not checked: {apart} whose GPU code ships apart."
    for name in not_offered:
        yield f"Not counted, as AMD does not make it for {gpu}: {name}"
    for file in inventory.partial(gpu):
        if file.bundles_for(gpu) < file.bundles:
            yield f"Only {file.bundles_for(gpu)} of {file.bundles} bundles have {gpu} in {file.path}"
        if hidden := file.hidden_bundles(gpu):
            yield f"The first kpack for {gpu} lacks {hidden} of {file.bundles} bundles of {file.path}"
            yield "    ROCm 7.14 looks in no other, and fails with hipErrorInvalidImage when one of them is called."
    for name in inventory.needing_xnack(gpu):
        yield f"Runs only with XNACK on (HSA_XNACK=1), so ask for {gpu}:xnack+ if it is: {name}"


def _targets(files: list[GpuFile]) -> list[str]:
    return sorted_targets(target for file in files for target in file.targets)


def _describe(files: list[GpuFile]) -> str:
    if files[0].group != files[0].path:
        return f"{_count(len(files), 'file')}, each for its own GPU"
    return f"{files[0].kind}, {_count(files[0].bundles, 'bundle')}" if files[0].bundles > 1 else files[0].kind


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
