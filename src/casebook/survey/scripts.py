"""Writes a fault's reproducer and its report, from the book's own declarations and a witness's numbers."""

import ast
from textwrap import indent

from jinja2 import Environment, PackageLoader, StrictUndefined

from casebook.cases.parameters import code_digest
from casebook.faults.reproducer import Brief, write_script
from casebook.runs.records import Finding, StackFacts
from casebook.runs.store import slug
from casebook.runs.surveyed import Witness
from casebook.stack.probe_source import source_of
from casebook.survey.operators import BY_NAME, Operator
from casebook.worker.survey.workload import Middle, Workload, distinct, pulled_apart, repeated

TEMPLATES = Environment(
    loader=PackageLoader("casebook.survey"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def workload_of(operator: Operator, backward: bool, witness: Witness) -> Workload:
    how = witness.sizes, witness.axis, witness.dtype, witness.layout, backward, witness.seed
    return Workload(operator.call, operator.inputs, *how)


def reproducer_functions(operator: Operator, backward: bool, witness: Witness) -> str:
    """Among them is `reproduce(device)`, which returns a verdict."""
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
    context = {"work": work, "witness": witness, "body": body, "helpers": helpers, "index": _index}
    return TEMPLATES.get_template("reproducer.py.txt").render(context)


def _plain_source(helper: object) -> str:
    """Without annotations, which would need imports of their own."""
    module = ast.parse(source_of(helper, inline_library=True))  # type: ignore[arg-type]
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            node.returns, node.body = None, [line for line in node.body if not isinstance(line, ast.Import)]
        elif isinstance(node, ast.arg):
            node.annotation = None
    return "\n\n\n".join(ast.unparse(node) for node in module.body if not isinstance(node, ast.ImportFrom))


def _index(place: list[int | None]) -> str:
    return "[" + ", ".join(":" if index is None else f"{index:_}" for index in place) + "]" if place else ""


def confirmed_functions(finding: Finding) -> str | None:
    """None unless today's declarations give the very script that the run saw fail."""
    surveyed = finding.survey
    if not (surveyed and surveyed.fault and (operator := BY_NAME.get(surveyed.operator))):
        return None
    witness = surveyed.fault.witness
    if witness.sizes.keys() != operator.axes.keys() or witness.axis not in ("", *operator.axes):
        return None
    if witness.layout not in operator.layouts or 0 in witness.sizes.values():
        return None
    functions = reproducer_functions(operator, surveyed.backward, witness)
    return functions if code_digest(functions) == surveyed.fault.script else None


def fault_files(finding: Finding, stack: StackFacts) -> dict[str, str]:
    """The reproducer and the report of a finding that has them, by file name."""
    if not (functions := confirmed_functions(finding)):
        return {}
    assert finding.survey and finding.survey.fault
    fault, operator = finding.survey.fault, BY_NAME[finding.survey.operator]
    work = workload_of(operator, finding.survey.backward, fault.witness)
    title = headline(finding)
    script = write_script(functions, "reproduce", [{}], Brief(title, "cpu" if stack.vendor == "cpu" else "cuda"))
    shapes = {tensor.name: tuple(work.shape_of(tensor)) for tensor in work.tensors}
    context = {"finding": finding, "fault": fault, "work": work, "shapes": shapes, "stack": stack}
    report = TEMPLATES.get_template("report.md").render(context, title=title, script=script)
    name = slug(finding.check).replace("-", "_")
    return {f"reproduce_{name}.py": script, f"report_{name}.md": report}


def headline(finding: Finding) -> str:
    """Made only of validated words and numbers, as it goes into scripts."""
    assert finding.survey and finding.survey.fault
    witness, edge = finding.survey.fault.witness, finding.boundary
    subject = f"The gradient of {finding.survey.operator}" if finding.survey.backward else finding.survey.operator
    verb = {"wrong": "is wrong", "crashed": "crashes", "device error": "fails on the device"}[witness.failure]
    if edge and edge.axis == witness.axis and isinstance(edge.first_bad, int):
        return f"{subject} {verb} from {witness.axis} = {edge.first_bad:,}"
    return f"{subject} {verb} in {witness.dtype}" + ("" if witness.layout == "plain" else f", {witness.layout} layout")
