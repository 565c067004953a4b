"""Runs calls like those of upstream's reports on the emulator, and prints each result beside the reported one.

python benchmarks/emulator/upstream.py [--target GFX] [--rocm VERSION]
"""

import argparse

from casebook.emulator.launcher import prepare, python_command
from casebook.stack import Stack
from casebook.worker.oracle import judge, product_reference


def product(rows, inputs, outputs, device, dtype="float32", bias=True, rocblas=False):
    import os

    import torch

    if rocblas:
        os.environ["DISABLE_ADDMM_CUDA_LT"] = "1"
        torch.backends.cuda.preferred_blas_library("cublas")
    torch.manual_seed(0)
    block, weights, shift = (
        torch.randn(shape).to(getattr(torch, dtype)) for shape in [(509, inputs), (inputs, outputs), outputs]
    )
    table, weights, shift = block.to(device).repeat(rows // 509 + 1, 1)[:rows], weights.to(device), shift.to(device)
    output = torch.addmm(shift, table, weights) if bias else table @ weights
    return judge(output, *product_reference(block, weights, shift if bias else None, output))


def lstm(batch, device):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.LSTM(60, 128, batch_first=True, bidirectional=True).requires_grad_(False).half()
    sequences = torch.randn(3, 600, 60).half()
    output = layers.to(device)(sequences.to(device)[torch.arange(batch) % 3])[0]
    return judge(output, layers.to("cpu", torch.float64)(sequences.double())[0], 0.02)


LAYER = {"inputs": 256, "outputs": 3}  # the first chapter's last layer; that report's own may differ
CALLS = [
    ("legacy-rocm-build 6595: right", product, {"rows": 524_288, **LAYER}),
    ("legacy-rocm-build 6595: wrong from row 524,288", product, {"rows": 600_000, **LAYER}),
    ("legacy-rocm-build 6595: nearly all wrong", product, {"rows": 1_680_000, **LAYER, "rocblas": True}),
    ("legacy-rocm-build 6595: right", product, {"rows": 1_680_000, **LAYER, "dtype": "float16"}),
    ("rocm-libraries 5706: wrong", product, {"rows": 9_530_399, "inputs": 4, "outputs": 4, "bias": False}),
    ("rocm-libraries 9184: wrong", product, {"rows": 9_530_399, "inputs": 4, "outputs": 4, "rocblas": True}),
    ("pytorch 177834: right", lstm, {"batch": 100}),
    ("pytorch 177834: wrong", lstm, {"batch": 110}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="gfx1201")
    parser.add_argument("--rocm")
    options = parser.parse_args()
    prepare(options.target, options.rocm, ["hipblaslt", "miopen"])
    with Stack(python_command(options.target, options.rocm), "cuda", evidence="emulated") as stack:
        for reported, probe, arguments in CALLS:
            outcome = stack.probe(probe, fresh=True, **arguments)
            kernel = outcome.activity and outcome.activity.tallest
            print(f"{probe.__name__} {arguments}\n    on gfx1201, {reported}")
            print(f"    emulated: {outcome.reason}; tallest grid {kernel and kernel.grid}", flush=True)


if __name__ == "__main__":
    main()
