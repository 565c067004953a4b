"""Sends a matrix of stacks and cases to Slurm, one job for each pair."""

import contextlib
import io
import itertools
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import submitit

from casebook.cases import load_case
from casebook.cases.parameters import Parameters
from casebook.problems import CasebookError
from casebook.runner.plans import Plan, outline, run_stack
from casebook.runs.store import Run, load_run, new_run_folder
from casebook.stack.named import NamedStack
from casebook.terminal import progress

POLL_SECONDS = 2.0


def run_on_slurm(stacks: list[NamedStack], plans: list[Plan]) -> tuple[list[tuple[Plan, Run]], list[str]]:
    """Each plan's run on each stack, and a line for each job that left nothing."""
    if not shutil.which("sbatch"):
        raise CasebookError("--slurm needs Slurm's sbatch on the PATH. Run this on the cluster's login node.")
    folders, problems = [], []
    pending: dict[str, tuple[Any, Path, str]] = {}
    try:
        for stack, plan in itertools.product(stacks, plans):
            try:
                plan.python_for(stack)  # fetches here, as a compute node may have no network
            except CasebookError as error:
                problems.append(f"{stack.name or 'the stack'}: {error}")
                continue
            earlier = plan.run_to_resume(stack)
            folder = earlier.folder if earlier else new_run_folder(plan.results, stack.name or "slurm")
            folders.append((plan, folder))
            for case in plan.missing(stack, earlier):
                label = f"{' '.join([case.name, *plan.point])} on {stack.name or 'the stack'}"
                arguments = (stack, case.notebook, plan.parameters[case.name], folder.resolve(), plan.point)
                try:
                    job = _submit(stack, f"casebook-{case.name}", plan.results / ".slurm", arguments)
                except submitit.core.utils.FailedJobError as error:
                    said = [line for line in str(error).splitlines() if line.strip()]
                    problems.append(f"Slurm refused {label}: {said[-1] if said else 'it gave no reason'}")
                    continue
                pending[label] = job, folder, case.name
                progress(f"Submitted {label} as job {job.job_id}")
        total = len(pending)
        while pending:
            time.sleep(POLL_SECONDS)
            queued = _jobs_in_queue()
            for label, (job, folder, name) in list(pending.items()):
                if queued is None or job.job_id in queued:
                    continue
                del pending[label]
                if problem := _problem(job):
                    problems.append(f"{label}: {problem}")
                progress(
                    f"[{total - len(pending)}/{total}] {label}: {problem or outline(load_run(folder).cases[name])}"
                )
    except KeyboardInterrupt:
        for job, _, _ in pending.values():
            job.cancel(check=False)
        progress(f"Stopped, and cancelled {len(pending)} jobs. --resume submits what is missing.")
        raise
    return [(plan, load_run(folder)) for plan, folder in folders if folder.exists()], list(dict.fromkeys(problems))


def _submit(stack: NamedStack, name: str, logs: Path, arguments: tuple[Any, ...]) -> Any:
    # Every key is an sbatch option, so the file can say whatever a site needs.
    options: dict[str, Any] = {"time": 30, "cpus-per-task": 4, "mem": "16G"}
    options |= {} if stack.device == "cpu" or stack.emulate else {"gres": "gpu:1"}
    options |= {key.replace("_", "-"): value for key, value in stack.slurm.items()}
    options = {key: value for key, value in options.items() if value not in ("", False)}
    executor = submitit.SlurmExecutor(logs, max_num_timeout=0)
    executor.update_parameters(job_name=name, time=options.pop("time", 30), additional_parameters=options, wckey=None)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return executor.submit(_run_one, *arguments)


def _jobs_in_queue() -> set[str] | None:
    """The queued jobs, or None while the controller is silent. submitit's own sacct needs an accounting database."""
    answer = subprocess.run(["squeue", "--me", "--noheader", "--format=%i"], capture_output=True, text=True)
    return set(answer.stdout.split()) if answer.returncode == 0 else None


def _problem(job: Any) -> str:
    # A shared file system may show the result a moment after the job has gone.
    for _ in range(10):
        if job.paths.result_pickle.exists():
            try:
                return str(job.result())
            except (submitit.core.utils.FailedJobError, submitit.core.utils.UncompletedJobError):
                break
        time.sleep(0.5)
    return f"the job ended early; see {job.paths.stderr}"


def _run_one(stack: NamedStack, notebook: Path, parameters: Parameters, folder: Path, point: tuple[str, ...]) -> str:
    """Run one case on the compute node, where alone the stack can be described. Returns a problem, or nothing."""
    try:
        case = load_case(notebook)
        run_stack(stack, Plan([case], {case.name: parameters}, folder.parent, point=point), folder)
    except CasebookError as error:
        return str(error)
    return ""
