from pathlib import Path
from typing import Annotated

import typer


def command(
    name: Annotated[str, typer.Argument(help="Such as conv-wrong-border.")],
    finding: Annotated[
        str | None,
        typer.Option(metavar="CHECK", help='Write it for a fault that the survey found, as in "mm forward".'),
    ] = None,
    run: Annotated[
        Path | None, typer.Option("--run", metavar="RUN", help="The run that found it. Default: the newest in runs/.")
    ] = None,
) -> None:
    """Start a case: notebooks/NAME.py and its facts, ready to run."""
    import re

    from casebook.cases import NAME_PATTERN, all_cases
    from casebook.problems import CasebookError

    if not re.fullmatch(NAME_PATTERN, name):
        raise CasebookError(f"{name!r} cannot name a case. Use up to 64 lower-case letters, digits and hyphens.")
    notebook, facts = Path("notebooks", f"{name}.py"), Path("notebooks", f"{name}.toml")
    if notebook.exists() or facts.exists() or any(case.name == name for case in all_cases()):
        raise CasebookError(f'There is a case "{name}" already. Choose another name.')
    if finding is not None:
        from casebook.survey.handover import chapter_of

        source, declared = chapter_of(name, finding, run)
    elif run:
        raise CasebookError('--run says where a finding is. Name that too, as in --finding "mm forward".')
    else:
        from casebook.faults.drafts import blank_draft, write_chapter

        source, declared = write_chapter(blank_draft(name), None)
    notebook.parent.mkdir(exist_ok=True)
    notebook.write_text(source, encoding="utf-8")
    facts.write_text(declared, encoding="utf-8")
    print(f"Wrote {notebook} and {facts}. Try it: casebook run {name}")
