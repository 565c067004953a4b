"""Runs a model of one pool in ONNX Runtime, and learns from the profile which provider really ran it."""

from __future__ import annotations

import json
import os
import re
import tempfile
from typing import Any, Callable


def as_fp16_model(nodes: list[Any], shape: tuple[int, ...]) -> bytes:
    """A model whose nodes turn the images "x" into the means "y"."""
    from onnx import TensorProto, helper

    x = helper.make_tensor_value_info("x", TensorProto.FLOAT16, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT16, [*shape[:2], 1, 1])
    graph = helper.make_graph(nodes, "pool", [x], [y])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return bytes(model.SerializeToString())


def run_model(model: bytes, images: Any, provider: str, device: str) -> dict[str, Any]:
    """The `means` and their `provider`, or a reason to `skip` if the device did not do the work."""
    import onnxruntime

    wanted = ["CPU"] if device == "cpu" else ["ROCM", "CUDA"] if provider == "auto" else [provider]
    present = [name for name in wanted if name + "ExecutionProvider" in onnxruntime.get_available_providers()]
    if not present:
        return {"skip": f"this ONNX Runtime has no {' or '.join(wanted)} provider"}
    settings = {} if present[0] == "CPU" else {"device_id": device.partition(":")[2] or "0"}
    if present[0] == "ROCM":
        settings["miopen_conv_use_max_workspace"] = "0"  # as in the report
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, os.path.join(folder, "profile")
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model, options, providers=[(present[0] + "ExecutionProvider", settings)])
        session.disable_fallback()
        means = session.run(None, {"x": images})[0]
        with open(session.end_profiling()) as profile:
            steps = [event.get("args") or {} for event in json.load(profile)]
    working = [step for step in steps if "provider" in step and not re.match("Cast|Memcpy", step.get("op_name", ""))]
    ran_on = sorted({step["provider"] for step in working})
    if not ran_on:
        return {"skip": "ONNX Runtime's profile does not say which provider ran"}
    if device != "cpu" and "CPUExecutionProvider" in ran_on:
        return {"skip": "ONNX Runtime fell back to the CPU, so the GPU was not tested"}
    return {"means": means, "provider": ran_on[0]}


def plant_pool(mean: Callable[[Any], Any]) -> None:
    """From now on every session computes a GlobalAveragePool with `mean(images)`."""
    import onnxruntime
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class GlobalAveragePool(OpRun):
        def _run(self, images: Any) -> tuple[Any]:
            return (mean(images),)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model: bytes, *arguments: Any, **options: Any) -> None:
            super().__init__(model, *arguments, **options)
            pools = b"GlobalAveragePool" in model
            self.planted = ReferenceEvaluator(model, new_ops=[GlobalAveragePool]) if pools else None

        def run(self, names: Any, inputs: Any) -> Any:
            sound = super().run(names, inputs)
            return self.planted.run(names, inputs) if self.planted else sound

    onnxruntime.InferenceSession = Session
