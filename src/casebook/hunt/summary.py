"""A hunt's outcome, for a person."""

import shlex
import textwrap
from pathlib import Path

from casebook.emulator.launcher import as_typed
from casebook.hunt.recipes import spell_sizes
from casebook.hunt.result import Hunt
from casebook.hunt.trace import Trace
from casebook.hunt.watch.alarm import Alarm
from casebook.hunt.watch.gaps import coverage, same_kernel_names
from casebook.runs.records import Operators, emulator_lines

_MOST_LINES = 12


def summary(hunt: Hunt) -> str:
    """The text of a hunt's outcome, all but the last line, which is the ledger's."""
    watched, tally = hunt.watched, hunt.watched.tally
    lines = [line for trace in hunt.faults for line in ["", *_fault_lines(hunt, trace)]]
    lines += ["", *([] if watched.account in hunt.ledger.problems else [watched.account])]
    for rank, own in watched.ranks.items():
        found = ", ".join(trace.alarm.name for trace in hunt.faults_of(rank))
        ending = "" if own.ending == "finished" else f" {own.account}"
        lines.append(f"  Rank {rank}: {f'a fault in {found}; ' if found else ''}{coverage(own.tally)}.{ending}")
    rows = [row for row in tally["unchecked"] if row["cause"] != "on the CPU"]  # those have a line of their own
    rows.sort(key=lambda row: not row["opaque"])
    lines += _listed("Not checked:", [f"{row['op']}{_calls(row['calls'])}: {row['reason']}" for row in rows])
    lines += _listed(
        "Known cases that it could not test:", [it.describe() for it in hunt.untested_cases if hunt.faults]
    )
    if names := same_kernel_names(tally):
        caveat = "Compared only with the same kernel in float64, which would share a slip in its logic"
        lines += textwrap.wrap(f"{caveat}: {names}.", 120, subsequent_indent="  ")
    rough = [f"{row['op']} at {row.get('location', 'an unknown line')}: {row['summary']}" for row in tally["rough"]]
    lines += _listed("Lost a little precision, too little to count as a fault:", rough)
    rank_note = "" if hunt.rank is None else f", rank {hunt.rank}"
    lines.append(f"{hunt.stack.label}{rank_note}." + " This is not a ROCm result." * hunt.stack.is_control)
    lines += emulator_lines(hunt.stack, Operators(**tally["operators"]) if "operators" in tally else None)
    return "\n".join(lines).strip("\n")


def _fault_lines(hunt: Hunt, trace: Trace) -> list[str]:
    line, forward = trace.alarm.place["line"], trace.alarm.place["forward"]
    is_searched = trace.shrunk and not trace.shrunk.is_cut_short
    rows: list[tuple[str, list[str]]] = [
        ("your line", [f"{line['location']}   {line['code']}"] if line else []),
        ("gradient of", [f"{forward['location']}   {forward['code']}"] if forward and forward != line else []),
        ("layer", [trace.alarm.place["layer"] or ""]),
        ("on ranks", [", ".join(map(str, trace.alarm.ranks))]),
        ("call", [_spell_call(trace.alarm)]),
        ("what", [trace.alarm.summary, *trace.remarks]),
        ("edge", trace.edge_lines or (["none: it fails at every size tried"] if is_searched else [])),
        ("smallest", [spell_sizes(trace.sizes)] if trace.shrunk and trace.sizes else []),
        ("workarounds", trace.workarounds),
        ("still fails", ["; ".join(test.change for test in trace.experiments if test.result == "fails")]),
    ]
    if known := trace.known_case:
        rows.append(("known case", [f"{known.case.name}: {known.case.title}", known.case.workaround, known.caveat]))
    if trace.files and trace.script:
        proof = f"run once: {trace.script.proof}" if trace.script.proof else "not proven: it has not been seen to fail"
        script = trace.files["reproducer"]
        python = as_typed(hunt.python) if hunt.stack.emulator and hunt.python else ""
        again = python and f"on the emulator: {python} {shlex.quote(script)}"
        rows += [("reproducer", [script, proof, again]), ("bug report", [trace.files["report"]])]
        if "tensors" in trace.files:
            warning = "Random values do not show the fault, so these are from your script. Look before you share them."
            rows.append(("your tensors", [trace.files["tensors"], warning]))
        if "notebook" in trace.files:
            rows.append(("new chapter", _chapter_commands(hunt, trace)))
    lines = [f"{trace.alarm.headline}"]
    for label, texts in rows:
        lines += [f"  {'' if index else label:<13}{text}" for index, text in enumerate(filter(None, texts))]
    return lines


def _chapter_commands(hunt: Hunt, trace: Trace) -> list[str]:
    notebook = Path(trace.files["notebook"])
    parts = f"{shlex.quote(str(notebook.with_suffix('')))}.*"
    assert trace.alarm.recipe
    on_cpu = ["--device", "cpu"] if trace.alarm.recipe["device"] == "cpu" and hunt.stack.vendor != "cpu" else []
    options = [*hunt.stack_options, *on_cpu]
    return [
        shlex.join(["casebook", "run", str(notebook), *options]),
        "or, to put it in the book:",
        f"mkdir -p notebooks && cp {parts} notebooks",
        f"{shlex.join(['casebook', 'run', notebook.stem, *options])}; casebook build",
    ]


def _spell_call(alarm: Alarm) -> str:
    if not (call := alarm.call):
        return ""
    shapes, more = call["shapes"][:_MOST_LINES], len(call["shapes"]) - _MOST_LINES
    line = f"{', '.join(map(str, shapes))}{f' and {more} more' if more > 0 else ''} on {call['device']}"
    if collective := alarm.collective:
        over = f"over {collective['ranks']} ranks, with {collective['backend']}"
        return f"{line}, {' '.join(filter(None, [collective['reduction'], over]))}"
    return line


def _calls(count: int) -> str:
    return f", {count:,} call{'s' * (count != 1)}" if count else ""


def _listed(heading: str, items: list[str]) -> list[str]:
    more = [f"  and {len(items) - _MOST_LINES} more, which --json lists"] if len(items) > _MOST_LINES else []
    return [heading, *(f"  {item}" for item in items[:_MOST_LINES]), *more] if items else []
