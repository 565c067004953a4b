"""A chapter's notebook as a download. Away from the book it must carry its own answer, needs and sources."""

import posixpath
import re
from pathlib import Path
from typing import Any

import nbformat

from casebook.cases import Case
from casebook.cases.parameters import case_code, helpers_of
from casebook.project import ROOT

_FRAMEWORKS = ("torch", "tensorflow", "triton", "onnx", "onnxruntime", "bitsandbytes")
_BOOK_LINK = re.compile(r"(?<![\w\]`])\[([^\[\]]+)\]\((?!https?:)([^\s()#]*)(#[\w-]+)?\)")


def files_beside(case: Case) -> list[Path]:
    """A case's helpers with their data, and its own two files if it does not come with the package."""
    scripts = helpers_of(case) + [case.notebook] * (not case.notebook.is_relative_to(ROOT))
    return [path for script in scripts for path in (script, script.with_suffix(".toml")) if path.is_file()]


def notebook_to_download(case: Case, notebook: Any, answers: dict[str, str], address: str) -> str:
    """The notebook as a file. `address` is the published book's, or empty if that is not known."""
    prose = [cell.source for cell in notebook.cells if cell.cell_type == "markdown"]
    headings = [heading for text in [*prose, "## Sources"] for heading in re.findall(r"^#+ (.+)", text, re.M)]

    def markdown(text: str) -> Any:
        return nbformat.v4.new_markdown_cell(_BOOK_LINK.sub(lambda link: _away(link, case, headings, address), text))

    first, *rest = [markdown(cell.source) if cell.cell_type == "markdown" else cell for cell in notebook.cells]
    box = "\n>\n".join(f"> **{label}.** {text}" for label, text in answers.items())
    sources = [f"- <{it.url}> {it.note}" for it in case.reports] + [f"- [{it.title}]({it.url})" for it in case.sources]
    cells = [first, markdown(f"{box}\n\n{_needs(case)}".strip()), *rest]
    cells += [markdown("## Sources\n\n" + "\n".join(sources))] * bool(sources)
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    return str(nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})))


def _away(link: re.Match[str], case: Case, headings: list[str], address: str) -> str:
    """A link within the book as one that works from a download, or else as words."""
    text, page, anchor = link[1], link[2], link[3] or ""
    for heading in [] if page else headings:
        if "#" + re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) == anchor:
            return f"[{text}](#{heading.replace(' ', '-')})"  # Jupyter keeps a heading's capitals
    page = page or ("/book/errors" if anchor.startswith("#error-") else case.name)
    page = posixpath.normpath(posixpath.join("/notebooks", page)).removesuffix(".md")
    return (
        f"[{text}]({address}{page}.html{anchor})" if address else f"{text} (`{posixpath.basename(page)}` in the book)"
    )


def _needs(case: Case) -> str:
    code, beside = "\n".join(case_code(case)), ", ".join(f"`{path.name}`" for path in files_beside(case))
    used = [f"`{name}`" for name in _FRAMEWORKS if re.search(rf'(import |from |stack\(.*"){name}\b', code)]
    needs = [
        "Python 3.11 or newer, with the package `rocm-casebook`. It is not on PyPI: "
        "see [Install](/book/manual/install.md).",
        *[f"For the checks: {', '.join(used)}. A check whose package is missing is skipped."] * bool(used),
        *[f"These files beside it, from the chapter's page: {beside}."] * (not case.notebook.is_relative_to(ROOT)),
    ]
    stack = "The parameter `python` names another Python to test, and `emulate` a card to emulate."
    return "**This notebook needs:**\n\n" + "".join(f"- {need}\n" for need in needs) + f"\n{stack}"
