"""`torch.cuda` and `torch.accelerator`, for one card whose work is always finished."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import torch

from casebook.emulator.bridge.memory import DeviceMemory
from casebook.emulator.bridge.placement import DEVICE, names_the_device
from casebook.emulator.gpu import EmulatedGpu


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    gcnArchName: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    warp_size: int
    max_threads_per_multi_processor: int = 2048
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def _always(answer: Any) -> Any:
    """Call it once for each name, since Dynamo has its own rule for each function."""
    return lambda *args, **kwargs: answer


class Event:
    """A stand-in for torch's event. Its times are the emulator's, and say nothing of a card's speed."""

    query = _always(True)
    wait = synchronize = _always(None)

    def __init__(self, *args: Any, **options: Any) -> None:
        self._recorded_at = time.perf_counter()

    def record(self, stream: Stream | None = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return 1000 * (end_event._recorded_at - self._recorded_at)


class Stream(contextlib.nullcontext[None]):
    device, device_index, cuda_stream, stream_id, priority = DEVICE, 0, 0, 0, 0
    query, is_capturing = _always(True), _always(False)
    wait_event = wait_stream = synchronize = _always(None)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


def _initialise() -> None:
    torch.cuda._initialized = True


def _select(device: Any) -> int:
    if not (isinstance(device, int) and device < 0):
        names_the_device(device)
    return 0


def install(gpu: EmulatedGpu, memory: DeviceMemory) -> None:
    card = gpu.card
    name = card.name if "emulated" in card.name.lower() else f"{card.name} (emulated)"
    properties = DeviceProperties(
        name, card.target + card.features, card.major, card.minor, card.memory, card.multiprocessors, card.lanes
    )

    def get_device_properties(device: Any = None) -> DeviceProperties:
        _select(0 if device is None else device)
        return properties

    def capture_graph(*args: Any, **kwargs: Any) -> None:
        raise gpu.activity.lacks("graph capture (torch.cuda.CUDAGraph)")

    stream = Stream()

    def in_both() -> dict[str, Any]:
        return {
            "is_available": _always(True),
            "device_count": _always(1),
            "current_stream": _always(stream),
            "memory_stats": memory.statistics,  # torch's own memory_allocated and the like read this
            "reset_peak_memory_stats": memory.reset_peaks,
            "reset_accumulated_memory_stats": memory.reset_totals,
            **{name: _always(None) for name in ("synchronize", "set_stream", "empty_cache")},
        }

    cuda = {
        **in_both(),
        **dict.fromkeys(("init", "_lazy_init"), _initialise),
        "set_device": _select,
        **{name: lambda device: _select(device) for name in ("_exchange_device", "_maybe_exchange_device")},
        **{name: _always(None) for name in ("ipc_collect", "set_sync_debug_mode")},
        **dict.fromkeys(("reset_max_memory_allocated", "reset_max_memory_cached"), memory.reset_peaks),
        "set_per_process_memory_fraction": memory.set_fraction,
        "get_per_process_memory_fraction": lambda device=None: memory.fraction,
        "current_device": _always(0),
        "get_device_properties": get_device_properties,
        "get_arch_list": lambda: [card.target],
        "mem_get_info": memory.free_and_total,
        "is_current_stream_capturing": _always(False),
        "default_stream": _always(stream),
        "stream": _always(stream),
        "Stream": Stream,
        "Event": Event,
    }
    accelerator = {
        **in_both(),
        "current_accelerator": _always(torch.device("cuda")),
        "current_device_index": _always(0),
        "set_device_index": _select,
        "get_memory_info": cuda["mem_get_info"],
    }
    vars(torch.cuda).update(cuda)
    vars(torch.cuda.memory).update({name: value for name, value in cuda.items() if hasattr(torch.cuda.memory, name)})
    if hasattr(torch, "accelerator"):
        vars(torch.accelerator).update(accelerator)
    if hasattr(getattr(torch, "accelerator", None), "memory"):
        torch.accelerator.memory.memory_stats = memory.statistics
    torch.cuda.CUDAGraph.__new__ = capture_graph
    torch._C._scatter = lambda tensor, *layout: [tensor.to(DEVICE)]  # for nn.DataParallel
    for marker in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, marker, _always(0))
    torch.version.hip, torch.version.cuda = gpu.release, None
    # nn.LSTM asks this before it joins its weights, which torch does for cuDNN and never for MIOpen.
    torch.backends.cudnn.m.is_acceptable = _always(False)
