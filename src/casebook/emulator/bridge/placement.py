"""Says which tensors are on the device. The mark is on the storage, so views and `.data` share it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from casebook.emulator.bridge.memory import DeviceMemory

DEVICE = torch.device("cuda", 0)
HOST = torch.device("cpu")
_Storage = torch.UntypedStorage
_memory: DeviceMemory


def install(memory: DeviceMemory) -> None:
    global _memory
    _memory = memory
    _Storage.on_emulated_gpu = False
    _Storage.follows_its_writer = False
    _Storage.loan = None
    for name in ("resize_", "_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(_Storage, name, _following_its_memory(getattr(_Storage, name)))


def _following_its_memory(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of a storage that may move its memory."""

    @functools.wraps(method)
    def moving(storage: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(storage, *args, **kwargs)
        place_storage(storage, storage.on_emulated_gpu)
        return result

    return moving


def _storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return _storage(torch._C._functorch.get_unwrapped(tensor))
        return _storage(tensor._values()) if tensor.layout == torch.sparse_coo else tensor


def is_on_device(tensor: Tensor) -> bool:
    return getattr(_storage(tensor), "on_emulated_gpu", False)


def is_tracing() -> bool:
    """Whether torch is working with fake tensors, whose device it keeps for itself."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_undecided(tensor: Tensor) -> bool:
    return getattr(_storage(tensor), "follows_its_writer", False)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def place(value: Any, on_device: bool = True) -> None:
    """Mark a tensor, or each tensor in a list. Raises OutOfMemoryError."""
    for tensor in tensors_in([value]):
        place_storage(_storage(tensor), on_device)


def place_storage(storage: Any, on_device: bool = True) -> None:
    storage.on_emulated_gpu = on_device
    region = _region_of(storage) if on_device else None
    if not region:
        storage.loan = None
    elif not storage.loan or storage.loan.region != region:
        storage.loan = None  # first, as the old memory and the new may overlap
        storage.loan = _memory.lend(*region)


def _region_of(storage: Any) -> tuple[int, int] | None:
    """A tensor's memory, or None if it has none of its own, as a wrapper of others has not."""
    try:
        address = storage.data_ptr() if type(storage) is _Storage else 0
    except RuntimeError:
        return None
    return (address, storage.nbytes()) if address else None


def leave_undecided(value: Any) -> None:
    """Leave the device of a tensor open that torch's C++ made beside another. To C++, all are on the CPU."""
    for tensor in tensors_in([value]):
        _storage(tensor).follows_its_writer = True


def written_from_device(value: Any) -> None:
    """An operator that writes a tensor may also have resized it."""
    place([tensor for tensor in tensors_in([value]) if is_on_device(tensor) or is_undecided(tensor)])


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
