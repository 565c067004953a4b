"""Says which tensors are on the device. The mark is on the storage, so views and `.data` share it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

DEVICE = torch.device("cuda", 0)
HOST = torch.device("cpu")


def install() -> None:
    torch.UntypedStorage.on_emulated_gpu = False
    torch.UntypedStorage.follows_its_writer = False


def _storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return _storage(torch._C._functorch.get_unwrapped(tensor))
        return _storage(tensor._values()) if tensor.layout == torch.sparse_coo else tensor


def is_on_device(tensor: Tensor) -> bool:
    return getattr(_storage(tensor), "on_emulated_gpu", False)


def any_on_device(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if is_on_device(value):
                return True
        elif type(value) in (list, tuple) and any_on_device(value):
            return True
    return False


def place(value: Any, on_device: bool = True) -> None:
    """Mark a tensor, or each tensor in a list."""
    if isinstance(value, Tensor):
        _storage(value).on_emulated_gpu = on_device
    elif isinstance(value, (list, tuple)):
        for item in value:
            place(item, on_device)


def leave_undecided(tensor: Tensor) -> None:
    """For a tensor that torch's C++ made to be beside another: to C++, the device's tensors are on the CPU."""
    _storage(tensor).follows_its_writer = True


def written_from_device(value: Any) -> None:
    if isinstance(value, Tensor):
        storage = _storage(value)
        if getattr(storage, "follows_its_writer", False):
            storage.on_emulated_gpu = True
    elif isinstance(value, (list, tuple)):
        for item in value:
            written_from_device(item)


def names_the_device(device: Any) -> bool:
    """Whether a `device=` argument means the emulated GPU. Naming it initialises it, as in torch."""
    if device is None:
        return False
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return False
    if device.index:
        raise RuntimeError(f"HIP error: invalid device ordinal. The emulator presents one GPU, so there is no {device}")
    torch.cuda.init()
    return True
