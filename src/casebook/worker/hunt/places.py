"""Finds the user's own line of code behind a call."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import threading
from typing import Any

import torch

from casebook.worker.hunt.messages import Line, Place

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (sysconfig.get_paths()["stdlib"] + os.sep, _TORCH_FOLDER)


class Places:
    def __init__(self, script: str) -> None:
        self._script = script
        self._folder = os.path.dirname(script) + os.sep
        self._is_own = functools.lru_cache(maxsize=None)(self._belongs_to_user)
        self._forward: dict[int, tuple[str, int]] = {}  # by the number of the autograd node that the line made
        self._next_node = getattr(torch.autograd, "_get_sequence_nr", None)

    def note_forward(self) -> None:
        if self._next_node and self._next_node() - 1 not in self._forward:
            line = self._own_line(sys._getframe())
            if line:
                self._forward[self._next_node() - 1] = line

    def here(self) -> Place:
        # A GPU's backward pass runs in a thread of its own, while the script waits at its call of backward().
        waiting = sys._current_frames().get(threading.main_thread().ident or 0)
        line = self._own_line(sys._getframe()) or self._own_line(waiting)
        node: Any = getattr(torch._C, "_current_autograd_node", lambda: None)()
        forward = self._forward.get(node._sequence_nr()) if hasattr(node, "_sequence_nr") else None
        return {"line": self._spell(line), "forward": self._spell(forward)}

    def _own_line(self, frame: Any) -> tuple[str, int] | None:
        while frame is not None and not self._is_own(frame.f_code.co_filename):
            frame = frame.f_back
        return frame and (frame.f_code.co_filename, frame.f_lineno)

    def _belongs_to_user(self, path: str) -> bool:
        installed = path.startswith(_LIBRARIES) or "site-packages" in path or "dist-packages" in path
        start_up = os.path.basename(path) in ("sitecustomize.py", "usercustomize.py")
        return path == self._script or (os.path.isabs(path) and not installed and not start_up)

    def _spell(self, line: tuple[str, int] | None) -> Line | None:
        if not line:
            return None
        path, number = line
        name = path[len(self._folder) :] if path.startswith(self._folder) else path
        return {"location": f"{name}:{number}", "code": linecache.getline(path, number).strip()}
