"""Runs cases on one stack from this machine: side by side where it has several GPUs alike."""

import contextlib
import queue
import threading
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from casebook.cases import Case
from casebook.cases.parameters import Parameters, notebook_digest, read_notebook
from casebook.runner.execute import Job, execute, stored_parameters
from casebook.runner.stacks_file import NamedStack
from casebook.runs.records import CaseRecord, StackFacts
from casebook.runs.store import Run, load_run, load_runs, new_run_folder, open_run, save_case, stack_slug
from casebook.stack import inspect_stack
from casebook.stack.relay import Relay
from casebook.terminal import progress


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    parameters: dict[str, Parameters]  # by case
    results: Path
    resume: bool = False
    named: bool = True  # whether the user chose these cases

    def cases_for(self, stack: NamedStack) -> list[Case]:
        left_out = self.left_out(stack)
        return [case for case in self.cases if case.name in (stack.cases or [case.name]) and case.name not in left_out]

    def left_out(self, stack: NamedStack) -> list[str]:
        """Unless it is told to, the emulator runs only the cases that are declared for it."""
        chosen = self.named or stack.cases or stack.emulate is None
        return [] if chosen else [case.name for case in self.cases if not case.emulator]

    def python_for(self, stack: NamedStack) -> str | None:
        needs = [case.emulator for case in self.cases_for(stack) if case.emulator]
        return stack.prepared_python(library for need in needs for library in need.libraries)

    def run_to_resume(self, stack: NamedStack, facts: StackFacts | None = None) -> Run | None:
        runs = load_runs([self.results])[0] if self.resume else []
        return next((run for run in runs[::-1] if run.header.name == stack.name and facts in (None, run.stack)), None)

    def missing(self, stack: NamedStack, run: Run | None) -> list[Case]:
        return [case for case in self.cases_for(stack) if not (run and self._is_done(case, run.cases.get(case.name)))]

    def _is_done(self, case: Case, record: CaseRecord | None) -> bool:
        return (
            record is not None
            and not record.cut_short
            and not record.is_stale(case)
            and record.code == notebook_digest(read_notebook(case))
            and record.parameters == stored_parameters(case, self.parameters[case.name])
        )


def run_stack(stack: NamedStack, plan: Plan, folder: Path | None = None) -> Run:
    """A cluster's job is given the `folder` that it shares with the stack's other jobs."""
    python = plan.python_for(stack)
    with Relay(python) as relay:
        relay.link.on_silence = lambda seconds: progress(f"    Waiting for the stack, {seconds:g} s so far")
        found = inspect_stack(python, stack.device, relay.link)
        facts = StackFacts(**found.facts)
        progress(f"Stack{f' {stack.name}' if stack.name else ''}: {facts.label}" + (", a control" * facts.is_control))
        earlier = plan.run_to_resume(stack, facts)
        folder = earlier.folder if earlier else folder or new_run_folder(plan.results, stack.name or stack_slug(facts))
        open_run(folder, facts, stack.name)
        cases = plan.missing(stack, earlier)
        if earlier:
            progress(f"Resuming {folder}: {len(cases)} of {len(plan.cases_for(stack))} cases are left.")
        _run_jobs([Job(case, plan.parameters[case.name], python, found) for case in cases], relay, folder)
    return load_run(folder)


def _run_jobs(jobs: list[Job], relay: Relay, folder: Path) -> None:
    devices = jobs[0].stack.devices[: len(jobs)] if jobs else []
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)
    stop, failures = threading.Event(), []
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def work(device: str) -> None:
        try:
            while not stop.is_set():
                job = waiting.get_nowait()
                ticket = relay.ticket if device == devices[0] else None  # a link runs one probe at a time
                job = replace(job, stack=replace(job.stack, devices=[device]), relay=ticket)
                name = job.case.name
                progress(f"[{len(jobs) - waiting.qsize()}/{len(jobs)}] {name} on {device}")
                record, notebook = execute(job, partial(_tell, name))
                if not stop.is_set():
                    save_case(folder, record, notebook)
                    _tell(name, outline(record))
        except queue.Empty:
            pass
        except Exception as error:
            failures.append(error)
        finally:
            finished.put(None)

    # Always in threads: on the main one, papermill would take Ctrl-C for itself and go on to the next case.
    threads = [threading.Thread(target=work, args=(device,), daemon=True) for device in devices]
    for thread in threads:
        thread.start()
    try:
        for _ in threads:
            while True:
                with contextlib.suppress(queue.Empty):
                    finished.get(timeout=0.5)  # Windows delivers Ctrl-C only between waits
                    break
    except KeyboardInterrupt:
        stop.set()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                child.terminate()  # a kernel's links close with it, and each stack then ends its own workers
        for thread in threads:
            thread.join(5)
        progress(f"Stopped. The finished cases are in {folder}; --resume runs the rest.")
        raise
    if failures:
        raise failures[0]


def _tell(case: str, text: str) -> None:
    progress(f"    {case}: {text}")


def outline(record: CaseRecord) -> str:
    if record.error:
        return f"stopped after {record.seconds:.0f} s: {record.error}"
    counts = Counter(f"{finding.evidence} {finding.verdict}" for finding in record.findings)
    return f"done in {record.seconds:.0f} s ({', '.join(f'{count} {label}' for label, count in counts.items())})"
