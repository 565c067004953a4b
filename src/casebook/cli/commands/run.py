from pathlib import Path
from typing import Annotated, Any

import typer

from casebook.cli.options import AsJson, Assignments, Emulate, Python, Results, Rocm, StacksFile


def command(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE]...", help="Names or .py files. Default: every case.")
    ] = None,
    assignments: Assignments = None,
    device: Annotated[str | None, typer.Option(metavar="D", help="auto (the default), cpu, cuda or cuda:N.")] = None,
    python: Python = None,
    results: Results = Path("runs"),
    stacks_file: StacksFile = None,
    only: Annotated[list[str] | None, typer.Option(metavar="STACK", help="Just this stack of the file.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit a job for each stack and case.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Finish each stack's newest run.")] = False,
    as_json: AsJson = False,
    emulate: Emulate = None,
    rocm: Rocm = None,
    declared_only: Annotated[
        bool, typer.Option("--declared-only", help="With --emulate: of the named cases, just those declared for it.")
    ] = False,
    sweeps: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="NAME=A,B,C", help="A run for each value, or each combination of several."),
    ] = None,
) -> None:
    """Run cases on a stack, and store the run."""
    from casebook.cases import all_cases, find_case
    from casebook.cases.parameters import assign_parameters, sweep_points
    from casebook.cli.run_table import print_run, print_sweep, sweep_rows
    from casebook.problems import CasebookError
    from casebook.runner.stacks_file import NamedStack, read_stacks
    from casebook.stack.activated import activated_python
    from casebook.terminal import print_json, progress

    if sweeps and not names:
        raise CasebookError("--sweep needs a case, as in: casebook run mlp-large-batch --sweep width=960,1920")
    cases = list({case.name: case for case in map(find_case, names)}.values()) if names else all_cases()
    waiting = [] if names else [case.name for case in cases if case.kind == "survey"]
    points = sweep_points(sweeps or [], assignments or [])
    parameters = {point: assign_parameters(cases, [*(assignments or []), *point]) for point in points}
    for chosen in (chosen for by_case in parameters.values() for chosen in by_case.values()):
        # The same two things, spelled as parameters.
        device, python = chosen.pop("device", device), chosen.pop("python", None) or python
    if stacks_file and python:
        raise CasebookError("--python and --stacks both name the stack. Give one of them.")
    if stacks_file and (emulate is not None or rocm is not None):
        raise CasebookError("--stacks names the stacks, so --emulate and --rocm go into its file, as emulate and rocm.")
    if only and not stacks_file:
        raise CasebookError("--only picks from a stacks file. Add --stacks FILE.")
    if python is None and emulate is None and not stacks_file:
        python = activated_python()
    flags = NamedStack(name=None, python=python, emulate=emulate, rocm=rocm)
    stacks = read_stacks(stacks_file, only) if stacks_file else [flags]
    stacks = [stack.model_copy(update={"device": device or stack.device}).checked() for stack in stacks]
    for name in {name for stack in stacks for name in stack.cases} - {case.name for case in cases}:
        find_case(name)

    from casebook.runner.running import Plan, run_plans
    from casebook.survey.handover import write_fault_files

    named = bool(names) and not declared_only
    plans = [
        Plan(cases, parameters[point], results, resume, named, point=point, waiting=tuple(waiting)) for point in points
    ]
    plan = plans[0]
    waiting = [name for name in waiting if not any(name in stack.cases for stack in stacks)]
    left_out = sorted({name for stack in stacks for name in plan.left_out(stack)})
    if not (stacks := [stack for stack in stacks if plan.cases_for(stack)]):
        if stacks_file:
            raise CasebookError(f"No stack of {stacks_file} lists these cases.")
        raise CasebookError(f"Not declared for the emulator: {', '.join(left_out)}. So it has nothing to run.")
    done: list[tuple[Plan, Any]] = []
    problems: list[str] = []
    if slurm:
        from casebook.runner.cluster import run_on_slurm

        done, problems = run_on_slurm(stacks, plans)
    for stack in [] if slurm else stacks:
        try:
            done += zip(plans, run_plans(stack, plans), strict=True)
        except CasebookError as error:
            if not stacks_file:
                raise
            problems.append(f"{stack.name}: {error}")  # one missing image must not cost the other stacks
    runs = [run for _, run in done]
    problems += [f"{name} stopped: {case.error}" for run in runs for name, case in run.cases.items() if case.error]
    written = [path for run in runs for path in write_fault_files(run)]

    if as_json:
        documents = [run.as_json() for run in runs]
        findings = [finding for document in documents for finding in document["findings"]]
        matrix = {"format": 1, "stack": None, "findings": findings, "runs": documents}
        notes: dict[str, Any] = {
            "problems": problems,
            "left_out": left_out,
            "not_named": waiting,
            "fault_files": list(map(str, written)),
        }
        notes |= {"sweep": sweep_rows([(it.point, run) for it, run in done])} if sweeps else {}
        print_json((matrix if stacks_file or sweeps or not runs else documents[0]) | notes)
    elif sweeps:
        print_sweep([(it.point, run) for it, run in done])
    for run in [] if as_json or sweeps else runs:
        print_run(run)
        print(f"The run is in {run.folder}")
    for folder in [] if as_json else dict.fromkeys(path.parent for path in written):
        print(f"Each fault's reproducer and report are in {folder}")
        print('To make a chapter of one: casebook new NAME --finding "CHECK"')
    if waiting and not as_json:
        print(f"Not run, as it waits to be named: {', '.join(waiting)}.")
    if left_out and not as_json:
        print(f"The emulator left out these cases, which are not declared for it: {', '.join(left_out)}.")
    for problem in problems:
        progress(f"casebook: {problem}")
    at_fault = any(finding.shows_fault for run in runs for finding in run.findings)
    cut_short = any(case.cut_short for run in runs for case in run.cases.values())
    silent = any(run.checked_nothing for run in runs)
    if silent and not (at_fault or problems):
        progress("casebook: No check reached a verdict on the stack, so this run does not clear it.")
    raise typer.Exit(1 if at_fault else 2 if problems or cut_short or silent else 0)
