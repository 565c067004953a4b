"""A hunt's outcome: its ledger, and its JSON."""

from dataclasses import asdict, dataclass

from casebook.faults.ledger import Entry, Ledger
from casebook.hunt.trace import Trace
from casebook.hunt.watch.gaps import UntestedCase, coverage, gaps_in
from casebook.hunt.watch.listener import Watched
from casebook.runs.records import StackFacts


@dataclass(frozen=True)
class Hunt:
    stack: StackFacts
    watched: Watched
    traces: list[Trace]
    untested_cases: list[UntestedCase]
    interrupted: bool
    stack_options: list[str]  # how `casebook run` would name the same stack
    python: str | None  # the command that started it
    rank: int | None = None  # where torchrun has started one hunt for each rank

    @property
    def faults(self) -> list[Trace]:
        return [trace for trace in self.traces if trace.stands]

    @property
    def unconfirmed(self) -> list[Trace]:
        """The alarms that an emulator's own bug would explain as well."""
        return [trace for trace in self.traces if not trace.stands]

    @property
    def ledger(self) -> Ledger:
        entries = [entry_for(trace) for trace in self.traces]
        gaps = gaps_in(self.watched, self.untested_cases, self.stack)
        # A fault ends or stops the script, so beside one the gaps are no further news.
        entries += [gap.settled("unchecked", gap.reason, counts=False) for gap in gaps] if self.faults else gaps
        if self.watched.tally["distinct_checked"] > len(self.watched.alarms):
            entries.append(Entry("the script", "its other judged calls", "passed", coverage(self.watched.tally)))
        return Ledger(entries, self.interrupted)

    def faults_of(self, rank: int) -> list[Trace]:
        return [trace for trace in self.faults if any(rank in alarm.ranks for alarm in (trace.alarm, *trace.also))]

    def as_json(self) -> dict[str, object]:
        ledger, ranks = self.ledger, self.watched.ranks.items()
        return {
            "format": self.stack.format,
            "stack": self.stack.model_dump(),
            "evidence": self.stack.evidence,
            **_watch_as_json(self.watched, self.faults),
            "unconfirmed": [_fault_as_json(trace) | {"doubt": trace.ruling.reason} for trace in self.unconfirmed],
            "untested_cases": [asdict(case) for case in self.untested_cases],
            **({} if self.rank is None else {"rank": self.rank}),
            "ranks": [{"rank": rank, **_watch_as_json(own, self.faults_of(rank))} for rank, own in ranks],
            "problem": None if self.faults else next(iter(ledger.problems), None),
            **ledger.as_json(),
        }


def entry_for(trace: Trace) -> Entry:
    entry, reason = Entry(trace.alarm.name, "its values"), f"{trace.alarm.headline}: {trace.ruling.reason}."
    if trace.stands:
        return entry.settled("failed", reason)
    return entry.settled("unchecked", f"This could not be confirmed as a fault of AMD's kernels: {reason}")


def _watch_as_json(watched: Watched, faults: list[Trace]) -> dict[str, object]:
    script = {"ending": watched.ending, "account": watched.account}
    return {"faults": [_fault_as_json(trace) for trace in faults], **watched.tally, "script": script}


def _fault_as_json(trace: Trace) -> dict[str, object]:
    alarm, rate = trace.alarm, trace.replay and trace.replay.rate
    recipe, call, line, forward = alarm.recipe, alarm.call, alarm.place["line"], alarm.place["forward"]
    return {
        "op": alarm.name,
        "kind": alarm.kind,
        "summary": alarm.summary,
        "location": line and line["location"],
        "code": line and line["code"],
        "forward_location": forward and forward["location"],
        "layer": alarm.place["layer"],
        "ranks": alarm.ranks,
        "compiled": [step["op"] for step in alarm.graph["steps"]] if alarm.graph else None,
        "solver": alarm.judgement.get("solver"),
        "shapes": call["shapes"] if call else [],
        "dtype": call and call["dtype"],
        "device": call and call["device"],
        "sizes": recipe["sizes"] if recipe else {},
        "smallest": trace.sizes if trace.shrunk else None,
        "boundaries": [
            {"axis": edge.axis, "last_good": edge.last_good, "first_bad": edge.first_bad, "with": edge.others}
            | {"exact": edge.exact and alarm.kind != "lost precision"}
            | {"fails_up_to": edge.fails_up_to, "product": edge.product and asdict(edge.product)}
            for edge in trace.edges
        ],
        "islands": [asdict(island) for island in trace.islands],
        "also": [{"op": it.name, "location": it.place["line"] and it.place["line"]["location"]} for it in trace.also],
        "rate": rate and {"failures": rate.failures, "runs": rate.runs},
        "tried": [{"change": test.change, "result": test.result} for test in trace.experiments],
        "workarounds": trace.workarounds,
        "remarks": trace.remarks,
        "known_case": trace.known_case and trace.known_case.case.name,
        "proven": bool(trace.script and trace.script.proof),
        **{role: trace.files.get(role) for role in ("reproducer", "report", "notebook", "tensors")},
    }
