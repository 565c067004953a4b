"""A file of named stacks, oldest release first."""

from pathlib import Path

from pydantic import ValidationError

from casebook.cases import first_complaint
from casebook.cases.text_files import read_toml
from casebook.problems import CasebookError, did_you_mean
from casebook.project import ROOT
from casebook.stack.named import NamedStack


def read_stacks(path: Path, only: list[str] | None = None) -> list[NamedStack]:
    if path == Path("stacks.toml") and not path.exists():
        path = ROOT / path
    if not path.is_file():
        raise CasebookError(f'There is no stacks file "{path}".')
    document = read_toml(path)
    if unknown := sorted(set(document) - {"stacks", "slurm"}):
        raise CasebookError(f'{path} has an unknown table "{unknown[0]}". Write each stack as [stacks.NAME].')
    tables, shared = document.get("stacks"), document.get("slurm", {})
    if not tables or not isinstance(tables, dict) or not isinstance(shared, dict):
        raise CasebookError(f'{path} lists no stacks. Write each as [stacks.NAME], with a line python = "COMMAND".')
    stacks = []
    for name, fields in tables.items():
        try:
            stack = NamedStack.model_validate({**fields, "name": name} if isinstance(fields, dict) else fields)
        except ValidationError as error:
            hint = "A name has only a-z, 0-9 and hyphens; the keys are python, device, emulate, rocm, cases and slurm."
            raise CasebookError(f"{path}, stack {name}: {first_complaint(error)}. {hint}") from None
        stacks.append(stack.model_copy(update={"slurm": shared | stack.slurm}).checked())
    for name in only or []:
        if name not in tables:
            raise CasebookError(f'{path} has no stack "{name}". {did_you_mean(name, list(tables))}')
    return [stack for stack in stacks if not only or stack.name in only]
