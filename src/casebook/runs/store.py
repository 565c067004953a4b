"""Runs on disk. Every file appears whole or not at all, and a reader trusts none of them."""

import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from casebook.cases import first_complaint, read_text
from casebook.problems import CasebookError
from casebook.runs.records import (
    FORMAT,
    CaseRecord,
    Finding,
    Header,
    NotebookJson,
    Operators,
    StackFacts,
    add_up,
)

LOCAL_RUNS = Path("runs")
MAX_FILE_BYTES = 6_000_000
MAX_RUN_BYTES = 25_000_000  # fifty cases of 500 KB, which is twice the largest notebook

Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class Run:
    folder: Path
    header: Header
    cases: dict[str, CaseRecord]

    @property
    def stack(self) -> StackFacts:
        return self.header.stack

    @property
    def findings(self) -> list[Finding]:
        return [finding for record in self.cases.values() for finding in record.findings]

    @property
    def undecided(self) -> list[str]:
        """The cases that neither showed a fault nor passed. An emulator is silent on a case that did not test it."""
        open_verdicts = ["inconclusive", "skipped", *([None] if self.stack.emulator else [])]
        return [name for name, record in self.cases.items() if record.verdict in open_verdicts]

    @property
    def operators(self) -> Operators | None:
        return add_up(finding.operators for finding in self.findings)

    def notebook_path(self, case: str) -> Path:
        return self.folder / "cases" / f"{case}.ipynb"

    def as_json(self) -> dict[str, Any]:
        findings = [finding.model_dump(mode="json") for finding in self.findings]
        errors = {name: record.error for name, record in self.cases.items() if record.error}
        document = {**self.header.model_dump(mode="json"), "run": str(self.folder), "findings": findings}
        if self.stack.emulator:
            document |= {"operators": self.operators and self.operators.model_dump(), "undecided": self.undecided}
        return document | {"errors": errors}


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "x"


def stack_slug(stack: StackFacts) -> str:
    if stack.is_control:
        return "cpu" if stack.vendor == "cpu" else slug(stack.device)
    return slug(f"{'emulated-' if stack.emulator else ''}{stack.arch or 'amd'}-rocm-{stack.rocm or 'unknown'}")


def new_run_folder(results: Path, label: str) -> Path:
    try:
        results.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CasebookError(f"Runs cannot be stored in {results}: {error.strerror}.") from None
    return results / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{label}-{secrets.token_hex(3)}"


def open_run(folder: Path, stack: StackFacts, name: str | None) -> None:
    """Start the run, or join it: the jobs of a cluster each arrive by themselves."""
    if not folder.exists():
        started, release = datetime.now(UTC), version("rocm-casebook")
        header = Header(format=stack.format, started=started, stack=stack, name=name, casebook=release)
        with whole_folder(folder) as draft:
            write_whole(draft / "run.json", header.model_dump_json(indent=1))
    if (known := load_run(folder).stack) != stack:
        changed = ", ".join(field for field, value in stack if getattr(known, field) != value)
        raise CasebookError(f"This stack differs from that of the run {folder.name} in: {changed}. Start a new run.")


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A draft to fill, which then takes the folder's name in one step. If another got there first, that one stays."""
    draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}")
    draft.mkdir(parents=True)
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def save_case(folder: Path, record: CaseRecord, notebook: NotebookJson) -> None:
    write_whole(folder / "cases" / f"{record.case}.ipynb", json.dumps(notebook, indent=1))
    write_whole(folder / "cases" / f"{record.case}.json", record.model_dump_json(indent=1))


def write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with draft.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_json(path: Path) -> Any:
    if path.is_symlink() or not path.is_file():
        raise CasebookError(f"{path} is missing, or is not a plain file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise CasebookError(f"{path} is larger than a run's file may be ({MAX_FILE_BYTES // 10**6} MB).")
    text = read_text(path)
    try:
        document = json.loads(text, parse_float=_finite, parse_constant=str if path.suffix == ".ipynb" else _finite)
        if "\\ud" in text.lower():
            json.dumps(document, ensure_ascii=False).encode()  # half a surrogate pair could never be written out
    except (ValueError, RecursionError) as error:
        raise CasebookError(f"{path} is damaged: {error}") from None
    return document


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds the number {text[:20]}, which is not finite")
    return number


def load_run(folder: Path) -> Run:
    if not (folder / "run.json").exists():
        raise CasebookError(f"{folder} is not a run: it has no run.json.")
    if folder.joinpath("cases").is_symlink():
        raise CasebookError(f"{folder} is damaged: its cases folder is a link.")
    fields = read_json(folder / "run.json")
    if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
        raise CasebookError(
            f"{folder} has format {fields['format']}, and this release reads {FORMAT}. Upgrade casebook."
        )
    header = _validate(Header, fields, folder / "run.json")
    cases = {}
    for path in sorted((folder / "cases").glob("[!.]*.json")):
        cases[path.stem] = record = _validate(CaseRecord, read_json(path), path)
        if record.case != path.stem:
            raise CasebookError(f"{path} is damaged: it holds the case {record.case}.")
        if foreign := {found.evidence for found in record.findings} & {"device", "emulated"} - {header.stack.evidence}:
            kind = "emulated" if header.stack.emulator else "not emulated"
            raise CasebookError(f"{path} is damaged: its stack is {kind}, but it holds {foreign.pop()} evidence.")
    return Run(folder, header, cases)


def load_runs(folders: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs in these folders, oldest first, and a line for each one that cannot be read."""
    runs, complaints = [], []
    for results in folders:
        if (note := results / "left-out.txt").is_file():
            complaints.append(f"{read_text(note)} published runs, which do not fit in a wheel. Build from a clone.")
        for folder in sorted(results.glob("[!.]*/")):
            try:
                if folder.is_symlink():
                    raise CasebookError(f"{folder} is a link, not a run.")
                if folder.is_dir():
                    runs.append(load_run(folder))
            except (CasebookError, OSError) as error:
                complaints.append(str(error))
    return sorted(runs, key=lambda run: run.header.started), complaints


def _validate(model: type[Record], fields: Any, path: Path) -> Record:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise CasebookError(f"{path} is damaged: {first_complaint(error)}") from None
