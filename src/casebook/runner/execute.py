"""Runs one case's notebook through papermill."""

import json
import logging
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from rich.text import Text

from casebook.cases import Case
from casebook.cases.parameters import STACK_PARAMETERS, Parameters, case_digest, declared_parameters, read_notebook
from casebook.chapter.context import RunContext
from casebook.privacy import scrub, scrub_strings, without_secrets
from casebook.project import ROOT
from casebook.runs.exhibits import METADATA_KEY
from casebook.runs.outputs import is_progress
from casebook.runs.records import CaseRecord, Finding, NotebookJson, StackFacts
from casebook.stack import Inspection
from casebook.stack.relay import Ticket
from casebook.worker.oracle import VERSION as ORACLE_VERSION

# Fields that hold names and code, in which a user called "mlp" must not be looked for.
_NOT_SCRUBBED = {
    "image/png",
    "text/html",
    "source",
    "filename",
    "probe",
    "calls",
    "case",
    "kind",
    "evidence",
    "verdict",
    "witness",
    "cells",
    "operator",
    "output_type",
}


@dataclass(frozen=True)
class Job:
    case: Case
    parameters: Parameters
    python: str | None
    stack: Inspection
    relay: Ticket | None = None
    folder: Path | None = None  # of the run that it belongs to
    point: tuple[str, ...] = ()  # of a sweep

    @property
    def journal(self) -> str | None:
        """The file for the notebook's progress. It is no part of the run, so `add` leaves it behind."""
        return str(self.folder.resolve() / ".progress" / f"{self.case.name}.jsonl") if self.folder else None


def stored_parameters(case: Case, chosen: Parameters) -> Parameters:
    """Defaults too, as they may change. The stack is recorded apart."""
    values = declared_parameters(case) | chosen
    return _anonymous({name: value for name, value in values.items() if name not in STACK_PARAMETERS})


def _kernel_manager(context: RunContext) -> type[AsyncKernelManager]:
    """Starts this Python, whatever other kernel the user has installed under the name python3."""
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=ERROR"]
    # As in JupyterLab, the modules beside the notebook can be imported. In hex, since Jupyter expands {names} here.
    folder = os.fsencode(Path(context.notebook).parent).hex()
    find_helpers = f"__import__('sys').path.insert(0, __import__('os').fsdecode(bytes.fromhex('{folder}')))"
    spec = KernelSpec(
        argv=[*argv, "--HistoryManager.enabled=False", f"--IPKernelApp.exec_lines={find_helpers}"],
        env=context.as_environment(),
        language="python",
        display_name="Python 3",
    )
    # Kernels that start side by side may pick the same free port. Linux has sockets that need none, and no file.
    address = {"transport": "ipc", "ip": f"@casebook-{secrets.token_hex(8)}"} if sys.platform == "linux" else {}

    class OwnKernel(AsyncKernelManager):
        kernel_spec = spec

        def __init__(self, **options: Any) -> None:
            super().__init__(**options, **address)

    return OwnKernel


def execute(job: Job, on_progress: Callable[[str], None]) -> tuple[CaseRecord, NotebookJson]:
    """The case's record, and its executed notebook."""
    notebook = read_notebook(job.case)
    digest = case_digest(job.case)
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    context = RunContext(str(job.case.notebook), job.python, job.stack, job.relay, job.journal)
    started, error = time.perf_counter(), None

    def announce(cell: Any, **_: Any) -> None:
        if cell.cell_type == "markdown" and (headings := re.findall(r"^## (.+)", cell.source, re.M)):
            on_progress(headings[-1])

    def pass_on(text: str) -> None:
        if text.strip():
            on_progress(text.strip())

    # What a notebook prints, such as the size of a download, is worth seeing while it waits.
    prints = SimpleNamespace(write=pass_on, flush=lambda: None)

    logging.getLogger("papermill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        source, executed = Path(scratch, "in.ipynb"), Path(scratch, "out.ipynb")
        nbformat.write(notebook, source)
        try:
            papermill.execute_notebook(
                source,
                executed,
                job.parameters,
                progress_bar=False,
                request_save_on_cell_execute=False,
                kernel_manager_class=_kernel_manager(context),
                shutdown_kernel="immediate",
                on_cell_start=announce,
                stdout_file=prints,
                stderr_file=prints,
            )
        except papermill.PapermillExecutionError as failure:
            error = f"{failure.ename}: {failure.evalue}"
        except DeadKernelError:
            error = "the notebook's kernel died"
        result = _storable(json.loads(executed.read_text(encoding="utf-8")))

    exhibits = [
        output.get("metadata", {}).get(METADATA_KEY, {})
        for cell in result["cells"]
        for output in cell.get("outputs", [])
    ]
    findings = [Finding(**exhibit["finding"]) for exhibit in exhibits if exhibit.get("kind") == "finding"]
    if error:
        error = _anonymous(error)[:2000]
        reason, evidence = f"the notebook stopped: {error}", StackFacts(**job.stack.facts).evidence
        findings.append(
            Finding(case=job.case.name, check="notebook", evidence=evidence, verdict="inconclusive", reason=reason)
        )
    record = CaseRecord(
        case=job.case.name,
        code=digest,
        revision=job.case.revision,
        oracle=ORACLE_VERSION,
        parameters=stored_parameters(job.case, job.parameters),
        seconds=round(time.perf_counter() - started, 1),
        findings=findings,
        error=error,
    )
    return record, result


def _storable(notebook: NotebookJson) -> NotebookJson:
    """The executed notebook without papermill's paths or its progress, and with nothing that names this machine."""
    cells = []
    for cell in notebook["cells"]:
        tags = cell["metadata"].get("tags", [])
        if "papermill-error-cell-tag" in tags:
            continue
        seconds = cell["metadata"].get("papermill", {}).get("duration") or 0
        cell["metadata"] = {"tags": tags, "seconds": round(seconds, 2)}
        if "injected-parameters" in tags:
            cell["source"] = _anonymous(cell["source"])
        if "outputs" in cell:
            cell["outputs"] = _anonymous([output for output in cell["outputs"] if not is_progress(output)])
        cells.append(cell)
    return {**notebook, "cells": cells, "metadata": {"kernelspec": notebook["metadata"]["kernelspec"]}}


def _anonymous(value: Any) -> Any:
    def clean(text: str) -> str:
        return scrub(Text.from_ansi(text).plain if "\x1b" in text else text).replace(str(ROOT), "<casebook>")

    return scrub_strings(scrub_strings(value, clean, _NOT_SCRUBBED), without_secrets, {"image/png", "text/html"})
