"""The picture of a result, its reference and their difference."""

from typing import Any, NotRequired, TypedDict

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from casebook.figures.numbers import number_text
from casebook.figures.style import new_figure

_NOT_FINITE = 1e29  # bounds


class DiffPictures(TypedDict):
    """What `casebook.worker.oracle.diff_pictures` returns. The three arrays may be thumbnails."""

    picture: ArrayLike
    reference: ArrayLike
    difference: ArrayLike
    error_over_bound: NotRequired[ArrayLike]  # drawn in place of the difference
    extent: NotRequired[list[int]]  # the true width and height
    axes: NotRequired[list[str] | None]  # names for the columns and the rows


def draw_diff(result: DiffPictures) -> Figure:
    arrays = result["picture"], result["reference"], result["difference"]
    picture, reference, difference = (np.asarray(array, float) for array in arrays)
    width, height = result.get("extent") or difference.shape[1::-1]
    is_photo = picture.ndim == 3
    tall = float(np.clip(0.85 + 2.2 * height / width, 1.6, 3.4)) if is_photo else 2.9
    figure, axes = new_figure(3, height=tall, sharex=True, sharey=True)
    common = {"extent": (0, width, height, 0), "interpolation": "nearest", "aspect": "equal" if is_photo else "auto"}
    finite = reference[np.isfinite(reference)]
    scale = {} if is_photo or not finite.size else {"vmin": finite.min(), "vmax": finite.max()}
    for panel, image, title in zip(axes, (picture, reference), ("Result", "Reference"), strict=False):
        panel.imshow(np.nan_to_num(image).clip(0, 1) if is_photo else image, **common, **scale)
        panel.set_title(title)
        if image.size == 1:  # one colour says nothing
            value = number_text(image.item(), 7)
            panel.text(0.5, 0.5, value, ha="center", transform=panel.transAxes, backgroundcolor="white")
    largest = float(np.max(difference, where=np.isfinite(difference), initial=0))
    size = f"up to {number_text(largest, 2)}" if np.isfinite(difference).all() else "not finite"
    axes[2].set_title(f"Difference ({size})", fontsize=12 if len(size) < 13 else 10)
    bar = axes[2].inset_axes((1.04, 0, 0.05, 1))
    if "error_over_bound" in result:
        _draw_excess(axes[2], bar, np.asarray(result["error_over_bound"], float), common)
    else:
        # The scale never shrinks to fit rounding, which would make a right result look wrong.
        top = max(largest, float(np.abs(finite).max(initial=0)) * 0.1, 1e-30)
        shown = axes[2].imshow(np.nan_to_num(difference, nan=top, posinf=top), cmap="magma", vmin=0, vmax=top, **common)
        figure.colorbar(shown, cax=bar, label="absolute error")
    across, down = result.get("axes") or (("x (pixels)", "y (pixels)") if is_photo else ("column", "row"))
    axes[0].set_ylabel(down)
    for panel in axes:
        panel.set_xlabel(across)
        panel.tick_params(labelsize=8)
    return figure


def _draw_excess(panel: Any, bar: Any, excess: Any, common: dict[str, Any]) -> None:
    """Every wrong cell is bright, however small its error is beside the others or beside the values."""
    top = max(float(np.max(excess, where=excess < _NOT_FINITE, initial=0)), 100)
    colours = ListedColormap(colormaps["magma"](np.linspace(0.6, 1, 64))).with_extremes(under="black")
    shown = panel.imshow(excess.clip(0.5, top), cmap=colours, norm=LogNorm(1 + 1e-6, top), **common)
    panel.figure.colorbar(shown, cax=bar, extend="min", label="error over its bound; black is right")
    rows, columns = np.nonzero(excess > 1)
    if 0 < len(rows) < excess.size / 200:  # too few to catch the eye
        _, width, height, _ = common["extent"]
        centres = (columns + 0.5) * width / excess.shape[1], (rows + 0.5) * height / excess.shape[0]
        panel.scatter(*centres, s=160, facecolors="none", edgecolors="white", clip_on=False)
