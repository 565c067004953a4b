"""The book's contents and settings: ours, or those of a team that has its own in the working folder."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from casebook.cases import Case, read_text
from casebook.problems import CasebookError
from casebook.project import ROOT

_PAGE_SUFFIXES = (".md", ".rst", ".ipynb")
_ALL_CASES = {"glob": "notebooks/*"}  # the part that has this becomes a part for each group
GROUPS = {
    "wrong": "Wrong results",
    "crash": "Crashes",
    "set-up": "It does not start on the GPU",
    "slow": "Slowness",
    "survey": "Look for new faults",
}


@dataclass(frozen=True)
class Outline:
    contents: dict[str, Any]  # _toc.yml
    settings: dict[str, Any]  # _config.yml
    is_teams: bool

    @property
    def pages(self) -> list[str]:
        """Names without a suffix, or patterns, in the book's order."""
        return [re.sub(r"\.(md|rst|ipynb|py)$", "", name) for name in _names(self.contents)]

    @property
    def address(self) -> str:
        """Where the book is published, or empty if that is not known."""
        return str((self.settings.get("html") or {}).get("baseurl") or "").strip().rstrip("/")

    @property
    def repository(self) -> str:
        """The repository that the settings name, or empty."""
        return str((self.settings.get("repository") or {}).get("url") or "")

    def lists(self, page: str) -> bool:
        return any(fnmatch(page, name) for name in self.pages)

    def place(self, cases: list[Case]) -> None:
        """Give a place to each case that has none. A team's contents may leave ours out, unless they have our Cases."""
        parts = self.contents.get("parts") or [self.contents]
        place = next(
            (n for n, part in enumerate(parts) if "caption" in part and _ALL_CASES in part.get("chapters", [])), None
        )
        if place is not None:
            del parts[place]
            unlisted = [case for case in cases if not self.lists(f"notebooks/{case.name}")]
            groups = in_groups(unlisted)
            parts[place:place] = [{"caption": title, "chapters": _files(group)} for title, group in groups.items()]
            lessons = [part for part in parts if any(name.startswith("notebooks/hello") for name in _names(part))]
            part, wanted = (lessons or parts)[-1], [case for case in unlisted if case.kind == "lesson"]
        else:
            part = next((part for part in parts if part.get("caption") == "Cases"), parts[-1])
            wanted = [
                it for it in cases if not (self.lists(f"notebooks/{it.name}") or it.notebook.is_relative_to(ROOT))
            ]
        if wanted:
            part.setdefault("sections" if "sections" in part else "chapters", []).extend(_files(wanted))

    def copy_pages(self, source: Path) -> None:
        """Our pages, and over them the team's: its book/ folder, its logo and whatever else its contents name."""
        shutil.copytree(ROOT / "book", source / "book", copy_function=shutil.copyfile)
        if self.is_teams and Path("book").is_dir():
            shutil.copytree("book", source / "book", copy_function=shutil.copyfile, dirs_exist_ok=True)
        patterns = [page + suffix for page in self.pages if self.is_teams for suffix in _PAGE_SUFFIXES]
        for pattern in filter(None, [*patterns, self.settings.get("logo")]):
            if Path(str(pattern)).is_absolute() or ".." in Path(str(pattern)).parts:
                raise CasebookError(f'The book cannot include "{pattern}", which is outside the working folder.')
            for path in Path().glob(str(pattern)):
                if path.is_file() and not (source / path).with_suffix(".md").exists():
                    (source / path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, source / path)

    def write(self, source: Path) -> None:
        """Write the contents. Pages that they leave out become orphans, so that links hold."""
        for path in source.rglob("*.md"):
            text = read_text(path)
            if not self.lists(path.relative_to(source).with_suffix("").as_posix()) and "\norphan: " not in text:
                rest = text[4:] if text.startswith("---\n") else f"---\n{text}"
                path.write_text(f"---\norphan: true\n{rest}", encoding="utf-8")
        contents = re.sub(r"(file: notebooks/[\w-]+)\.py$", r"\1", yaml.safe_dump(self.contents), flags=re.M)
        (source / "_toc.yml").write_text(contents, encoding="utf-8")


def in_groups(cases: list[Case]) -> dict[str, list[Case]]:
    """The cases by the title of their symptom's group, in their own order. A lesson has none."""

    def group_of(case: Case) -> str:
        return case.kind if case.kind in ("lesson", "survey") else case.group or ("wrong" if case.silent else "crash")

    groups = {title: [case for case in cases if group_of(case) == name] for name, title in GROUPS.items()}
    return {title: group for title, group in groups.items() if group}


def _files(cases: list[Case]) -> list[dict[str, str]]:
    return [{"file": f"notebooks/{case.name}"} for case in cases]


def read_outline() -> Outline:
    from sphinx_external_toc.parsing import MalformedError, parse_toc_data

    is_teams = Path("_toc.yml").is_file() and Path.cwd().resolve() != ROOT
    contents = _read(path := Path("_toc.yml") if is_teams else ROOT / "_toc.yml")
    try:
        parse_toc_data(contents)
    except (MalformedError, TypeError, ValueError) as error:
        raise CasebookError(f"{path} is not a Jupyter Book's table of contents: {error}") from None
    settings = _read(ROOT / "_config.yml")
    if Path("_config.yml").is_file():
        settings = _merged(settings, _read(Path("_config.yml"))) | {"execute": settings["execute"]}
    return Outline(contents, settings, is_teams)


def _read(path: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise CasebookError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(document, dict):
        raise CasebookError(f"{path} must hold lines of `key: value`.")
    return document


def _merged(ours: Any, theirs: Any) -> Any:
    """Our settings under theirs. Lists are joined, so that the pages keep their styles and scripts."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list):
        return ours + [item for item in theirs if item not in ours]
    return ours if theirs is None else theirs


def _names(entry: dict[str, Any]) -> Iterator[str]:
    yield from (str(entry[key]) for key in ("root", "file", "glob") if key in entry)
    for key in ("parts", "chapters", "sections", "subtrees", "entries"):
        for child in entry.get(key) or []:
            yield from _names(child)
