"""Where the book's own files are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries the notebooks, pages and published runs inside the package; a checkout has them at its top.
ROOT = _PACKAGE / "_project" if (_PACKAGE / "_project").is_dir() else _PACKAGE.parents[1]
NAME_PATTERN = r"^[a-z0-9][a-z0-9-]{0,63}$"  # of a case or a stack
