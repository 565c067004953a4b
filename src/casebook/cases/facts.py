"""The cases: each is a notebook `NAME.py`, with its facts in `NAME.toml` beside it."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from casebook.cases.text_files import read_text, read_toml
from casebook.problems import CasebookError, did_you_mean
from casebook.project import NAME_PATTERN, ROOT


def _valid_range(text: str) -> str:
    SpecifierSet(text)
    return text


Url = Annotated[str, Field(pattern=r"^https://[^\s<>\"]+$")]
VersionRange = Annotated[str, AfterValidator(_valid_range)]


class _Facts(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Source(_Facts):
    title: str
    url: Url


class UpstreamReport(_Facts):
    """What an upstream thread says of one stack. An empty field means that the thread does not say."""

    url: Url
    verdict: Literal["reproduced", "clean"]
    arch: str = ""
    rocm: str = ""
    note: str = ""


class KnownError(_Facts):
    """An entry of the error index, shared or a case's own. It matches text with any of `strings` and all of `also`."""

    id: str = Field(pattern=NAME_PATTERN)
    strings: list[str] = Field(min_length=1)
    also: list[str] = []
    meaning: str
    fix: str
    source: Url
    harmless: bool = False
    topic: str = "Faults with a chapter"
    more: list[Url] = []  # further sources
    explained_by: list[str] = []  # it stays silent when one of these entries matches too
    # The index fills these in, so a file may not.
    cases: list[str] = Field(default=[], max_length=0, exclude=True)
    refines: list[str] = Field(default=[], max_length=0, exclude=True)  # the shared entries of the case that owns it


class Scope(_Facts):
    """The stacks that upstream ties the fault to."""

    archs: list[str] = []  # empty: not tied to an architecture
    rocm: VersionRange | list[VersionRange] | None = None  # releases known to have it; None: unknown; "": any
    fixed_rocm: str | None = None
    packages: dict[str, VersionRange] = {}  # for a fault that lives in a framework's build
    system: Literal["", "Linux", "Windows"] = ""  # the only one that has it
    also: str = ""  # something else that it needs. No run records that, so no clean run can clear the fault


class EmulatorNeeds(_Facts):
    """Declared by a case that the emulator can run."""

    libraries: list[Literal["hipblaslt", "rocblas", "miopen", "rocsolver"]]
    quick: bool = False  # one of the few that `scripts/run` emulates


class FaultySizes(_Facts):
    """Calls in which the product of these axes is over a limit. An axis may be a pattern, such as "batch*"."""

    axes: list[str] = Field(min_length=1)
    over: int
    dtypes: list[str] = []


class HuntSignature(_Facts):
    """How `casebook hunt` knows this fault."""

    operators: list[str] = []
    dtypes: list[str] = []
    last_good: int | None = None
    tiles: int | None = None  # the last good size is this many tiles, of a height that varies with the shape
    sizes: list[FaultySizes] = []  # a hunt gives no all-clear if it leaves such a call unjudged


class Limits(_Facts):
    """The values that a parameter may take, beyond having its default's type."""

    min: int | float | None = None
    max: int | float | None = None
    choices: list[str | int] = []


class Case(_Facts):
    name: str = Field(pattern=NAME_PATTERN)
    notebook: Path
    title: str
    revision: int = Field(default=1, ge=1)  # raised when a check changes its meaning, which makes stored runs stale
    # A "mistake" is the caller's, and a "lesson" is a first model: neither is a ROCm fault. A "survey" looks for new
    # faults, and runs only when it is named.
    kind: Literal["fault", "mistake", "lesson", "survey"] = "fault"
    symptom: str = ""
    affected: str = ""
    fixed_in: str = ""
    workaround: str = ""
    group: Literal["wrong", "crash", "set-up", "slow"] | None = None  # of the menu. Default: wrong if silent, or crash
    keywords: str = ""  # more words by which a reader may search for it
    silent: bool = False  # it gives wrong results or is slow, and prints nothing
    beyond_emulators: str = ""  # why a pass on an emulator proves nothing, as with a race, a hang or a slowdown
    main_checks: list[str] = []  # any one of these gives the case its verdict; empty: its first check of the stack
    needs_gpu: bool = False  # its checks of the stack mean nothing on a CPU
    may_reset_gpu: bool = False  # its reproducer can crash a GPU, so it waits for a flag
    scope: Scope = Scope()
    hunt: HuntSignature = HuntSignature()
    emulator: EmulatorNeeds | None = None
    reports: list[UpstreamReport] = []
    sources: list[Source] = []
    message_ids: list[str] = []  # entries of the shared error index that lead here
    messages: list[KnownError] = []  # entries that this case adds to it
    parameters: dict[str, Limits] = {}


def load_case(notebook: Path) -> Case:
    facts_file = notebook.with_suffix(".toml")
    try:
        facts = read_toml(facts_file) if facts_file.exists() else {"title": notebook.stem}
        return Case.model_validate({**facts, "name": notebook.stem, "notebook": notebook.resolve()})
    except ValidationError as error:
        raise CasebookError(f"{facts_file}: {first_complaint(error)}") from None


def all_cases() -> list[Case]:
    """The book's cases, and those of a `notebooks` folder here, which win on a shared name."""
    scripts = [*(ROOT / "notebooks").glob("*.py"), *Path("notebooks").glob("*.py")]
    notebooks = {path.stem: path for path in scripts if _is_case(path)}
    return [load_case(notebooks[name]) for name in sorted(notebooks)]


def _is_case(notebook: Path) -> bool:
    """Whether a script has facts and opens a case, unlike a helper or another project's script."""
    try:
        return notebook.with_suffix(".toml").is_file() and _opens_a_case(notebook)
    except OSError:
        return False


def _opens_a_case(notebook: Path) -> bool:
    return "open_case" in read_text(notebook)


def find_case(name_or_path: str) -> Case:
    if name_or_path.endswith(".py"):
        if not Path(name_or_path).is_file():
            raise CasebookError(f'There is no notebook "{name_or_path}".')
        if not _opens_a_case(Path(name_or_path)):
            raise CasebookError(
                f"{name_or_path} is not a case, as it never calls open_case. "
                f"To check a script of your own: casebook hunt {shlex.quote(name_or_path)}"
            )
        return load_case(Path(name_or_path))
    cases = {case.name: case for case in all_cases()}
    if name_or_path not in cases:
        raise CasebookError(f'There is no case "{name_or_path}". {did_you_mean(name_or_path, list(cases))}')
    return cases[name_or_path]


def first_complaint(error: ValidationError) -> str:
    complaint = error.errors()[0]
    place = ".".join(map(str, complaint["loc"]))
    return f"{place}: {complaint['msg']}" if place else complaint["msg"]
