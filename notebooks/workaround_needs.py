"""Why a stack cannot try a workaround, or "" if it can. Each suits a workaround's `before`."""

from __future__ import annotations


def lacks_choice_of_blas(device: str) -> str:
    import torch

    has_choice = device != "cpu" and hasattr(torch.backends.cuda, "preferred_blas_library")
    return "" if has_choice else "only a GPU under torch 2.4 or newer has a choice of library"


def lacks_magma(device: str) -> str:
    import torch

    return "" if device != "cpu" and getattr(torch.cuda, "has_magma", False) else "this stack has no MAGMA"


def lacks_rocm(device: str) -> str:
    import torch

    return "" if device != "cpu" and torch.version.hip else "it needs a GPU under ROCm's torch"
