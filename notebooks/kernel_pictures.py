"""The pictures and tables of the lesson that follows one layer down to its waves."""

import math
import re
from typing import Any, TypedDict

import numpy as np
from matplotlib.figure import Figure

from casebook.figures import GOOD, UNKNOWN, new_figure, tint

_MOST_LABELS = 80
# The first pattern that matches names an instruction's job.
_JOBS = {
    r"v_(wmma|dot|fma|mac|pk_fma|mad_mix)": "multiply and add",
    r"(buffer|global|flat)_load": "read the card's memory",
    r"(buffer|global|flat)_store": "write the card's memory",
    r"ds_": "use the workgroup's shared memory",
    r"s_(barrier|wait)": "wait for memory, or for other waves",
    r"v_": "other work, in every lane",
    r"": "other work, once for the whole wave",
}


class Inside(TypedDict):
    """What `kernel_parts.look_inside` returns."""

    name: str
    grid: list[int]
    block: list[int]
    lanes: int
    lds_bytes: int
    instructions: list[str]
    writers: np.ndarray


def draw_matrices(verdict: dict[str, Any]) -> Figure:
    widths = [matrix.shape[1] for matrix in verdict["matrices"].values()]  # so that all three have one scale
    figure, panels = new_figure(3, height=2.8, width_ratios=widths)
    for panel, (name, matrix) in zip(panels, verdict["matrices"].items(), strict=True):
        reach = np.abs(matrix).max()
        panel.imshow(matrix, cmap="RdBu", vmin=-reach, vmax=reach, interpolation="nearest")
        panel.set(title="{}\n{:,} x {:,}".format(name, *matrix.shape), xticks=[], yticks=[])
    return figure


def draw_writers(inside: Inside) -> Figure:
    writers = inside["writers"]
    figure, panel = new_figure(height=4.2)
    panel.imshow(np.ma.masked_less(writers, 0), cmap="Blues", vmin=-writers.max() / 4, vmax=writers.max() * 1.8 + 1)
    for number in (numbers := np.unique(writers[writers >= 0])):
        rows, columns = np.nonzero(writers == number)
        top, bottom, left, right = rows.min() - 0.5, rows.max() + 0.5, columns.min() - 0.5, columns.max() + 0.5
        panel.plot([left, right, right, left, left], [top, top, bottom, bottom, top], color="white", linewidth=1.2)
        if len(numbers) <= _MOST_LABELS:
            panel.text(columns.mean(), rows.mean(), str(number), ha="center", va="center_baseline", fontsize=10)
    panel.set(xlabel="column of the output: one for each feature", ylabel="row of the output: one for each sample")
    return figure


def draw_waves(inside: Inside) -> Figure:
    lanes, waves = inside["lanes"], wave_count(inside)
    figure, panel = new_figure(height=0.9 + 0.36 * waves)
    for thread in range(math.prod(inside["block"])):
        wave, lane = divmod(thread, lanes)
        panel.barh(wave, 0.88, 0.8, lane - 0.44, color=tint(UNKNOWN if wave % 2 else GOOD, 0.25))
        if lanes <= 32:
            panel.text(lane, wave, str(thread), ha="center", va="center_baseline", fontsize=6.5)
    panel.set_yticks(range(waves), [f"wave {wave}" for wave in range(waves)])
    panel.set(xlabel="lane", xlim=(-0.6, lanes - 0.4), ylim=(waves - 0.5, -0.5))
    panel.set_xticks([*range(0, lanes, 8), lanes - 1])
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    return figure


def wave_count(inside: Inside) -> int:
    return -(-math.prod(inside["block"]) // inside["lanes"])


def instruction_rows(inside: Inside) -> list[dict[str, object]]:
    by_job: dict[str, list[str]] = {job: [] for job in _JOBS.values()}
    for text in inside["instructions"]:
        by_job[next(job for pattern, job in _JOBS.items() if re.match(pattern, text))].append(text)
    return [{"job": job, "how many": len(texts), "the first": texts[0]} for job, texts in by_job.items() if texts]


def name_rows(inside: Inside) -> list[dict[str, str]]:
    """The parts of a Tensile kernel's name that a user meets in a trace."""
    meanings = {
        r"^Cijk_A[a-z]+_B[a-z]+": "a matrix product C of A and B. The small letters give each matrix's order in memory",
        r"(?<=_)HHS(?=_)": "fp16 goes in and comes out (H, for half), and the sums are kept in fp32 (S, for single)",
        r"(?<=_)Bias(?=_)": "it adds the bias too, so the layer needs no second kernel",
        r"MT\d+x\d+x\d+": "the tile's two sides, and how many terms of each sum it takes at a time",
        r"MI\d+x\d+x\d+": "it uses a matrix instruction, which multiplies small blocks of that size",
    }
    found = {meaning: re.search(pattern, inside["name"]) for pattern, meaning in meanings.items()}
    return [{"part of the name": part[0], "meaning": meaning} for meaning, part in found.items() if part]
