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
from casebook.cases.parameters import Parameters, case_digest
from casebook.runner.execute import Job, execute, stored_parameters
from casebook.runs.records import CaseRecord, StackFacts
from casebook.runs.store import Run, load_run, load_runs, new_run_folder, open_run, save_case, stack_slug, write_whole
from casebook.stack import inspect_stack
from casebook.stack.named import NamedStack
from casebook.stack.relay import Relay
from casebook.terminal import progress

_COMMAND_FILE = ".command"  # no part of the run, so `add` leaves it behind


@dataclass(frozen=True)
class Plan:
    cases: list[Case]
    parameters: dict[str, Parameters]  # by case
    results: Path
    resume: bool = False
    named: bool = True  # whether the user chose these cases
    overwrite: bool = True  # whether a resumed run's case may be run again, and lose its result
    point: tuple[str, ...] = ()  # in a sweep, the NAME=VALUE pairs that set this plan's run apart
    waiting: tuple[str, ...] = ()  # cases that run only on a stack that lists them

    def mark(self, stack: NamedStack) -> str:
        """What tells this run from one whose Python describes itself alike, and differs in a library or a setting."""
        return " ".join([stack.fingerprint, *self.point])

    def cases_for(self, stack: NamedStack) -> list[Case]:
        left_out = [*self.left_out(stack), *([] if stack.cases else self.waiting)]
        return [case for case in self.cases if case.name in (stack.cases or [case.name]) and case.name not in left_out]

    def left_out(self, stack: NamedStack) -> list[str]:
        """The cases that the emulator skips: those not declared for it, unless the user chose them."""
        chosen = self.named or stack.cases or stack.emulate is None
        return [] if chosen else [case.name for case in self.cases if not case.emulator]

    def python_for(self, stack: NamedStack) -> str | None:
        needs = [case.emulator for case in self.cases_for(stack) if case.emulator]
        return stack.prepared_python(library for need in needs for library in need.libraries)

    def run_to_resume(self, stack: NamedStack, facts: StackFacts | None = None) -> Run | None:
        runs = load_runs([self.results])[0] if self.resume else []
        for run in runs[::-1]:
            same = run.header.name == stack.name and facts in (None, run.stack) and _mark_of(run) == self.mark(stack)
            if same and (self.overwrite or not any(case.name in run.cases for case in self.missing(stack, run))):
                return run
        return None

    def missing(self, stack: NamedStack, run: Run | None) -> list[Case]:
        return [case for case in self.cases_for(stack) if not (run and self._is_done(case, run.cases.get(case.name)))]

    def _is_done(self, case: Case, record: CaseRecord | None) -> bool:
        return (
            record is not None
            and not (record.cut_short or record.has_more)
            and not record.is_stale(case)
            and record.code == case_digest(case)
            and record.parameters == stored_parameters(case, self.parameters[case.name])
        )


def _mark_of(run: Run) -> str | None:
    return (
        file.read_text(encoding="utf-8").removesuffix("\n") if (file := run.folder / _COMMAND_FILE).is_file() else None
    )


def run_stack(stack: NamedStack, plan: Plan, folder: Path | None = None) -> Run:
    """Run one plan on a stack. A cluster's job is given the `folder` that it shares with the stack's other jobs."""
    return run_plans(stack, [plan], folder)[0]


def run_plans(stack: NamedStack, plans: list[Plan], folder: Path | None = None) -> list[Run]:
    """A run for each plan. They differ only in their parameters, and share the stack's GPUs."""
    python = plans[0].python_for(stack)
    with Relay(python) as relay:
        relay.link.on_silence = lambda seconds: progress(f"    Waiting for the stack, {seconds:g} s so far")
        found = inspect_stack(python, stack.device, relay.link)
        facts = StackFacts(**found.facts)
        progress(f"Stack{f' {stack.name}' if stack.name else ''}: {facts.label}" + (", a control" * facts.is_control))
        folders, jobs = [], []
        for plan in plans:
            earlier = plan.run_to_resume(stack, facts)
            own = earlier.folder if earlier else folder or new_run_folder(plan.results, stack.name or stack_slug(facts))
            open_run(own, facts, stack.name)
            write_whole(own / _COMMAND_FILE, plan.mark(stack))
            cases = plan.missing(stack, earlier)
            if earlier:
                progress(f"Resuming {own}: {len(cases)} of {len(plan.cases_for(stack))} cases are left.")
            folders.append(own)
            jobs += [Job(case, plan.parameters[case.name], python, found, None, own, plan.point) for case in cases]
        _run_jobs(jobs, relay, folders[0] if len(folders) == 1 else plans[0].results)
    return [load_run(own) for own in folders]


def _run_jobs(jobs: list[Job], relay: Relay, shown_folder: Path) -> None:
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
                name = " ".join([job.case.name, *job.point])
                progress(f"[{len(jobs) - waiting.qsize()}/{len(jobs)}] {name} on {device}")
                record, notebook = execute(job, partial(_tell, name))
                if not stop.is_set() and job.folder:
                    save_case(job.folder, record, notebook)
                    _tell(name, outline(record))
                    if fault := next((found for found in record.findings if found.shows_fault), None):
                        _tell(name, f"{fault.check}: {fault.reason}")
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
        progress(f"Stopped. The finished cases are in {shown_folder}; --resume runs the rest.")
        raise
    if failures:
        raise failures[0]


def _tell(case: str, text: str) -> None:
    progress(f"    {case}: {text}")


def outline(record: CaseRecord) -> str:
    if record.error:
        return f"stopped after {record.seconds:.0f} s: {record.error}"
    counts = Counter(f"{finding.evidence_in_words} {finding.verdict}" for finding in record.findings)
    return f"done in {record.seconds:.0f} s ({', '.join(f'{count} {label}' for label, count in counts.items())})"
