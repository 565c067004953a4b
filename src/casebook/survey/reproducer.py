"""Makes the record of a survey's fault, from the book's own declarations and a witness's numbers."""

import ast
from dataclasses import replace
from textwrap import indent

from casebook.cases.parameters import code_digest
from casebook.faults.fault import TEMPLATES, Fault
from casebook.runs.causes import Failure
from casebook.runs.records import Boundary, Finding, StackFacts
from casebook.runs.store import slug
from casebook.runs.surveyed import FailedState, Witness
from casebook.stack.probe_source import source_of
from casebook.survey.operators import ALONG_FIRST_AXIS, BY_NAME, Operator
from casebook.worker.survey.workload import Middle, Workload, distinct, pulled_apart, repeated

# A cell's state is stored in words of its own.
FAILURE_OF: dict[FailedState, Failure] = {"wrong": "wrong result", "crashed": "crash", "device error": "error"}


def workload_of(operator: Operator, backward: bool, witness: Witness) -> Workload:
    operator = operator.along_first_axis() if witness.first_axis else operator
    how = witness.sizes, witness.axis, witness.dtype, witness.layout, backward, witness.seed
    return Workload(operator.call, operator.inputs, *how)


def reproducer_functions(operator: Operator, backward: bool, witness: Witness) -> str:
    """The functions of a fault's script. Among them is `reproduce(device)`, which returns a verdict."""
    work = workload_of(operator, backward, witness)
    middle = Middle(*witness.middle) if witness.middle else None
    lines = [*work.input_lines(middle), f"output = {work.call}"]
    poison = [f'torch.full({witness.shape}, float("nan"), dtype=dtype, device=device)  # so that a missing store shows']
    poison = [f'if device != "cpu":\n    {poison[0]}'] if witness.unwritten else []
    if backward:
        which = work.results.index(witness.result) if witness.result in work.results else 0
        lines += [work.signal_line(witness.output_shape, middle), *poison]
        lines.append(f"return torch.autograd.grad(output, [{', '.join(work.results)}], signal)[{which}]")
    else:
        lines[-1:] = [*poison, f"return {work.call}"]
    body = indent("\n".join(lines), "    ")
    helpers = [_plain_source(helper) for helper in (repeated, pulled_apart, distinct) if f"{helper.__name__}(" in body]
    context = {"work": work, "witness": witness, "body": body, "helpers": helpers, "places": _places(witness)}
    return TEMPLATES.get_template("survey-reproducer.py.txt").render(context)


def _plain_source(helper: object) -> str:
    """A helper's source without annotations, which would need imports of their own."""
    module = ast.parse(source_of(helper, inline_library=True))  # type: ignore[arg-type]
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            node.returns, node.body = None, [line for line in node.body if not isinstance(line, ast.Import)]
        elif isinstance(node, ast.arg):
            node.annotation = None
    return "\n\n\n".join(ast.unparse(node) for node in module.body if not isinstance(node, ast.ImportFrom))


def _places(witness: Witness) -> list[str]:
    """The subscripts that the script compares: that of the long result, and that of the short one."""
    long, short = ([":" if it is None else f"{it:_}" for it in at or []] for at in (witness.place, witness.short_place))
    if witness.repeats and (dim := witness.repeats[0]) < min(len(long), len(short)):
        first, (_, stop, step) = witness.short_place[dim] or 0, witness.repeats
        long[dim], short[dim] = f"{first:_}:{stop:_}:{step:_}", f"{first:_}:{first + 1:_}"
    return [f"[{', '.join(indices)}]" if indices else "" for indices in (long, short)]


def fault_of(operator: Operator, backward: bool, witness: Witness, edge: Boundary | None, stack: StackFacts) -> Fault:
    """The fault's record. Its title is made only of validated words and numbers, as it goes into scripts."""
    verb = {"wrong": "is wrong", "crashed": "crashes", "device error": "fails on the device"}[witness.failure]
    where = f"in {witness.dtype}" + ("" if witness.layout == "plain" else f", {witness.layout} layout")
    if edge and edge.axis == witness.axis and isinstance(edge.first_bad, int):
        where = f"from {witness.axis} = {edge.first_bad:,}"
    work = workload_of(operator, backward, witness)
    shapes = ", ".join(f"`{tensor.name}: {tuple(work.shape_of(tensor))}`" for tensor in work.tensors)
    call = f"The call is `{work.call}`{', and its backward pass' * backward}, in {work.dtype}"
    call += f", with a {work.layout} layout" * (work.layout != "plain")
    return Fault(
        f"{'The gradient of ' * backward}{operator.name} {verb} {where}",
        FAILURE_OF[witness.failure],
        stack,
        stack.vendor == "cpu",
        reproducer_functions(operator, backward, witness),
        [f"{call}.\nIts inputs have the shapes {shapes}."],
    )


def stored_fault(finding: Finding, stack: StackFacts) -> Fault | None:
    """A finding's fault, or None unless today's declarations give the very script that the run saw fail."""
    surveyed = finding.survey
    if not (surveyed and surveyed.fault and (operator := BY_NAME.get(surveyed.operator))):
        return None
    witness = surveyed.fault.witness
    if witness.sizes.keys() != operator.axes.keys() or witness.axis not in ("", *operator.axes):
        return None
    if witness.layout not in operator.layouts or 0 in witness.sizes.values():
        return None
    if witness.first_axis and operator.name not in ALONG_FIRST_AXIS:
        return None
    fault = fault_of(operator, surveyed.backward, witness, finding.boundary, stack)
    if code_digest(fault.functions) != surveyed.fault.script:
        return None
    return replace(fault, account=[*fault.account, f"The result: {finding.reason}"], proof=surveyed.fault.proof)


def fault_files(finding: Finding, stack: StackFacts) -> dict[str, str]:
    """The reproducer and the report of a finding that has them, by file name."""
    fault, name = stored_fault(finding, stack), slug(finding.check).replace("-", "_")
    return {f"reproduce_{name}.py": fault.script, f"report_{name}.md": fault.report} if fault else {}
