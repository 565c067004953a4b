"""All that is known: the runs gathered by stack, upstream's reports, and the tables computed from both."""

import re
from collections import Counter
from functools import cached_property

from nbformat import NotebookNode

from casebook.cases import Case
from casebook.cases.parameters import read_notebook
from casebook.problems import CasebookError
from casebook.runs.known_stacks import CaseResult, Observations, gather, observations_on
from casebook.runs.outputs import StoredCell, read_cells
from casebook.runs.store import Run
from casebook.runs.table import findings_table
from casebook.site.marks import Marks
from casebook.site.outline import in_groups
from casebook.site.standings import Standings


class Tables:
    def __init__(self, cases: list[Case], runs: list[Run]) -> None:
        """Gather `runs`, which come oldest first, and put the cases in the book's order."""
        self.notebooks: dict[str, NotebookNode] = {case.name: read_notebook(case) for case in cases}
        self.stacks = gather(cases, runs)
        self.findings = findings_table(self.stacks, cases)
        self.marks = Marks(self.findings, cases)
        shown = self.findings.query("verdict == 'reproduced' and evidence not in ('model', 'reported')")
        real = set(shown.case)
        at_fault = Counter(shown.query("evidence != 'artifact' and blames_stack == True").case)

        def rank(case: Case) -> tuple[bool, bool, int, int]:
            """What real software has shown comes first, and then what more people have met."""
            return case.name not in real, case.name not in at_fault, -len(case.reports), -at_fault[case.name]

        ranked = sorted(cases, key=rank)
        self.groups = in_groups(ranked)
        self.cases = {case.name: case for group in [*self.groups.values(), ranked] for case in group}
        self.complaints: list[str] = []  # a line for each stored notebook that could not be read
        for stack in self.stacks:  # in the book's order
            stack.results = {name: stack.results[name] for name in self.columns if name in stack.results}

    def stored_cells(self, result: CaseResult) -> list[StoredCell]:
        """The result's notebook. It is empty if it is damaged, or if a wheel had no room for it."""
        try:
            return read_cells(result.run.notebook_path(result.record.case))
        except CasebookError as error:
            self.complaints.append(str(error))
            return []

    @cached_property
    def columns(self) -> list[str]:
        """The book's cases, then any that only a run knows."""
        return [*self.cases, *sorted({name for stack in self.stacks for name in stack.results} - set(self.cases))]

    @cached_property
    def observations(self) -> Observations:
        return observations_on(self.stacks)

    @cached_property
    def standings(self) -> Standings:
        return Standings(self.cases.values(), self.observations)

    def fixed_in(self, case: Case, upstream: str) -> str:
        """What the book has measured of a fix, and apart from that what `upstream` says."""
        measured = self.standings.searched(case)
        return f"{measured} Upstream: {upstream}" if measured and upstream else measured or upstream

    def fix_for_a_card(self, case: Case) -> str:
        """The same under the label "Fix", where every way to say that there is none reads alike."""
        no_fix = r"^(?:Unknown|No release is known to (?:fix it|have the fix))\b"
        return self.fixed_in(case, re.sub(no_fix, "No fix known", case.fixed_in or "Unknown."))
