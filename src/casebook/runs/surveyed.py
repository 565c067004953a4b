"""What a finding of the operator survey keeps: the state of each cell that was tried, and how to repeat a fault."""

from operator import not_
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field

Limit = Literal["small", "odd", "round", "2^16", "2^20", "2^24", "2^31", "2^32"]
FailedState = Literal["wrong", "crashed", "device error"]
Untried = Literal[
    "refused",
    "too slow",
    "no room",
    "no reference",
    "behind a fault",
    "on the CPU",
    "beyond the emulator",
    "undecided",
    "no time",
    "invalid",
]
CellState = Literal["right", FailedState, Untried]
FAILED_STATES: tuple[FailedState, ...] = get_args(FailedState)
Word = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
Size = Annotated[int, Field(ge=0, le=2**40)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Text = Annotated[str, Field(max_length=600)]


class Witness(BaseModel):
    """One failing call, as plain data. The book writes its script from this, and never keeps a run's own code."""

    failure: FailedState
    sizes: dict[Word, Size]
    axis: Word | Literal[""] = ""
    dtype: Literal["float32", "float16", "bfloat16"]
    layout: Literal["plain", "transposed", "channels_last", "mixed", "sliced"]
    first_axis: bool = Field(default=False, exclude_if=not_, description="The call reduces its first axis.")
    seed: Size
    short: Size = Field(description="The axis's length in the float64 reference.")
    middle: tuple[Number | None, Number | None, Size | None] | None = None
    output_shape: list[Size] = []
    result: Word | None = Field(default=None, description="output, or the input whose gradient is wrong.")
    shape: list[Size] = []
    place: list[Size | None] | None = None
    short_place: list[Size | None] = []
    repeats: tuple[Size, Size, Annotated[Size, Field(gt=0)]] | None = Field(
        default=None, exclude_if=not_, description="Where the wrong place moves: the dim, end and step of its repeats."
    )
    tolerance: Number = 0.0
    unwritten: bool = False
    summary: Text = ""


class SurveyFault(BaseModel):
    witness: Witness
    cell: Text
    script: Text = Field(description="A digest of the reproducer that failed.")
    proof: Text = Field(description="What it gave in a fresh process.")
    operators: list[Text] = Field(default=[], description="The ATen operators beneath the call.")
    known_case: Text | None = None


class Surveyed(BaseModel):
    """One pass of one operator."""

    operator: Word
    backward: bool
    cells: dict[CellState, list[Text]] = Field(default={}, description='As in "2^16 rows=65541 float16 plain".')
    unreached: dict[Limit, dict[Untried, int]] = Field(default={}, description="How many cells never ran, and why.")
    refusals: dict[Text, Text] = Field(default={}, exclude_if=not_, description="Each refusal, by its first cell.")
    fault: SurveyFault | None = None

    @property
    def states(self) -> dict[str, CellState]:
        return {cell: state for state, cells in self.cells.items() for cell in cells}
