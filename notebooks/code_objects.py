"""Which libraries have GPU code for which targets, as a chapter tells and draws it."""

import os
import struct
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from casebook import Chapter, Evidence
from casebook.figures import draw_marks
from casebook.targets import GpuFile, Inventory, scan, sorted_targets


def show_targets(case: Chapter, libraries: Mapping[str, GpuFile], gpu: str, evidence: Evidence) -> None:
    """A grid of libraries by targets. It is the fault's picture if one has no code for `gpu`."""
    if not libraries:
        return
    processor = gpu.partition(":")[0]
    codes = [code.partition(":")[0] for file in libraries.values() for code in file.targets]
    marks = {
        name: {target: "✓" * bool(file.bundles_for(target)) for target in sorted_targets([processor, *codes])}
        | {processor: "✓" if file.bundles_for(gpu) else "✗"}
        for name, file in libraries.items()
    }
    lacking = [" ".join(name.split()) for name, row in marks.items() if row[processor] == "✗"]
    caption = f"A tick marks code for a target. A cross marks a library with none for {gpu}."
    alt = f"A grid of libraries by GPU targets. Without {gpu}: {', '.join(lacking) or 'none'}."
    case.figure(draw_marks, marks, "GPU target", caption=caption, alt=alt, evidence=evidence, lead=bool(lacking))


def name_lacking(case: Chapter, loaded: Mapping[str, int]) -> None:
    """Say which of the libraries that the stack loaded, given by path and size, have no code for its GPU."""
    arch = case.facts.arch
    if case.facts.is_control or not arch:
        case.say("This run has no AMD GPU of a known target, so there is nothing to look for in its libraries.")
        return
    # The stack may be in a container or on another machine, where the same path is another file.
    here = [Path(path) for path, size in loaded.items() if os.path.isfile(path) and os.path.getsize(path) == size]
    kernels = [path.parent / "rocblas" / "library" for path in here if path.name.startswith("librocblas")]
    found = Inventory([file for path in {*here, *filter(Path.is_dir, kernels)} for file in scan(path).files])
    if found.files:
        lacking = sorted("/".join(Path(path).parts[-2:]) for path in found.missing(arch))
        answer = f"These have no code for {arch}: {', '.join(lacking)}." if lacking else "Each has code for it."
        case.say(f"Loaded libraries with GPU code: {len(found.groups())}. {answer}", evidence="device")
    else:
        advice = f"Run `casebook targets FOLDER --need {arch}` on the stack's own files."
        case.say(f"None of the stack's GPU libraries can be read from here. {advice}", evidence="device")


def scan_stand_ins(builds: Mapping[str, Sequence[str]]) -> dict[str, GpuFile]:
    """For each name, a bundle with a real list of these targets and one byte of code, as the scanner reads it."""
    with tempfile.TemporaryDirectory() as folder:
        for name, targets in builds.items():
            labels = [f"hipv4-amdgcn-amd-amdhsa--{target}".encode() for target in targets]
            entries = b"".join(struct.pack("<QQQ", 4096, 1, len(label)) + label for label in labels)
            bundle = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(labels)) + entries
            Path(folder, name).write_bytes(bundle.ljust(4097, b"\0"))
        return {Path(file.path).name: file for file in scan(folder).files}
