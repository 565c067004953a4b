"""A fault as it is handed over, whichever tool found it: its reproducer and its bug report."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from casebook.faults.reproducer import write_script
from casebook.runs.causes import Failure
from casebook.runs.records import StackFacts

TEMPLATES = Environment(
    loader=PackageLoader("casebook.faults"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class Fault:
    title: str
    failure: Failure
    stack: StackFacts
    on_cpu: bool  # whether the call ran there, whatever else the stack has
    functions: str  # Python that defines `reproduce(device)`, which returns what a probe does
    account: Sequence[str] = ()  # paragraphs of Markdown
    proof: str = ""  # what the script printed as it failed in a fresh process
    experiments: Sequence[tuple[str, str]] = ()  # each change to the call, with its result

    @property
    def may_reset_gpu(self) -> bool:
        return self.failure == "crash" and not self.on_cpu

    @property
    def script(self) -> str:
        return write_script(self.functions, title=self.title, on_cpu=self.on_cpu, may_reset_gpu=self.may_reset_gpu)

    @property
    def report(self) -> str:
        return TEMPLATES.get_template("report.md").render(fault=self, stack=self.stack)
