"""Keeps `import casebook.store` and the like working, for programs written against release 0.1's modules."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NOW_INSIDE = {
    "cases": ["parameters"],
    "cli": ["commands", "options"],
    "gate": ["comparing"],
    "notebook": ["chapter", "checks", "lessons", "reproducer", "specimens"],
    "runner": ["cluster", "execute", "running", "stacks_file"],
    "runs": ["exhibits", "outputs", "publishing", "records", "store"],
    "stack": ["link", "probe_source", "relay"],
}
_MOVED = {name: f"{package}.{name}" for package, names in _NOW_INSIDE.items() for name in names} | {
    "book": "site",
    "doctor.catalogue": "cases.known_errors",
    "doctor.pages": "site.doctor_pages",
    "hunt.faults": "watching.faults",
    "hunt.script": "watching.script",
    "hunt.watching": "watching.session",
    "doctor.text": "cases.pasted_text",
}


class _Redirect(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        for former, present in _MOVED.items():
            if f"{name}.".startswith(f"casebook.{former}."):
                return ModuleSpec(name, self, loader_state=name.replace(f".{former}", f".{present}", 1))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def install() -> None:
    # First, or a moved package's modules would be found on its path and loaded a second time.
    sys.meta_path.insert(0, _Redirect())
