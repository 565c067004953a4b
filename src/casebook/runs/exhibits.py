"""What a chapter shows, as data. It rides in an output's metadata; the book renders it, and never an output's HTML."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from casebook.runs.records import Evidence, Finding

METADATA_KEY = "casebook"


class Sentence(BaseModel):
    kind: Literal["sentence"] = "sentence"
    text: str
    evidence: Evidence | None = None


class Table(BaseModel):
    kind: Literal["table"] = "table"
    caption: str
    columns: list[str]
    rows: list[list[str]]
    evidence: Evidence | None = None


class Figure(BaseModel):
    """A figure's words and label. The picture itself is the output's PNG."""

    kind: Literal["figure"] = "figure"
    caption: str
    alt: str
    evidence: Evidence | None = None
    lead: bool = False  # it shows the fault, so it may open the chapter


class Recorded(BaseModel):
    kind: Literal["finding"] = "finding"
    finding: Finding


class Reproducer(BaseModel):
    kind: Literal["reproducer"] = "reproducer"
    filename: str = Field(pattern=r"^[a-z0-9_]{1,100}\.py$")
    source: str
    probe: str
    calls: str  # the arguments of each call, as a Python literal


class NotebookOnly(BaseModel):
    """Marks an output that is for a reader in JupyterLab. The book has a current version of its own."""

    kind: Literal["notebook-only"] = "notebook-only"


Exhibit = Sentence | Table | Figure | Recorded | Reproducer | NotebookOnly
EXHIBIT: TypeAdapter[Exhibit] = TypeAdapter(Annotated[Exhibit, Field(discriminator="kind")])
