"""Calls MIOpen's average pool as ONNX Runtime does, on torch's tensors. Torch itself pools with kernels of its own."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from blas_calls import _loaded_library
from casebook.worker.emulators import own_emulator

# From miopen.h.
_TYPES = {"torch.float16": 0, "torch.float32": 1}
_AVERAGE = 1


def miopen_mean(images: Any) -> Any:
    """The mean of each channel of dense NCHW `images` on a GPU. None where torch has not brought MIOpen with it."""
    import torch

    gpu = own_emulator()
    miopen = gpu.library("miopen") if gpu else _loaded_library("MIOpen")
    if miopen is None:
        return None
    miopen.miopenGetErrorString.restype = ctypes.c_char_p
    means = images.new_full((*images.shape[:2], 1, 1), float("nan"))

    def call(function: str, *arguments: Any) -> None:
        if status := miopen[f"miopen{function}"](*arguments):
            raise RuntimeError(f"miopen{function}: {miopen.miopenGetErrorString(status).decode()}")

    with contextlib.ExitStack() as held:

        def create(kind: str) -> ctypes.c_void_p:
            made = ctypes.c_void_p()
            call(f"Create{kind}", ctypes.byref(made))
            held.callback(miopen[f"miopenDestroy{kind}"], made)
            return made

        def described(tensor: Any) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
            descriptor = create("TensorDescriptor")
            call("Set4dTensorDescriptor", descriptor, _TYPES[str(tensor.dtype)], *tensor.shape)
            return descriptor, ctypes.c_void_p(tensor.data_ptr())

        lent = [(tensor.data_ptr(), tensor.numel() * tensor.element_size()) for tensor in (images, means)]
        held.enter_context(gpu.using(lent) if gpu else torch.cuda.device(images.device))
        torch.cuda.synchronize()  # the handle's stream may not be torch's
        handle, pool = create(""), create("PoolingDescriptor")
        call("Set2dPoolingDescriptor", pool, _AVERAGE, *images.shape[2:], 0, 0, 1, 1)
        one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
        call(
            "PoolingForward", handle, pool, one, *described(images), zero, *described(means), 0, None, ctypes.c_size_t()
        )
        torch.cuda.synchronize()
    if gpu:
        gpu.activity.ran_on_amd("miopenPoolingForward", "MIOpen")
    return means
