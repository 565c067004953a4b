"""Marks up a built page: a term links to the glossary where it is first used, and a gfx code gets its cards' names."""

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bs4 import BeautifulSoup, NavigableString, Tag
from markupsafe import escape

from casebook.products import product_table

_PAGE = "book/glossary.html"
_TARGET = re.compile(r"(?<![\w-])gfx\d{2}[0-9a-f]{0,2}(?![\w:+'’&-])")
_LONGEST_LIST_WITH_CARDS = 4  # of gfx codes. A longer one would drown in the cards' names
_NOT_PROSE = "a, code, pre, h1, h2, h3, h4, h5, h6, summary, script, label, form, small, span.evidence, span.verdict"


@dataclass(frozen=True)
class Term:
    anchor: str
    pattern: re.Pattern[str]
    meaning: str


def explain_terms(site: Path, pages: Iterable[str]) -> None:
    """Mark the terms and gfx codes on these pages, which lie one folder below the top of `site`."""
    terms = read_terms((site / _PAGE).read_text(encoding="utf-8"))
    for path in (site / page for page in pages):
        page = BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
        for article in page.select("article.bd-article"):
            mark_terms(article, terms)
        path.write_text(str(page), encoding="utf-8")


def read_terms(glossary: str) -> list[Term]:
    """A term for each second-level heading, which lists its forms. Its first sentence is the tooltip."""
    terms = []
    for section in BeautifulSoup(glossary, "html.parser").select("section:has(> h2)"):
        heading, meaning = next(section.select("h2")[0].strings), " ".join(section.select("p")[0].text.split())
        forms = "|".join(f"[{form[0]}{form[0].upper()}]{re.escape(form[1:])}" for form in heading.strip().split(", "))
        # Linux's kernel and a program's stack are not the glossary's.
        pattern = re.compile(rf"(?<![\w/.&-])(?<!Linux )(?<!Linux’s )(?:{forms})(?:e?s)?(?![\w-]| frame| trace)")
        terms.append(Term(str(section["id"]), pattern, re.split(r"(?<=\.) ", meaning)[0]))
    return terms


def mark_terms(article: Tag, terms: list[Term]) -> None:
    unlinked, named = list(terms), set[str]()
    not_prose = {id(text) for tag in article.select(_NOT_PROSE) for text in tag.descendants}
    for text in [it for it in article.descendants if type(it) is NavigableString and id(it) not in not_prose]:
        plain = html.escape(text, quote=False)
        if (marked := _explained_text(plain, [] if text.find_parent("table") else unlinked, named)) != plain:
            text.replace_with(BeautifulSoup(marked, "html.parser"))


def _explained_text(text: str, unlinked: list[Term], named: set[str]) -> str:
    """Takes each term that it links out of `unlinked`, and adds each target that it names to `named`."""
    changes: dict[tuple[int, int], str] = {}
    for term in list(unlinked):
        if (use := term.pattern.search(text)) and not any(a < use.end() and use.start() < b for a, b in changes):
            link = f'href="../{_PAGE}#{term.anchor}" title="{escape(term.meaning)}"'
            changes[use.span()] = f'<a class="term" {link}>{use[0]}</a>'
            unlinked.remove(term)
    codes = list(_TARGET.finditer(text))
    named.update(code[0] for code in codes if len(codes) > _LONGEST_LIST_WITH_CARDS)
    for code in codes:
        if cards := cards_of(code[0]):
            shown = changes.get(code.span(), f'<abbr title="{escape(", ".join(cards))}">{code[0]}</abbr>')
            in_brackets = text[: code.start()].endswith("(") or text[code.end() :].startswith(" (")
            if code[0] not in named and not in_brackets and not any(card in text for card in cards):
                shown += f' <span class="cards">(e.g.&nbsp;{escape(cards[0])})</span>'
            changes[code.span()] = shown
            named.add(code[0])
    for (start, end), markup in sorted(changes.items(), reverse=True):
        text = text[:start] + markup + text[end:]
    return text


def cards_of(code: str) -> list[str]:
    """The products of a target, or of a generation such as gfx12. Those that gamers know come first."""
    targets = [it for name, it in product_table().targets.items() if code in (name, name[:-2])]
    cards = [card for target in targets for card in target.supported + target.others]
    return sorted(dict.fromkeys(cards), key=lambda card: not card.startswith("RX"))
