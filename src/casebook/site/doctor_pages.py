"""The book's error index and table of GPUs, as MyST pages made from the data that `doctor` uses."""

import re
from itertools import cycle, groupby

from casebook.cases import Case
from casebook.cases.error_index import BY_KIND, IndexEntry, entries
from casebook.cases.facts import KnownError
from casebook.doctor.advice import SLOT, all_advice
from casebook.doctor.matcher import UNKNOWN
from casebook.products import product_table
from casebook.site.renderer import escape_markdown
from casebook.worker.machine import INTEGRATED

_SHARED_BY = 20  # a step that suits this many entries is printed once, at the end


def error_index(cases: list[Case]) -> str:
    titles = {case.name: case.title for case in cases}
    blocks = [
        "# Error index",
        "Find your message on this page, or let [`casebook doctor FILE`](/book/manual/doctor.md) find it in a log. "
        "The most basic come first, so if you have several, start with the one nearest the top. "
        "In a fix, GFX stands for [your GPU's target](/book/guide/gpus.md), "
        "and a word such as PACKAGE for the one in your log. "
        "If a fix does not help, try the steps under [Any other error](#any-other-error). "
        "The fixes come from the linked threads and documents, and have not been rerun on AMD hardware.",
    ]
    if silent := [case for case in cases if case.silent]:
        blocks += ["## Faults with no message", "\n".join(map(_symptom, silent))]
    for topic, group in groupby(entries(cases), key=lambda entry: entry.topic):
        blocks.append(f"## {topic}")
        blocks += ["These headings are not messages. Each describes errors that come in many wordings."] * (
            topic == BY_KIND
        )
        blocks += [_section(entry, titles) for entry in group]
    blocks += ["## Any other error", _prose(UNKNOWN.fix), _steps(UNKNOWN), _sources(UNKNOWN)]
    return "\n\n".join(blocks) + "\n"


def gpu_table() -> str:
    table = product_table()
    header = [
        f"| Product | Target | Family | Status | PyTorch for ROCm {table.torch.release} |",
        "|---|---|---|---|---|",
    ]
    rows: dict[bool, list[str]] = {False: header.copy(), True: header.copy()}
    for arch, target in table.targets.items():
        offered = "yes" if arch in table.torch.archs else "not listed"
        status_of_others = {"stable": "wheels only", "nightly": "nightly only", "none": "no wheels"}[target.wheels]
        for products, status in ((target.supported, "supported"), (target.others, status_of_others)):
            if products:
                cells = [
                    f'<a href="../../cards/{arch}.html">{", ".join(products)}</a>',
                    f"`{arch}`",
                    target.family,
                    status,
                    offered,
                ]
                rows[arch in INTEGRATED].append(f"| {' | '.join(cells)} |")
    sources = "\n".join(f"- [{source.title}]({source.url})" for source in table.sources)
    cards, integrated = "\n".join(rows[False]), "\n".join(rows[True])
    return f"""# Find your GPU's target

ROCm knows a GPU by its *gfx target*, such as `gfx1100`. Compiled code runs only on the targets that it was built for,
so you need yours to install anything.

| Status | Meaning |
|---|---|
| supported | In AMD's list of products for ROCm {table.release}, the newest that this book has read. |
| wheels only | Not in that list, but AMD builds wheels for the target. They may install and still fail. |
| nightly only | The same, but only in `https://nightly.repo.amd.com/rocm/whl-next/`. |
| no wheels | It needs ROCm 6.4 or older, with its own libraries. [ROCm 7 refuses it](#error-polaris-refused). |

This guide installs ROCm {table.torch.release}. The last column says whether AMD gives a command
that installs PyTorch for your target in that release.

## Cards

{cards}

## Integrated GPUs

The Radeon 840M and 820M are each sold with two targets, so ask the machine.

{integrated}

**Check.** `casebook doctor` prints the target once the driver is loaded, and so does `rocminfo | grep gfx`.

**If yours is missing**, look in AMD's
[compatibility matrix](https://rocm.docs.amd.com/en/latest/compatibility/compatibility-matrix.html): later releases add
products. If it is not supported, read [what an override can and cannot do](/book/guide/devices.md).

Next, [install the driver](/book/guide/linux.md), or [set up Windows](/book/guide/windows.md).

## Sources

Read on {table.checked}.

{sources}
"""


def _section(entry: IndexEntry, titles: dict[str, str]) -> str:
    heading = escape_markdown if entry.topic == BY_KIND else _code
    blocks = [f"(error-{entry.id})=\n### {heading(entry.strings[0])}"]
    if entry.line_shows and entry.topic != BY_KIND:
        blocks.append("That is an example, and other wordings count too.")
    if entry.strings[1:]:
        blocks.append("Also printed as " + " or ".join(map(_code, entry.strings[1:])) + ".")
    if entry.also:
        blocks.append("It comes with " + " and ".join(map(_code, entry.also)) + ".")
    blocks += ["**Harmless.** " * entry.harmless + _prose(entry.meaning), f"**Fix.** {_prose(entry.fix)}"]
    blocks += filter(None, [_steps(entry)])
    names = [*entry.cases, *(step.case for step in all_advice() if entry.id in step.errors and step.case in titles)]
    blocks += [f"**Chapter.** [{escape_markdown(titles[name])}](/notebooks/{name})" for name in filter(None, names)]
    return "\n\n".join([*blocks, _sources(entry)])


def _steps(entry: KnownError) -> str:
    """The advice for particular programs, cards and systems, folded where there is much."""
    steps = [step for step in all_advice() if entry.id in step.errors and step.text]
    if entry.id == "worked-before":  # its step for an unknown system covers those for each system
        steps = [step for step in steps if "!linux" in step.when]
    else:
        steps = [step for step in steps if "worked-before" not in step.when]
    steps = [step for step in steps if len(step.errors) < _SHARED_BY or entry.id in (UNKNOWN.id, "worked-before")]
    items = "\n".join(
        f"- {_prose(re.sub(SLOT, lambda slot: slot[1].upper(), step.text))}"
        + (f" ({_link(step.source)})" if step.source else "")
        for step in steps
    )
    return f":::{{dropdown}} By program, card and system\n{items}\n:::" if len(steps) > 2 else items


def _sources(entry: KnownError) -> str:
    return f"Source: {', '.join(map(_link, [entry.source, *entry.more]))}. Id: `{entry.id}`."


def _link(url: str) -> str:
    text = url.split("/")[2]
    if thread := re.match(r"https://github\.com/([\w.-]+/[\w.-]+)(?:/(?:issues|pull)/(\d+))?", url):
        text = thread[1] + (f" #{thread[2]}" if thread[2] else "")
    return f"[{escape_markdown(text)}](<{url}>)"


def _symptom(case: Case) -> str:
    chapter = f"[{escape_markdown(case.title)}](/notebooks/{case.name})"
    return f"- {chapter}. {_prose(case.symptom)} **Fix.** {_prose(case.workaround)}"


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"


def _prose(text: str) -> str:
    """Escape text for Markdown, and keep only its `code spans` and its addresses."""
    pieces = re.split(r"`([^`]+)`|(https://[\w./-]*\w)", text.strip())
    forms = cycle([escape_markdown, _code, lambda address: f"<{address}>"])
    return "".join(form(piece) for piece, form in zip(pieces, forms, strict=False) if piece)
