from typing import Annotated

import typer


def command(name: Annotated[str, typer.Argument(help="Such as conv-wrong-border.")]) -> None:
    """Start a case: notebooks/NAME.py and its facts, ready to run."""
    import re
    from importlib.resources import files
    from pathlib import Path

    from casebook.cases import NAME_PATTERN, all_cases
    from casebook.problems import CasebookError

    if not re.fullmatch(NAME_PATTERN, name):
        raise CasebookError(f"{name!r} cannot name a case. Use up to 64 lower-case letters, digits and hyphens.")
    notebook, facts = Path("notebooks", f"{name}.py"), Path("notebooks", f"{name}.toml")
    if notebook.exists() or facts.exists() or any(case.name == name for case in all_cases()):
        raise CasebookError(f'There is a case "{name}" already. Choose another name.')
    templates = files("casebook.cases") / "templates"
    notebook.parent.mkdir(exist_ok=True)
    notebook.write_text((templates / "new-case.py.txt").read_text().replace('"NAME"', f'"{name}"'))
    facts.write_text((templates / "new-case.toml").read_text())
    print(f"Wrote {notebook} and {facts}. Try it: casebook run {name}")
