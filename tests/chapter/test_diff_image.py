"""The picture of an operator's errors."""

import numpy as np

from casebook.figures import draw_diff


def test_every_wrong_cell_is_bright_and_every_right_one_black():
    excess = np.full((40, 40), 0.9)
    excess[3, 4], excess[20, 20], excess[30, 1] = 1.1, 1e9, 1e30
    values = np.full((40, 40), 1e6)
    panel = draw_diff(
        {"picture": values, "reference": values, "difference": excess / 1e6, "error_over_bound": excess}
    ).axes[2]
    [image], [circles] = panel.images, panel.collections
    brightness = image.to_rgba(image.get_array())[..., :3].max(-1)
    assert (brightness[excess > 1] > 0.8).all() and not brightness[excess < 1].any()
    assert len(circles.get_offsets()) == 3


def test_a_single_value_is_written_out():
    figure = draw_diff(
        {"picture": [[np.inf]], "reference": [[2.5]], "difference": [[np.inf]], "error_over_bound": [[1e30]]}
    )
    assert [panel.texts[0].get_text() for panel in figure.axes[:2]] == ["inf", "2.5"]
