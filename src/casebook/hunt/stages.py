"""Takes one alarm through the pipeline: confirm, shrink, try changes, prove."""

from collections.abc import Iterator
from dataclasses import replace

from casebook.cases import Case
from casebook.faults.known import known_case
from casebook.faults.reproducer import prove
from casebook.faults.ruling import rule_on_fault
from casebook.faults.trials import failure_of
from casebook.hunt.compiled import narrowed
from casebook.hunt.experiments import run_experiments
from casebook.hunt.handover import fault_of
from casebook.hunt.replay import Replay
from casebook.hunt.reproducer import forms, plain_form
from casebook.hunt.shrinker import SEARCH_SECONDS, shrink
from casebook.hunt.trace import Reproduction, Trace
from casebook.hunt.watch.alarm import Alarm
from casebook.hunt.watch.session import Session
from casebook.runs.records import StackFacts
from casebook.stack import Outcome, Stack
from casebook.terminal import progress
from casebook.worker.replay.probes import cut_saved_inputs

_REPLACED = (
    "The script, or a package that it imports, put its own function in the place of torch's. "
    "The operators beneath it showed no fault, so look at that function. There is no reproducer."
)
_SURFACED = "The error surfaced here. A GPU works behind the script, so an earlier call may have caused it."
_GRAPH_SECONDS = 300.0  # to compile a reproducer


def first_trace(alarm: Alarm, stack: Stack) -> Trace:
    """What the watch alone has shown. On hardware that is a fault, and on an emulator it still lacks its control."""
    trace = Trace(alarm, rule_on_fault(alarm.summary, Outcome("wrong", evidence=stack.evidence), []))
    if alarm.collective:
        return replace(trace, remarks=["A collective needs all its ranks, so there is no reproducer."])
    if alarm.replaced_by_script:
        return replace(trace, remarks=[_REPLACED])
    if not alarm.recipe and not alarm.graph:
        remarks = [_SURFACED] * (alarm.kind == "error")
        return replace(trace, remarks=[*remarks, "This call cannot be replayed alone, so there is no reproducer."])
    return trace if alarm.graph else replace(trace, script=Reproduction(plain_form(trace)))


def confirmed(trace: Trace, session: Session) -> Trace:
    """Make the call alone in a fresh process, beside a control where it needs one, and rule on it."""
    alarm = trace.alarm
    if not (alarm.recipe and trace.script):
        return trace
    progress(f"Replaying {alarm.name} alone.")
    replay = Replay(session.stack, alarm, alarm.recipe, session.folder)
    if not replay.shows_fault(alone := replay.alone()):
        what = f"was right in all of {alone.get('runs', 1):,} tries" if alone.ok else f"gave no answer ({alone.reason})"
        remark = f"Replayed alone, the call {what}. It may need what the script did before it, or strike only rarely."
        return replace(trace, remarks=[remark])
    replay = replay.calibrated(alone)
    remarks = [f"On the same inputs it comes and goes, as a race does: {replay.rate}."] if replay.rate else []
    if solver := alarm.judgement.get("solver"):
        remarks.append(
            f"A card takes the fastest solver that applies, which may be another. The reproducer asks for {solver}."
        )
    trace = replace(trace, ruling=replay.ruling(alone), replay=replay, failure=alone, remarks=remarks)
    return replace(trace, script=Reproduction(plain_form(trace)))


def stages(trace: Trace, session: Session, cases: list[Case]) -> Iterator[Trace]:
    """The trace after each stage, so that an interrupted hunt keeps the last."""
    facts = session.facts
    if trace.alarm.graph:
        trace = narrowed(trace, session.stack)
        yield replace(trace, script=trace.script and _proved(trace, trace.script, session.stack, facts))
        return
    yield (trace := _with_known_case(confirmed(trace, session), facts, cases))
    if (replay := trace.replay) and (failure := trace.failure):
        shrunk = shrink(replay, failure)
        remark = f"The search was stopped after {SEARCH_SECONDS:g} s, so smaller sizes may fail too."
        trace = replace(trace, shrunk=shrunk, remarks=[*trace.remarks, *[remark] * shrunk.is_cut_short])
        if trace.alarm.kind == "lost precision" and not shrunk.is_gradual:
            trace = replace(trace, alarm=replace(trace.alarm, kind="wrong result"))
        yield (trace := _with_known_case(replace(trace, script=Reproduction(plain_form(trace))), facts, cases))

        experiments, is_cut_short = run_experiments(replay, shrunk, facts.vendor)
        remark = f"The search for workarounds was stopped after {SEARCH_SECONDS:g} s."
        trace = replace(trace, experiments=experiments, remarks=[*trace.remarks, *[remark] * is_cut_short])
        yield (trace := trace if trace.stands else replace(trace, ruling=replay.ruling(failure)))
    if trace.stands and trace.script:
        yield replace(trace, script=_best_script(trace, session.stack, facts))


def _with_known_case(trace: Trace, facts: StackFacts, cases: list[Case]) -> Trace:
    recipe = trace.alarm.recipe
    operators, dtype = ([recipe["family"]], recipe["dtype"]) if recipe else ([], "")
    edges = [(it.last_good, it.first_bad) for edge in trace.edges for it in filter(None, [edge, edge.product])]
    error = "" if trace.alarm.returns else trace.alarm.said or trace.alarm.summary
    return replace(trace, known_case=known_case(cases, facts, operators, dtype, edges, error=error))


def _best_script(trace: Trace, stack: Stack, facts: StackFacts) -> Reproduction:
    """The first form that fails as it should, or else the plainest."""
    alarm, tensors, tried = trace.alarm, None, []
    if alarm.values == "saved" and trace.failure:
        tensors = stack.probe(cut_saved_inputs, recipe=alarm.recipe, sizes=trace.sizes, saved=alarm.saved).value
    for functions in forms(trace, uses_saved=bool(tensors)):
        tried.append(_proved(trace, Reproduction(functions, tensors), stack, facts))
        if tried[-1].proof:
            return tried[-1]
    return tried[0]


def _proved(trace: Trace, script: Reproduction, stack: Stack, facts: StackFacts) -> Reproduction:
    assert trace.alarm.recipe
    outcome = prove(
        stack,
        fault_of(trace, script, facts).script,
        {"inputs.pt": script.tensors} if script.tensors else {},
        device=trace.alarm.recipe["device"],
        timeout=_GRAPH_SECONDS if trace.alarm.graph else None,
    )
    return replace(script, proof=outcome.reason) if failure_of(outcome) == trace.alarm.failure else script
