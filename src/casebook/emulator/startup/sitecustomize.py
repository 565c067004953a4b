"""An emulated Python imports this as it starts. It makes the card, and puts the bridge beneath torch on import."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            run_torch = spec.loader.exec_module

            def run_torch_and_bridge(module: Any) -> None:
                run_torch(module)
                from casebook.emulator import bridge

                bridge.install(sys.modules["casebook_emulator"])  # type: ignore[arg-type]

            spec.loader.exec_module = run_torch_and_bridge  # type: ignore[method-assign]
        return spec


def _start() -> None:
    from casebook.emulator.builds import find_build
    from casebook.emulator.cards import find_card
    from casebook.emulator.gpu import EmulatedGpu

    target, rocm = os.environ.pop("CASEBOOK_EMULATE").split(" ", 1)  # taken out, so that a plain child stays plain
    card = find_card(target)
    sys.executable = os.environ.pop("CASEBOOK_EMULATED_PYTHON")
    # The worker may import nothing of ours, so it finds the card under this name.
    sys.modules["casebook_emulator"] = EmulatedGpu(card, find_build(rocm, card))  # type: ignore[assignment]
    sys.meta_path.insert(0, _AfterTorch())


if "CASEBOOK_EMULATE" in os.environ:
    try:
        _start()
    except Exception as error:  # Python would go on without the card
        print(f"casebook: the emulator cannot start: {error}", file=sys.stderr, flush=True)
        os._exit(2)
