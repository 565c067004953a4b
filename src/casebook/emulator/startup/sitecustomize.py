"""Every Python of an emulated program imports this as it starts. It puts the bridge beneath a torch with no ROCm.

Any Python must be able to read it, so it has no annotations.
"""

import os
import sys


class _AfterTorch:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            run_torch = spec.loader.exec_module

            def run_torch_and_bridge(torch):  # type: ignore[no-untyped-def]
                run_torch(torch)
                _add_bridge(torch)

            spec.loader.exec_module = run_torch_and_bridge
        return spec


def _add_bridge(torch):  # type: ignore[no-untyped-def]
    if torch.version.hip:  # its own kernels run
        return
    gpu = __import__("casebook_emulator")
    try:
        from casebook.emulator import bridge

        bridge.install(gpu)
    except Exception as error:
        versions = [torch.__version__, "in Python", sys.version.split()[0], "(" + repr(error) + ")"]
        raise gpu.activity.lacks("a bridge for torch " + " ".join(versions))  # noqa: B904
    gpu.has_bridge = True


def _run_the_hidden_one():  # type: ignore[no-untyped-def]
    """Run the Python's own sitecustomize, if it has one, which this file hides."""
    here, path, ours = os.path.dirname(__file__), sys.path[:], sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in path if folder != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        sys.path.insert(path.index(here), here)


if sys.version_info >= (3, 8) and "CASEBOOK_EMULATOR" in os.environ:
    sys.meta_path.insert(0, _AfterTorch())
if sys.version_info >= (3,):  # noqa: UP036
    _run_the_hidden_one()
