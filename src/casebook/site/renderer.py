"""Turns data into HTML. Everything passes through templates that escape, as a run may be a stranger's."""

import hashlib
import re
import string
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from casebook.cases.releases import release_of, release_order
from casebook.current_release import ROCM
from casebook.figures.numbers import number_text, plain_numbers
from casebook.products import product_table
from casebook.runs.outputs import Picture
from casebook.runs.records import EMULATED, Finding, StackFacts
from casebook.site.standings import conditions_of, span
from casebook.survey.reproducer import fault_files


def with_code_spans(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(plain_numbers(text)))))


def escape_markdown(text: str) -> str:
    """Escape a piece of a line for Markdown, and keep its outer spaces."""
    return "".join(f"\\{letter}" if letter in string.punctuation else letter for letter in re.sub(r"\s+", " ", text))


def raw_block(html: str) -> str:
    # With no backtick inside, nothing can close the fence.
    return f"```{{raw}} html\n{html.strip().replace('`', '&#96;')}\n```"


def _measure(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_measure, value[:40]))
    return (
        number_text(value, 4) if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)[:500]
    )


def _card(arch: str) -> str:
    """The best-known product of a target."""
    target = product_table().targets.get(arch)
    return target.products[0] if target else arch or "GPU not named"


class Renderer:
    """Renders the macros of templates/, for pages one folder below the top of `site`, where it stores their files."""

    def __init__(self, site: Path) -> None:
        self.site = site
        self._environment = Environment(
            loader=PackageLoader("casebook.site"),
            autoescape=True,
            undefined=StrictUndefined,
            auto_reload=False,
        )
        self._environment.filters |= {"code_spans": with_code_spans, "measure": _measure, "stored": self._store_picture}
        self._environment.filters["handed_over"] = self._store_fault_files
        self._environment.filters |= {"conditions": conditions_of, "span": span, "card": _card}
        self._environment.filters["newest_first"] = lambda releases: sorted(releases, key=release_order, reverse=True)
        self._environment.globals |= {"current": ROCM, "products": product_table(), "release_of": release_of}
        self._environment.globals["emulated_label"] = EMULATED
        self._environment.tests["picture"] = lambda value: isinstance(value, Picture)

    def html(self, macro: str, *arguments: Any) -> str:
        template, name = macro.split(".")
        return str(getattr(self._environment.get_template(f"{template}.html").module, name)(*arguments))

    def block(self, macro: str, *arguments: Any) -> str:
        return raw_block(html) if (html := self.html(macro, *arguments)).strip() else ""

    def store(self, path: str, content: str | bytes) -> str:
        """Add a file to the site, and return the link to it."""
        (self.site / path).parent.mkdir(parents=True, exist_ok=True)
        (self.site / path).write_bytes(content.encode() if isinstance(content, str) else content)
        return f"../{path}"

    def _store_fault_files(self, finding: Finding, stack: StackFacts) -> list[tuple[str, str, str]]:
        """Add a survey fault's files to the site, and return the name, the link and the text of each."""
        files = fault_files(finding, stack)
        folder = hashlib.sha256(repr(files).encode()).hexdigest()[:16]
        return [(name, self.store(f"downloads/{folder}/{name}", text), text) for name, text in files.items()]

    def _store_picture(self, picture: Picture) -> str:
        return self.store(f"figures/{hashlib.sha256(picture.png).hexdigest()[:16]}.png", picture.png)
