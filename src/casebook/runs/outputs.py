"""Reads a stored notebook as data: exhibits, plain text and PNG pictures, and nothing that could run."""

import base64
import io
import itertools
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from casebook.problems import CasebookError
from casebook.runs.exhibits import EXHIBIT, METADATA_KEY, Exhibit, Figure, NotebookOnly
from casebook.runs.records import NotebookJson
from casebook.runs.store import read_json

_LONGEST_TEXT = 20_000
_MOST_PIXELS = 25_000_000


@dataclass(frozen=True)
class Picture:
    figure: Figure
    png: bytes
    size: tuple[int, int]


Output = Exhibit | Picture | str


@dataclass(frozen=True)
class StoredCell:
    is_code: bool  # the notebook's own, so not the parameters that papermill adds
    source: str
    outputs: list[Output]

    @property
    def heading(self) -> str:
        found = [] if self.is_code else re.findall(r"^## (.+)", self.source, re.M)
        return found[-1] if found else ""


def read_cells(path: Path) -> list[StoredCell]:
    notebook = read_json(path)
    try:
        return [
            StoredCell(
                cell["cell_type"] == "code" and "injected-parameters" not in cell.get("metadata", {}).get("tags", []),
                "".join(cell["source"]),
                _read_outputs(cell.get("outputs", [])),
            )
            for cell in notebook["cells"]
        ]
    except (
        KeyError,
        IndexError,
        TypeError,
        AttributeError,
        ValueError,
        OSError,
        SyntaxError,
        Warning,
        Image.DecompressionBombError,
    ):
        raise CasebookError(f"{path} is damaged: it is not a notebook that a run writes.") from None


def is_progress(output: NotebookJson) -> bool:
    """What a notebook prints to standard error, such as a download's size, is for whoever waits for it."""
    return output.get("output_type") == "stream" and output.get("name") == "stderr"


def _read_outputs(outputs: list[NotebookJson]) -> list[Output]:
    """Prints that follow one another become one text, as in Jupyter."""
    read: list[Output] = []
    kept = itertools.filterfalse(is_progress, outputs)
    for are_prints, group in itertools.groupby(kept, lambda output: output.get("output_type") == "stream"):
        shown = list(filter(None, map(_read_output, group)))
        texts = [it for it in shown if isinstance(it, str)]
        read += ["\n".join(texts)] if are_prints and texts else shown
    return read


def _read_output(output: NotebookJson) -> Output | None:
    data, fields = output.get("data", {}), output.get("metadata", {}).get(METADATA_KEY)
    if not isinstance(data, dict):
        raise TypeError("an output's data is a table of types")
    exhibit = EXHIBIT.validate_python(fields) if fields else None
    if "image/png" in data:
        png = base64.b64decode("".join(data["image/png"]))
        with warnings.catch_warnings(action="error"), Image.open(io.BytesIO(png), formats=["PNG"]) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError("the picture is too large")
            image.load()
            return Picture(
                exhibit if isinstance(exhibit, Figure) else Figure(caption="", alt="A figure"), png, image.size
            )
    if exhibit:
        return None if isinstance(exhibit, NotebookOnly | Figure) else exhibit
    if output.get("output_type") == "error":
        return f"{output['ename']}: {output['evalue']}"[:_LONGEST_TEXT]
    return "".join(output.get("text") or data.get("text/plain", ""))[:_LONGEST_TEXT].rstrip()
