"""What a run stores. book/manual/runs.md describes the format; a later release must still read all of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, JsonValue, model_serializer, model_validator

from casebook.cases import NAME_PATTERN, Case
from casebook.cases.history import ReleaseHistory
from casebook.runs.causes import FAILURES, Cause
from casebook.runs.older import cause_from_reason
from casebook.runs.surveyed import Surveyed
from casebook.stack import Evidence
from casebook.stack.activity import Activity
from casebook.worker.oracle import VERSION as ORACLE_VERSION

# Only an emulated run has format 2, so that a release which would take it for a card's refuses it.
FORMAT = 2
EMULATED = "AMD's kernels, emulated"
# These parameters change how long a case waits, what it fetches and whether a check runs, not what a check asks.
INCIDENTAL = {"timeout", "large_downloads", "allow_gpu_reset"}
# A measurement: how much work a notebook left undone when its time ran out.
LEFT_TO_RESUME = "left_to_resume"

Verdict = Literal["reproduced", "clean", "inconclusive", "skipped"]
DECIDED = ("reproduced", "clean")
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Label = Annotated[str, Field(max_length=200)]
NotebookJson = dict[str, Any]  # the file cases/CASE.ipynb or a part of it, in nbformat's layout


class Boundary(BaseModel):
    """The last good and the first bad value on one axis. `last_good` is null where no value was good."""

    axis: Label
    last_good: int | float | Label | None
    first_bad: int | float | Label


class Operators(BaseModel):
    """Where the operators of an emulated check ran."""

    on_amd: dict[Label, dict[Label, int]] = Field(description="Calls, by ATen operator and then by AMD's library.")
    on_cpu: dict[Label, int] = Field(description="Calls that the CPU ran in the device's place. They clear nothing.")

    @property
    def sentences(self) -> list[str]:
        on_amd = [f"{operator} ({', '.join(sorted(self.on_amd[operator]))})" for operator in sorted(self.on_amd)]
        on_cpu = f"Not tested, since the CPU ran them: {', '.join(sorted(self.on_cpu))}."
        return [f"On AMD's kernels: {', '.join(on_amd) or 'nothing'}.", *([on_cpu] if self.on_cpu else [])]


def add_up(counts: Iterable[Activity | Operators | None]) -> Operators | None:
    """Add up where operators ran. None if nothing was counted, as on hardware."""
    known = [count for count in counts if count is not None]
    on_amd: dict[str, Counter[str]] = defaultdict(Counter)
    on_cpu: Counter[str] = Counter()
    for count in known:
        on_cpu.update(count.on_cpu)
        for operator, libraries in count.on_amd.items():
            on_amd[operator].update(libraries)
    return Operators.model_validate({"on_amd": on_amd, "on_cpu": on_cpu}) if known else None


def _later_key(**options: Any) -> Any:
    """A field that is left out when null, as folders and pages are named for digests of the first keys."""
    return Field(default=None, exclude_if=lambda value: value is None, **options)


class Finding(BaseModel):
    """One check's verdict."""

    case: Name
    check: Label
    evidence: Evidence
    verdict: Verdict
    reason: str = Field(default="", max_length=4000)
    cause: Cause | None = _later_key(description="Why it is inconclusive or skipped.")
    boundary: Boundary | None = None
    measurements: dict[str, JsonValue] = {}
    blames_stack: bool = Field(default=True, description="False where reproducing shows a caller's mistake.")
    operators: Operators | None = _later_key()
    survey: Surveyed | None = _later_key()
    releases: list[ReleaseHistory] | None = _later_key(description="Of a search over releases: one for each card.")

    @model_serializer(mode="wrap")
    def _stored(self, dump: Any) -> Any:
        """Write an older run as it was, without the cause that was read from its reason."""
        return {key: value for key, value in dump(self).items() if key != "cause" or key in self.model_fields_set}

    @model_validator(mode="after")
    def _has_reason(self) -> Self:
        if self.verdict in DECIDED:
            return self
        if not self.reason:
            raise ValueError(f"a finding that is {self.verdict} needs a reason")
        vars(self)["cause"] = self.cause or cause_from_reason(self.verdict, self.evidence, self.reason)
        return self

    @property
    def evidence_in_words(self) -> str:
        """The kind of evidence as a reader sees it, where "model" is "planted"."""
        return "planted" if self.evidence == "model" else self.evidence

    @property
    def tests_stack(self) -> bool:
        """A planted fault, an old wheel or a caller's mistake says nothing of this stack."""
        return self.evidence in ("device", "emulated") and self.blames_stack

    @property
    def is_routine(self) -> bool:
        """One of a survey's hundreds of findings that its picture tells well enough."""
        return self.survey is not None and self.verdict in ("clean", "skipped")

    @property
    def shows_fault(self) -> bool:
        """Whether the stack failed, even if not in the way that the case looks for."""
        return self.tests_stack and (self.verdict == "reproduced" or self.cause in FAILURES)

    @property
    def passed(self) -> bool:
        """Whether the result was right, even if the check stopped short of the fault's region."""
        return self.verdict == "clean" or self.measurements.get("passed") is True


class EmulatorFacts(BaseModel):
    """What stood in for the GPU, and whose build of AMD's libraries ran on it."""

    name: Label = Field(description="casebook, or rocjitsu for AMD's own.")
    target: Label | None
    origin: Literal["Debian", "installed"]
    libraries: dict[Label, Label] = Field(default={}, description="Each library's build.")


class StackFacts(BaseModel):
    """What was under test: an AMD GPU, an emulated one, or a control."""

    vendor: Literal["amd", "nvidia", "cpu"]
    device: Label
    arch: Label | None = None
    rocm: Label | None = None
    packages: dict[Label, Label] = {}
    python: Label | None = None
    system: Label | None = None
    emulator: EmulatorFacts | None = _later_key()
    driver: Label | None = _later_key(description="The amdgpu module's version, or that of its kernel.")
    override: Label | None = _later_key(description="HSA_OVERRIDE_GFX_VERSION=VALUE. `arch` is then a pose.")

    @model_validator(mode="after")
    def _emulates_amd(self) -> Self:
        if self.emulator and self.vendor != "amd":
            raise ValueError("only an AMD GPU can be emulated")
        return self

    @property
    def is_amd_hardware(self) -> bool:
        return self.vendor == "amd" and not self.emulator

    @property
    def evidence(self) -> Evidence:
        """What a workload on this stack gives."""
        return "emulated" if self.emulator else "device"

    @property
    def format(self) -> Literal[1, 2]:
        return 2 if self.emulator else 1

    @property
    def build(self) -> str:
        """Whose ROCm an emulator ran."""
        whose = "Debian's build of" if self.emulator and self.emulator.origin == "Debian" else "an installed"
        return f"{whose} ROCm {self.rocm or 'of unknown release'}"

    @property
    def is_control(self) -> bool:
        return self.vendor != "amd"

    @property
    def label(self) -> str:
        if self.is_control:
            return f"CPU ({self.device})" if self.vendor == "cpu" else self.device
        if self.emulator:
            by = "" if self.emulator.name == "casebook" else f" by {self.emulator.name}"
            return f"{EMULATED}{by} ({self.arch or 'unknown target'}, {self.build})"
        posing = f" under {self.override}" if self.override else ""
        return f"{self.device} ({self.arch or 'unknown target'}{posing}), ROCm {self.rocm or 'unknown'}"


def emulator_lines(stack: StackFacts, operators: Operators | None) -> list[str]:
    """What a summary adds on an emulated stack."""
    if not stack.emulator:
        return []
    builds = ", ".join(f"{library} {build}" for library, build in stack.emulator.libraries.items())
    return [
        "No GPU ran this, so it is not a card's result." + (f" Its versions are {builds}." if builds else ""),
        *(operators.sentences if operators else []),
    ]


class Header(BaseModel):
    """The file run.json."""

    format: Literal[1, 2]
    started: AwareDatetime
    stack: StackFacts
    name: Name | None = Field(default=None, description="The stack's name, if it came from a stacks file.")
    casebook: Label = Field(default="", description="The version that wrote the run.")

    @model_validator(mode="after")
    def _format_fits_stack(self) -> Self:
        if self.format != self.stack.format:
            raise ValueError(f"it has format {self.format}, but a run has format 2 if and only if it is emulated")
        return self


class CaseRecord(BaseModel):
    """The file cases/CASE.json. It is written after cases/CASE.ipynb, and marks the case as finished."""

    case: Name
    code: Label = Field(description="A digest of the notebook's code, without its prose and comments.")
    revision: int | None = _later_key(ge=1, description="The case's declared revision. Absent means 1.")
    oracle: int | None = _later_key(ge=1, description="The version of the oracle. Absent means 1.")
    parameters: dict[str, JsonValue] = {}
    seconds: float = Field(ge=0, allow_inf_nan=False)
    findings: list[Finding]
    error: str | None = Field(default=None, max_length=4000, description="Why the notebook stopped early, if it did.")

    @model_validator(mode="after")
    def _findings_are_its_own(self) -> Self:
        if any(finding.case != self.case for finding in self.findings):
            raise ValueError("it holds a finding of another case")
        return self

    @property
    def versions(self) -> tuple[int, int]:
        """Records with the same versions asked the same questions, and judged the answers alike."""
        return self.revision or 1, self.oracle or 1

    def is_stale(self, case: Case) -> bool:
        return self.versions != (case.revision, ORACLE_VERSION)

    @property
    def cut_short(self) -> bool:
        """Whether the notebook stopped or its link was lost, so that another try may say more."""
        return bool(self.error) or any(finding.cause == "lost link" for finding in self.findings)

    @property
    def has_more(self) -> bool:
        return any(finding.measurements.get(LEFT_TO_RESUME) for finding in self.findings)

    @property
    def verdict(self) -> Verdict | None:
        """What the checks of the stack come to."""
        verdicts = {found.verdict for found in self.findings if found.tests_stack}
        order: list[Verdict] = ["reproduced", "inconclusive", "clean", "skipped"]
        return next((verdict for verdict in order if verdict in verdicts), None)

    @property
    def decided(self) -> bool:
        return self.verdict in DECIDED

    @property
    def decided_checks(self) -> set[tuple[str, Evidence]]:
        return {(found.check, found.evidence) for found in self.findings if found.verdict in DECIDED}


def json_schema() -> dict[str, object]:
    from pydantic import TypeAdapter

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A file of a ROCm Casebook run, up to format {FORMAT}",
        **TypeAdapter(Header | CaseRecord).json_schema(),
    }
