"""The device's random numbers: the CPU's algorithm, with a state of its own so that neither disturbs the other."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from casebook.emulator.bridge.placement import DEVICE, HOST, names_the_device

# One seed gives a card and a CPU different numbers.
_SEED_MASK = 0x5DEECE66
# By their addresses, since a dispatch mode is given a new Python object for each.
_OF_THE_DEVICE: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, whose own constructor refuses "cuda"."""

    device = DEVICE

    def __new__(cls, device: Any = HOST) -> Any:
        if not names_the_device(device):
            return torch._C.Generator(device)
        generator = super().__new__(cls, HOST)
        _OF_THE_DEVICE[generator._cdata] = generator
        return generator

    def clone_state(self) -> Any:
        return Generator(DEVICE).set_state(self.get_state())

    def __reduce__(self) -> Any:
        return Generator, (DEVICE,), super().__reduce__()[2]


def refuse_the_hosts(generator: Any) -> None:
    """Refuse a CPU generator for an operator on the device, in the words of ATen/core/Generator.h."""
    if generator is not None and generator._cdata not in _OF_THE_DEVICE:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


class DeviceRandomness:
    def __init__(self) -> None:
        self._generator = torch._C.Generator()
        self.manual_seed(self._generator.initial_seed())

    def install(self) -> None:
        # torch.cuda's functions for seeds and states all go through these two names.
        torch.cuda.default_generators = (self,)
        vars(torch.cuda.random).update(
            _lazy_call=lambda call, **options: call(),
            _lazy_init=torch.cuda.init,
            current_device=torch.cuda.current_device,
            device_count=torch.cuda.device_count,
        )
        torch.Generator = Generator

    def manual_seed(self, seed: int) -> None:
        self._generator.manual_seed(seed ^ _SEED_MASK)

    def initial_seed(self) -> int:
        return int(self._generator.initial_seed()) ^ _SEED_MASK

    def seed(self) -> None:
        self._generator.seed()

    def get_state(self) -> torch.Tensor:
        return self._generator.get_state()

    def set_state(self, state: torch.Tensor) -> None:
        self._generator.set_state(state)

    def draw_seed(self) -> int:
        return int(torch.randint(2**62, (), generator=self._generator, device=HOST))

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Lend this state to the default generator, since not every random operator takes a generator."""
        host = torch.default_generator
        host_state = host.get_state()
        host.set_state(self.get_state())
        try:
            yield
        finally:
            self.set_state(host.get_state())
            host.set_state(host_state)
