"""A hunt's outcome, for a person and for a program."""

import shlex
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from casebook.hunt.known import UntestedCase
from casebook.runs.records import Operators, StackFacts, emulator_lines
from casebook.watching.faults import Fault, spell_sizes
from casebook.watching.listening import Watched
from casebook.worker.watch.messages import Tally

_MOST_LINES = 12


@dataclass(frozen=True)
class Hunt:
    stack: StackFacts
    watched: Watched
    stack_options: list[str]  # how `casebook run` would name the same stack
    python: str | None  # the command that started it
    rank: int | None = None  # where torchrun has started one hunt for each rank
    untested_cases: list[UntestedCase] = field(default_factory=list)

    @property
    def problem(self) -> str | None:
        """Why the hunt cannot vouch for the script, if it found nothing and cannot."""
        watched = self.watched
        if watched.faults:
            return None
        if watched.unconfirmed:
            return "A call went wrong on the emulator, but that could not be confirmed as a fault of AMD's kernels."
        if lacks := watched.tally.get("lacks"):
            return f"The emulator lacks {', '.join(lacks)}, so it cannot vouch for this script."
        if watched.ending != "finished":
            return watched.account
        if self.untested_cases:
            return " ".join(case.describe() for case in self.untested_cases)
        if not watched.tally["calls"]:
            unseen = ", ".join(row["op"] for row in watched.tally["unchecked"])
            elsewhere = f" The hunt cannot see into {unseen}." if unseen else ""
            return f"The script ran no torch operator, so there was nothing to check.{elsewhere}"
        if self.operators and not self.operators.on_amd:
            return "None of the script's operators ran on AMD's kernels, so the emulator says nothing of it."
        return None if watched.tally["checked"] else "None of the script's operators could be checked."

    @property
    def operators(self) -> Operators | None:
        counts = self.watched.tally.get("operators")
        return Operators(**counts) if counts else None

    @property
    def exit_status(self) -> int:
        return 1 if self.watched.faults else 2 if self.problem else 0

    def as_json(self) -> dict[str, Any]:
        watched = self.watched
        return {
            "format": self.stack.format,
            "stack": self.stack.model_dump(),
            "evidence": self.stack.evidence,
            "faults": [_fault_as_json(fault) for fault in watched.faults],
            "unconfirmed": [_fault_as_json(fault) | {"doubt": fault.doubt} for fault in watched.unconfirmed],
            **watched.tally,
            "untested_cases": [asdict(case) for case in self.untested_cases],
            "script": {"ending": watched.ending, "account": watched.account},
            **({} if self.rank is None else {"rank": self.rank}),
            "ranks": [self._rank_as_json(rank, own) for rank, own in watched.ranks.items()],
            "problem": self.problem,
        }

    def _faults_of(self, rank: int) -> list[Fault]:
        return [it for it in self.watched.faults if any(rank in fault.ranks for fault in (it, *it.also))]

    def _rank_as_json(self, rank: int, own: Watched) -> dict[str, Any]:
        faults = [_fault_as_json(fault) for fault in self._faults_of(rank)]
        return {"rank": rank, "faults": faults, **own.tally, "script": {"ending": own.ending, "account": own.account}}

    def _rank_line(self, rank: int, own: Watched) -> str:
        found = ", ".join(fault.name for fault in self._faults_of(rank))
        ending = "" if own.ending == "finished" else f" {own.account}"
        return f"Rank {rank}: {f'a fault in {found}' if found else 'no fault'}. {_coverage(own.tally)}{ending}"

    def as_text(self) -> str:
        watched, tally = self.watched, self.watched.tally
        lines = [line for fault in watched.faults for line in ["", *self._fault_lines(fault)]]
        lines += ["", *([] if self.problem == watched.account else [watched.account])]
        if tally["calls"]:
            lines.append(_coverage(tally))
        lines += [f"  {self._rank_line(rank, own)}" for rank, own in watched.ranks.items()]
        rows = [row for row in tally["unchecked"] if row["cause"] != "on the CPU"]  # those have a line of their own
        rows.sort(key=lambda row: not row["opaque"])
        unchecked = [f"{row['op']}{_calls(row['calls'])}: {row['reason']}" for row in rows]
        doubted = [f"{fault.headline} ({fault.summary}), but {fault.doubt}" for fault in watched.unconfirmed]
        rough = [f"{row['op']} at {row.get('location', 'an unknown line')}: {row['summary']}" for row in tally["rough"]]
        lines += _listed("Inconclusive:", doubted)
        lines += _listed("Not checked:", unchecked)
        if names := dict.fromkeys(name.split(".")[1] for name in tally.get("same_kernel", [])):
            caveat = "Compared only with the same kernel in float64, which would share a slip in its logic"
            lines += textwrap.wrap(f"{caveat}: {', '.join(names)}.", 120, subsequent_indent="  ")
        lines += _listed("Lost a little precision, too little to count as a fault:", rough)
        if self.stack.vendor != "cpu" and tally["calls"] and not tally.get("used_gpu"):
            lines.append("The script never used the GPU, so this says nothing of it.")
        count = len(watched.faults)
        if count or tally["checked"]:
            found = f"{count} fault{'s' * (count > 1)} found" if count else "no fault found"
            if not count and self.operators:
                found += " in what AMD's kernels ran"
            elif not count and any(row["opaque"] for row in rows):
                found += " in what could be checked"
            found += "" if self.rank is None else f" on rank {self.rank}"
            control = " This is not a ROCm result." if self.stack.is_control else ""
            lines.append(f"{self.stack.label}: {found}{' so far' if self.problem else ''}.{control}")
        lines += emulator_lines(self.stack, self.operators)
        return "\n".join(lines).strip("\n")

    def _fault_lines(self, fault: Fault) -> list[str]:
        line, forward = fault.place["line"], fault.place["forward"]
        rows: list[tuple[str, list[str]]] = [
            ("your line", [f"{line['location']}   {line['code']}"] if line else []),
            ("gradient of", [f"{forward['location']}   {forward['code']}"] if forward and forward != line else []),
            ("layer", [fault.place["layer"] or ""]),
            ("on ranks", [", ".join(map(str, fault.ranks))]),
            ("call", [_spell_call(fault)]),
            ("what", [fault.summary, *fault.remarks]),
            ("edge", fault.edge_lines or (["none: it fails at every size tried"] if fault.shrunk else [])),
            ("smallest", [spell_sizes(fault.sizes)] if fault.shrunk and fault.sizes else []),
            ("workarounds", fault.workarounds),
            ("still fails", ["; ".join(test.change for test in fault.experiments if test.result == "fails")]),
        ]
        if case := fault.known_case:
            rows.append(("known case", [f"{case.name}: {case.title}", case.workaround, case.caveat]))
        if fault.files:
            proof = f"run once: {fault.proof}" if fault.proof else "not proven: it has not been seen to fail"
            script = fault.files["reproducer"]
            again = (
                f"on the emulator: {self.python} {shlex.quote(script)}" if self.stack.emulator and self.python else ""
            )
            rows += [("reproducer", [script, proof, again]), ("bug report", [fault.files["report"]])]
            if "tensors" in fault.files:
                warning = (
                    "Random values do not show the fault, so these are from your script. Look before you share them."
                )
                rows.append(("your tensors", [fault.files["tensors"], warning]))
            if "notebook" in fault.files:
                rows.append(("new chapter", self._chapter_commands(fault)))
        lines = [f"{fault.headline}"]
        for label, texts in rows:
            lines += [f"  {'' if index else label:<13}{text}" for index, text in enumerate(filter(None, texts))]
        return lines

    def _chapter_commands(self, fault: Fault) -> list[str]:
        notebook = Path(fault.files["notebook"])
        parts = f"{shlex.quote(str(notebook.with_suffix('')))}.*"
        assert fault.recipe
        on_cpu = ["--device", "cpu"] if fault.recipe["device"] == "cpu" and self.stack.vendor != "cpu" else []
        options = [*self.stack_options, *on_cpu]
        return [
            shlex.join(["casebook", "run", str(notebook), *options]),
            "or, to put it in the book:",
            f"mkdir -p notebooks && cp {parts} notebooks",
            f"{shlex.join(['casebook', 'run', notebook.stem, *options])}; casebook build",
        ]


def _coverage(tally: Tally) -> str:
    judged, judgeable = tally["distinct_checked"], tally["distinct_checkable"]
    line = f"Judged {judged:,} of the {judgeable:,} distinct calls that could be judged"
    if "collectives" in tally:
        return f"{line}, and {tally['collectives_checked']:,} of {tally['collectives']:,} collectives."
    return f"{line}."


def _spell_call(fault: Fault) -> str:
    if not (call := fault.call):
        return ""
    shapes, more = call["shapes"][:_MOST_LINES], len(call["shapes"]) - _MOST_LINES
    line = f"{', '.join(map(str, shapes))}{f' and {more} more' if more > 0 else ''} on {call['device']}"
    if collective := fault.collective:
        over = f"over {collective['ranks']} ranks, with {collective['backend']}"
        return f"{line}, {' '.join(filter(None, [collective['reduction'], over]))}"
    return line


def _calls(count: int) -> str:
    return f", {count:,} call{'s' * (count != 1)}" if count else ""


def _listed(heading: str, items: list[str]) -> list[str]:
    more = [f"  and {len(items) - _MOST_LINES} more, which --json lists"] if len(items) > _MOST_LINES else []
    return [heading, *(f"  {item}" for item in items[:_MOST_LINES]), *more] if items else []


def _fault_as_json(fault: Fault) -> dict[str, Any]:
    recipe, call, line, forward = fault.recipe, fault.call, fault.place["line"], fault.place["forward"]
    return {
        "op": fault.name,
        "kind": fault.kind,
        "summary": fault.summary,
        "location": line and line["location"],
        "code": line and line["code"],
        "forward_location": forward and forward["location"],
        "layer": fault.place["layer"],
        "ranks": fault.ranks,
        "compiled": [step["op"] for step in fault.graph["steps"]] if fault.graph else None,
        "shapes": call["shapes"] if call else [],
        "dtype": call and call["dtype"],
        "device": call and call["device"],
        "sizes": recipe["sizes"] if recipe else {},
        "smallest": fault.sizes if fault.shrunk else None,
        "boundaries": [
            {"axis": edge.axis, "last_good": edge.last_good, "first_bad": edge.first_bad, "with": edge.others}
            | {"exact": edge.exact and fault.kind != "lost precision"}
            | {"fails_up_to": edge.fails_up_to, "product": edge.product and asdict(edge.product)}
            for edge in fault.edges
        ],
        "islands": [asdict(island) for island in fault.islands],
        "also": [{"op": it.name, "location": it.place["line"] and it.place["line"]["location"]} for it in fault.also],
        "rate": fault.rate and {"failures": fault.rate.failures, "runs": fault.rate.runs},
        "tried": [{"change": test.change, "result": test.result} for test in fault.experiments],
        "workarounds": fault.workarounds,
        "remarks": fault.remarks,
        "known_case": fault.known_case and fault.known_case.name,
        "proven": bool(fault.proof),
        **{role: fault.files.get(role) for role in ("reproducer", "report", "notebook", "tensors")},
    }
