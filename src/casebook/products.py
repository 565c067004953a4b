"""AMD's GPUs by gfx target, and how far each is supported."""

import datetime
import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter


@dataclass(frozen=True)
class Citation:
    title: str
    url: str


@dataclass(frozen=True)
class Target:
    family: str
    supported: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    wheels: Literal["stable", "nightly", "none"] = "stable"

    @property
    def products(self) -> list[str]:
        """The target's products, with those that gamers know first."""
        return sorted(self.supported + self.others, key=lambda product: not product.startswith("RX"))


@dataclass(frozen=True)
class TorchOffer:
    release: str
    archs: list[str]


@dataclass(frozen=True)
class ProductTable:
    checked: datetime.date
    release: str
    torch: TorchOffer
    sources: list[Citation]
    targets: dict[str, Target]


@cache
def product_table() -> ProductTable:
    data = tomllib.loads(Path(__file__).with_name("gpus.toml").read_text(encoding="utf-8"))
    return TypeAdapter(ProductTable).validate_python(data)


def likely_arch(name: str | None) -> str | None:
    """The target of a product name, unless the name is unknown or is shared by two targets."""
    words = _words(name or "")
    archs = {
        arch
        for arch, target in product_table().targets.items()
        if any(_words(product) in words for product in target.supported + target.others)
    }
    return archs.pop() if len(archs) == 1 else None


def _words(name: str) -> str:
    spaced = re.sub(r"\(tm\)|\(r\)|(?<=\d)(?=xt|gre)|(?<=rx)(?=\d)", " ", name.lower())
    return f" {' '.join(re.findall(r'[a-z0-9]+', spaced))} "
