"""What this process has loaded, and what its libraries print."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from typing import Any, Callable


def loaded_libraries() -> dict[str, int]:
    """The path and size of each shared library. Only Linux tells."""
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        paths = set(re.findall(r" (/.*\.so[.\d]*)$", maps.read(), re.M))
        return {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    return {}


def with_its_log(work: Callable[[], Any]) -> tuple[Any, str]:
    """What `work()` returns, and all that it writes to standard error, even from C++. That is passed on too."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            result = work()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            said = log.read()
            os.write(2, said)
    return result, said.decode(errors="replace")
