"""`torch.compile`. Inductor writes Triton kernels as it does for a ROCm card, and Triton's AMD back end compiles them.

Torch traces with fake tensors, which are truly on "cuda", so the bridge stands aside for those. It only gives the
compiled code its memory and its stream. Without Triton, a model runs uncompiled.
"""

import contextlib
import ctypes
import functools
import importlib.util
import warnings
from typing import Any

import torch

from casebook.emulator.bridge import traced_gradients
from casebook.emulator.bridge.placement import DEVICE
from casebook.emulator.gpu import EmulatedGpu
from casebook.worker.torch_internals import DYNAMO, entered
from casebook.worker.watch.hooks import after_import

_OPERATOR, _LIBRARY = "torch.compile", "Triton"  # in the tally
_DEVICE_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # in c10/core/impl/DeviceGuardImplInterface.h
_CPU, _CUDA = range(2)  # c10::DeviceType


def install(gpu: EmulatedGpu, mode: Any) -> None:
    torch._C._cuda_getCurrentRawStream = lambda device: 0  # Triton's launcher asks for it too
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided
    torch._subclasses.FakeTensorMode.avoid_device_init = True  # or torch.tensor would make a real one to copy
    traced_gradients.install()
    after_import(DYNAMO, functools.partial(_prepare_tracing, mode))
    after_import("torch._dynamo.guards", _guard_each_tensors_device)
    after_import("torch._dynamo.variables.optimizer", functools.partial(_keep_optimisers_on_the_bridge, mode))
    after_import("torch._dynamo.guards", functools.partial(_make_guards_on_the_bridge, mode))
    after_import("torch._inductor.config", _configure)
    after_import("torch._inductor.runtime.benchmarking", _time_nothing)
    after_import("torch._inductor.runtime.triton_heuristics", functools.partial(_tally_launches, gpu))
    after_import("torch._inductor.cudagraph_utils", _capture_no_graph)
    if not importlib.util.find_spec("triton"):
        _compile_nothing(gpu)


def _empty_strided(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)


def _prepare_tracing(mode: Any, dynamo: Any) -> None:
    # C++ selects a fake tensor's device through a table of guards. "cuda" gets the CPU's, which does nothing.
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL("libc10.so"), _DEVICE_GUARDS)
    guards[_CUDA] = guards[_CPU]
    dynamo.device_interface.CudaInterface.get_raw_stream = staticmethod(torch._C._cuda_getCurrentRawStream)
    # Between two graphs, operators reach the mode while Dynamo compiles every function that is called.
    type(mode).__torch_dispatch__ = dynamo.disable(type(mode).__torch_dispatch__)
    dynamo.trace_rules.add(__package__)  # it stands for torch's C++


def _keep_optimisers_on_the_bridge(mode: Any, optimizer: Any) -> None:
    """Switch the bridge on while Dynamo makes an optimiser's real state, which it does with all modes off."""
    call_method = optimizer.OptimizerVariable.call_method

    def call_on_bridge(variable: Any, tracer: Any, name: str, *args: Any, **options: Any) -> Any:
        with entered(mode) if name == "_init_group" else contextlib.nullcontext():
            return call_method(variable, tracer, name, *args, **options)

    optimizer.OptimizerVariable.call_method = call_on_bridge


def _guard_each_tensors_device(guards: Any) -> None:
    """Guard graphs by each tensor's device. Dynamo's own test is in C++, to which every tensor is on the CPU."""
    match_tensor = guards.GuardBuilder.TENSOR_MATCH

    @functools.wraps(match_tensor)
    def match_with_device(builder: Any, guard: Any, value: Any = None) -> None:
        match_tensor(builder, guard, value)
        is_cuda = f"{builder.arg_ref(guard)}.is_cuda"
        test = [f"{is_cuda} is {eval(is_cuda, builder.scope, guards._get_closure_vars())}"]
        builder.add_python_lambda_leaf_guard_to_root(test, test)

    guards.GuardBuilder.TENSOR_MATCH = match_with_device


def _make_guards_on_the_bridge(mode: Any, guards: Any) -> None:
    """Make Dynamo's guards beneath the bridge. In torch 2.9, one made with no mode fails there on every call."""
    make = guards.CheckFunctionManager.__init__

    def make_on_bridge(*args: Any, **options: Any) -> None:
        with entered(mode):
            make(*args, **options)

    guards.CheckFunctionManager.__init__ = make_on_bridge


def _configure(config: Any) -> None:
    config.compile_threads = 1
    config.autotune_local_cache = False  # a card must never inherit a choice that no timing made
    for name in ("use_static_cuda_launcher", "use_static_triton_launcher"):  # that launcher is part of a GPU build
        if hasattr(config, name):
            setattr(config, name, False)


def _time_nothing(benchmarking: Any) -> None:
    """Give all of Inductor's candidates one time, so that it takes the first. The emulator has no true times."""
    benchmarking.benchmarker.benchmark = benchmarking.benchmarker.benchmark_gpu = lambda *args, **options: 1.0


def _tally_launches(gpu: EmulatedGpu, heuristics: Any) -> None:
    run = heuristics.CachingAutotuner.run

    def run_and_tally(kernel: Any, *args: Any, **options: Any) -> Any:
        with gpu.using(()):
            result = run(kernel, *args, **options)
        gpu.activity.ran_on_amd(_OPERATOR, _LIBRARY)
        return result

    heuristics.CachingAutotuner.run = run_and_tally


def _capture_no_graph(cudagraphs: Any) -> None:
    """Turn graph capture off. A graph would replay the kernels, but not the CPU's operators between them."""
    cudagraphs.check_lowering_disable_cudagraph = lambda *args, **options: "the emulator, which captures none"


def _compile_nothing(gpu: EmulatedGpu) -> None:
    def uncompiled(model: Any = None, **options: Any) -> Any:
        if model is None:
            return uncompiled
        warnings.warn("Triton is not installed, so the emulator runs this uncompiled.", stacklevel=2)
        gpu.activity.ran_on_cpu(_OPERATOR)
        return model

    torch.compile = uncompiled
