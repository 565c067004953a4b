"""Finds the user's own line of code, and the layer, behind a call."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
import weakref
from typing import Any, NamedTuple

import torch

from casebook.worker.emulators import EMULATOR_FOLDER
from casebook.worker.replay.graph import Line
from casebook.worker.torch_internals import (
    TORCH_FOLDER,
    is_generated,
    newest_node_number,
    running_node_number,
    uncompiled,
)
from casebook.worker.watch.messages import Place, Site

_LIBRARIES = (sysconfig.get_paths()["stdlib"] + os.sep, TORCH_FOLDER)
_NODES_KEPT = 100_000


class _Spot(NamedTuple):
    line: tuple[str, int] | None
    layer: str | None


class Places:
    def __init__(self, script: str, folder: str) -> None:
        """Name files relative to `folder`."""
        self._script, self._folder = script, folder + os.sep
        self._is_own = functools.lru_cache(maxsize=None)(self._belongs_to_user)
        self._forward: dict[int | None, _Spot] = {}  # by the number of the autograd node that was made there
        self._layer_names: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()

    def note_forward(self) -> None:
        """Remember the user's line that made the newest autograd node."""
        if (node := newest_node_number()) is not None and node not in self._forward:
            spot = self._spot(sys._getframe())
            if spot.line:
                self._forward[node] = spot
                self._forward.pop(node - _NODES_KEPT, None)

    def here(self) -> Place:
        spot, forward = self._spot(sys._getframe()), self._forward.get(running_node_number())
        if not spot.line:
            # A GPU's backward pass runs in a thread of its own, while the script waits at its call of backward().
            spot = self._spot(sys._current_frames().get(threading.main_thread().ident or 0))
        layer = (forward or spot).layer
        return {"line": self._spell(spot.line), "forward": forward and self._spell(forward.line), "layer": layer}

    def in_trace(self, trace: str) -> Line | None:
        """The user's innermost line in a traceback's text."""
        frames = [(path, int(number)) for path, number in re.findall(r'File "(.+)", line (\d+)', trace)]
        return self._spell(next((frame for frame in reversed(frames) if self._is_own(frame[0])), None))

    def site(self) -> Site:
        place = self.here()
        line = place["forward"] or place["line"] or {"location": "", "code": ""}
        return Site(line["location"], line["code"], place["layer"] or "", place["forward"] is not None)

    def _spot(self, frame: Any) -> _Spot:
        line, modules = None, []
        while frame is not None:
            if frame.f_code.co_name == "_call_impl":
                modules.append(frame.f_locals.get("self"))
            elif not line and self._is_own(frame.f_code.co_filename) and not is_generated(frame):
                line = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        modules = [module for module in modules if isinstance(module, torch.nn.Module)]
        return _Spot(line, self._layer_name(modules[0], modules[-1]) if modules else None)

    def _layer_name(self, layer: Any, model: Any) -> str:
        try:
            names = self._layer_names.setdefault(model, {})
        except TypeError:  # a module that compares by value has no hash
            names = {}
        if id(layer) not in names:
            names.update({id(module): _without_wrappers(name) for name, module in model.named_modules()})
        return names.get(id(layer)) or type(uncompiled(layer)).__name__

    def _belongs_to_user(self, path: str) -> bool:
        start_up = os.path.basename(path) in ("sitecustomize.py", "usercustomize.py")
        is_others = start_up or EMULATOR_FOLDER in path or is_installed(path)
        return path == self._script or (os.path.isabs(path) and not is_others)

    def _spell(self, line: tuple[str, int] | None) -> Line | None:
        if not line:
            return None
        path, number = line
        name = path[len(self._folder) :] if path.startswith(self._folder) else path
        return {"location": f"{name}:{number}", "code": linecache.getline(path, number).strip()}


def is_installed(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "site-packages" in path or "dist-packages" in path


def _without_wrappers(name: str) -> str:
    """A layer's name without the modules that torch.compile wraps it in."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
