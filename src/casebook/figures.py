"""The public names of `casebook.notebook.figures`."""

from casebook.notebook.figures import BAD, GOOD, UNKNOWN, as_png, draw_diff, draw_search, new_figure

__all__ = ["BAD", "GOOD", "UNKNOWN", "as_png", "draw_diff", "draw_search", "new_figure"]
