"""Where downloads and what is made from them are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("CASEBOOK_CACHE") or platformdirs.user_cache_dir("rocm-casebook"))
