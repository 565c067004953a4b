"""A stack under test, and the outcomes of the probes that run in it."""

import copy
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NotRequired, Self, TypedDict

from pydantic import TypeAdapter

from casebook.problems import CasebookError
from casebook.stack.activity import Activity
from casebook.stack.link import LOST_LINK, Link, LinkError, StackCrashed
from casebook.stack.probe_source import source_of
from casebook.stack.relay import BorrowedLink
from casebook.worker.errors import FAULTY_KINDS, ErrorKind
from casebook.worker.link.messages import ProbeCall, Reply, Request, Status
from casebook.worker.machine.description import describe

Evidence = Literal["device", "emulated", "artifact", "model", "reported"]
Probe = Callable[..., Any]

EMULATOR_PATIENCE = 10  # every time-out is this many times longer on an emulator


@dataclass(frozen=True)
class Outcome:
    """How one probe ended. Only "ok" and "wrong" have a value."""

    status: Status
    value: Any = None
    detail: str = ""
    stderr: str = ""
    seconds: float = 0.0
    evidence: Evidence = "device"
    again: Callable[[], "Outcome"] | None = field(default=None, repr=False, compare=False)  # in a fresh process
    activity: Activity | None = None  # on the book's emulator only
    error_kind: ErrorKind | None = None  # if the probe raised
    exit_status: int | None = None  # if the worker died: negative for a signal

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def finished(self) -> bool:
        return self.status in ("ok", "wrong")

    @property
    def stack_raised(self) -> bool:
        """Whether the probe ended in an error of the device or of a library."""
        return self.error_kind in FAULTY_KINDS

    @property
    def is_timed(self) -> bool:
        """Whether its value is a verdict of the slowdown oracle."""
        return self.get("baseline_seconds") is not None

    @property
    def reason(self) -> str:
        first_line = self.detail.strip().split("\n")[0][:400]
        if self.finished or self.status in ("skipped", "unsupported", "lost"):
            return first_line or self.status
        # What a runtime prints before it aborts comes ahead of Python's own dump.
        last_words = re.split(r"Fatal Python error|Windows fatal exception", self.stderr)[0].strip().split("\n")[-1]
        said = f" ({last_words[:300]})" if self.status == "crashed" and last_words else ""
        return f"{self.status}: {first_line}{said}"

    def get(self, key: str, default: Any = None) -> Any:
        return self.value.get(key, default) if isinstance(self.value, dict) else default

    def says(self, pattern: str) -> bool:
        """Whether the error, or anything that the probe printed, matches this regular expression."""
        return re.search(pattern, f"{self.detail}\n{self.stderr}") is not None


class Stack:
    """A Python with its frameworks, and a device. `preload` is imported once, ahead of all workers."""

    def __init__(
        self,
        python: str | None = None,
        device: str = "cpu",
        *,
        preload: tuple[str, ...] = ("torch",),
        environment: dict[str, str] | None = None,
        timeout: float = 120.0,
        evidence: Evidence = "device",
        fork: bool = True,
        link: Link | BorrowedLink | None = None,
        on_outcome: Callable[[Outcome], None] = lambda _: None,
    ) -> None:
        self.device, self.timeout, self.evidence = device, timeout, evidence
        self._link = link or Link(python, list(preload), environment or {}, fork)
        self._faults: list[ProbeCall] = []
        self.patience = EMULATOR_PATIENCE if evidence == "emulated" else 1
        self._on_outcome = on_outcome
        self._withheld = ""

    def probe(
        self,
        function: Probe,
        /,
        *,
        fresh: bool = False,
        timeout: float | None = None,
        on_report: Callable[[Any], None] | None = None,
        **arguments: Any,
    ) -> Outcome:
        """Call `function(**arguments)` in a worker. With `fresh`, that worker runs nothing else."""

        def again() -> Outcome:
            return self.probe(function, fresh=True, timeout=timeout, on_report=on_report, **arguments)

        if self._withheld:
            return Outcome("skipped", detail=self._withheld, evidence=self.evidence)
        for argument in arguments.values():
            if isinstance(argument, Outcome) and not argument.finished:
                return replace(argument, evidence=self.evidence)
        started = time.perf_counter()
        try:
            reply = self._link.request(self._request(function, arguments, fresh, timeout), on_report)
        except LinkError as error:
            reply = {"status": "lost", "detail": f"{LOST_LINK} ({error.cause})"}
        outcome = _outcome_of(reply)
        if outcome.activity and self.evidence == "device":  # whoever made this stack did not know
            self.evidence, self.patience = "emulated", EMULATOR_PATIENCE
        outcome = replace(outcome, seconds=time.perf_counter() - started, evidence=self.evidence, again=again)
        self._on_outcome(outcome)
        return outcome

    def planted(self, fault: Probe, /, **arguments: Any) -> "Stack":
        """This stack with `fault(**arguments)` run at the start of each worker. Its outcomes are `model` evidence."""
        model = self.prepared(fault, **arguments)
        model.evidence = "model"
        return model

    def prepared(self, setup: Probe, /, **arguments: Any) -> "Stack":
        """This stack with `setup(**arguments)` run at the start of each worker."""
        changed = copy.copy(self)
        changed._faults = [*self._faults, self._call(setup, arguments)]
        return changed

    def withheld(self, reason: str) -> "Stack":
        """This stack with every probe skipped, for this reason."""
        idle = copy.copy(self)
        idle._withheld = reason
        return idle

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, function: Probe, arguments: dict[str, Any]) -> ProbeCall:
        plain = {name: value.value if isinstance(value, Outcome) else value for name, value in arguments.items()}
        return {"source": source_of(function), "name": function.__name__, "arguments": plain, "device": self.device}

    def _request(self, probe: Probe, arguments: dict[str, Any], fresh: bool, timeout: float | None) -> Request:
        call = self._call(probe, arguments)
        seconds = (timeout or self.timeout) * self.patience
        return {"probe": call, "faults": self._faults, "fresh": fresh, "timeout": seconds, "owner": ""}


def _outcome_of(reply: Reply) -> Outcome:
    return Outcome(
        reply["status"],
        reply.get("value"),
        reply["detail"],
        reply.get("stderr", ""),
        activity=TypeAdapter(Activity).validate_python(reply["activity"]) if "activity" in reply else None,
        error_kind=reply.get("error_kind"),
        exit_status=reply.get("exit_status"),
    )


class StackDescription(TypedDict):
    """What `describe` finds, not yet validated. A run stores it as `StackFacts`."""

    vendor: Literal["amd", "nvidia", "cpu"]
    device: str
    arch: str | None
    packages: dict[str, str]
    python: str
    system: str
    rocm: NotRequired[str | None]
    driver: NotRequired[str | None]
    override: NotRequired[str | None]
    emulator: NotRequired[Any]


@dataclass(frozen=True)
class Inspection:
    facts: StackDescription
    devices: list[str]  # "cpu", or each "cuda:N" that fits the facts
    gpus: int


def inspect_stack(python: str | None, device: str = "auto", link: Link | None = None) -> Inspection:
    """Start the stack, choose its device and describe it. Raises CasebookError where either cannot be had."""
    named = re.fullmatch(r"auto|cpu|(?:cuda|rocm|hip|gpu)(:\d{1,3})?", device)
    if not named:
        raise CasebookError(f'There is no device "{device}". Use auto, cpu, cuda or cuda:N (ROCm GPUs are cuda too).')
    wanted = device if device in ("auto", "cpu") else "cuda" + (named[1] or "")
    stack = Stack(python, preload=(), link=link)
    try:
        outcome = _outcome_of(stack._link.request(stack._request(describe, {"wanted": wanted}, True, 180)))
    finally:
        if not link:
            stack.close()
    if not outcome.ok:
        tool = "casebook targets PATH --need GFX" if outcome.says("NoBinaryForGpu") else "casebook doctor"
        failure = StackCrashed if outcome.status == "crashed" else CasebookError
        raise failure(f"The stack cannot start its framework: {outcome.reason}. Run `{tool}`.")
    if outcome.activity and device == "cpu":
        raise CasebookError("That Python runs on the emulator, so it is no CPU control. Leave out --device cpu.")
    if outcome.get("unseen_amd_gpu"):
        raise CasebookError(
            "The stack sees no GPU, though it has an AMD one or a ROCm torch. Run `casebook doctor` for the cause, "
            "or pass --device cpu for a control run."
        )
    if not outcome.get("stack"):
        raise CasebookError(f'There is no device "{device}": the stack sees {outcome.get("gpus")} GPUs. Try cpu.')
    return Inspection(outcome.get("stack"), outcome.get("devices"), outcome.get("gpus"))
