"""Sends healthy calls through the emulator, and judges each against float64 on the CPU.

    python benchmarks/emulator/healthy.py [--target GFX] [--family NAME] [--seed N] [--only INDEX] [--rocm VERSION]

The shapes are small and far from any known fault, so a wrong answer is a suspect in the emulator. A call is
inconclusive if the emulator lacked something, or if no AMD library ran it. The exit status is 1 if a call is wrong,
and 2 if 5% or more are inconclusive. The family "solvers" judges each convolution under every solver that applies,
and "triton" runs kernels with drawn tiles in whichever Triton is on PYTHONPATH.

By default it sends products and their gradients, convolutions, recurrent layers and solves to four RDNA targets, in
fp32, fp16 and bf16, with transposes, odd sizes and batches.

An MI200 cuts an fp16 gradient's factors to bf16 by design, and the emulated one does too. This benchmark turns that
off, where a hunt and the survey allow for it. See
https://rocm.docs.amd.com/projects/MIOpen/en/latest/MI200AlternateImplementation.html.
"""

import argparse
import itertools
import json
import math
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor, nn

from casebook.emulator import Unsupported
from casebook.emulator.cards import CARDS
from casebook.worker.emulators import SOLVER_VARIABLE
from casebook.worker.oracle import HEADROOM, judge

TARGETS = ("gfx1200", "gfx1201", "gfx1100", "gfx1151")
TYPES = (torch.float32, torch.float16, torch.bfloat16)
BLAS_LIBRARIES = ("hipBLASLt", "rocBLAS")
VERDICTS = ("right", "wrong", "inconclusive")
MOST_INCONCLUSIVE = 0.05
RESULT_MARK = "healthy: "


@dataclass(frozen=True)
class Call:
    label: str
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    backward: bool = False
    blas: str | None = None
    # For a sum of products, the most terms in one sum. The bound then follows from the magnitudes summed.
    terms: int | None = None
    # Otherwise the error allowed, in units of the type's epsilon times the largest value of the answer.
    roundings: float = 0.0
    every_solver: bool = False


@dataclass(frozen=True)
class Outcome:
    target: str
    family: str
    index: int
    label: str
    verdict: str
    detail: str
    seconds: float = 0.0


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def normal(dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    return [torch.randn(shape).to(dtype) for shape in shapes]


def length(draw: random.Random) -> int:
    """Mostly odd sizes, which end in a partial tile."""
    return draw.choice([draw.randint(1, 9), draw.randint(10, 70), draw.randint(71, 200), draw.choice([16, 64, 128])])


def laid_out(matrices: Tensor, layout: str) -> Tensor:
    """The same values, stored by rows (N), by columns (T), or by rows with a gap after each (P)."""
    if layout == "P":
        return nn.functional.pad(matrices, (1, 2), value=1e4)[..., 1:-2]
    return matrices.mT.contiguous().mT if layout == "T" else matrices


def product(draw: random.Random, form: str, dtype: torch.dtype, blas: str) -> Call:
    m, n, k, batch = length(draw), length(draw), length(draw), draw.randint(2, 5)
    first, second = draw.choice("NTP"), draw.choice("NTP")
    operator, shapes = {
        "mm": (lambda a, b: a @ b, [(m, k), (k, n)]),
        "addmm": (lambda a, b, bias: torch.addmm(bias, a, b), [(m, k), (k, n), (n,)]),
        "scaled addmm": (lambda a, b, c: torch.addmm(c, a, b, beta=0.5, alpha=2), [(m, k), (k, n), (m, n)]),
        "bmm": (torch.bmm, [(batch, m, k), (batch, k, n)]),
        "baddbmm": (lambda a, b, c: torch.baddbmm(c, a, b, beta=2), [(batch, m, k), (batch, k, n), (m, n)]),
        "mv": (lambda a, b: a @ b[:, 0], [(m, k), (k, 2)]),
        "dot": (lambda a, b: a[0] @ b[:, 0], [(2, k), (k, 2)]),
        "linear": (lambda a, b, bias: nn.functional.linear(a, b.T, bias), [(batch, m, k), (k, n), (n,)]),
    }[form]
    sizes = " ".join("x".join(map(str, shape)) for shape in shapes)
    return Call(
        f"{form} {name_of(dtype)} {first}{second} {sizes}, prefers {blas}",
        lambda a, b, *rest: operator(laid_out(a, first), laid_out(b, second), *rest),
        normal(dtype, *shapes),
        backward=form == "linear",
        blas=blas,
        terms=max(batch * m, n, k) if form == "linear" else k,
    )


def products(draw: random.Random) -> Iterator[Call]:
    for dtype, blas in itertools.product(TYPES, BLAS_LIBRARIES):
        for form in ("mm", "addmm", draw.choice(["scaled addmm", "baddbmm"]), "bmm", draw.choice(["mv", "dot"])):
            yield product(draw, form, dtype, blas)


def gradients(draw: random.Random) -> Iterator[Call]:
    for dtype, blas in itertools.product(TYPES, BLAS_LIBRARIES):
        yield product(draw, "linear", dtype, blas)


def convolution(draw: random.Random, form: str, dtype: torch.dtype, backward: bool) -> Call:
    rank = {"1D": 1, "3D": 3}.get(form, 2)
    groups = {"grouped": 2, "depthwise": draw.randint(3, 9)}.get(form, 1)
    inward, outward = (1, 1) if form == "depthwise" else (draw.randint(2, 17), draw.randint(2, 17))
    side = 1 if form == "1x1" else draw.choice([2, 3, 3, 5] if rank < 3 else [2, 3])
    options = {"stride": draw.choice([1, 1, 2]), "padding": draw.randint(0, side // 2), "groups": groups}
    options["dilation"] = 2 if form == "dilated" else 1
    picture = [draw.randint(9, 20) if rank < 3 else draw.randint(4, 7) for _ in range(rank)]
    channels = (groups * inward, outward) if form == "transposed" else (groups * outward, inward)
    shapes = [(draw.randint(1, 3), groups * inward, *picture), (*channels, *[side] * rank), (groups * outward,)]
    convolve = getattr(nn.functional, f"conv{'_transpose' if form == 'transposed' else ''}{rank}d")
    return Call(
        f"{form} {name_of(dtype)} {shapes[0]} * {shapes[1]} {options}{' and backward' if backward else ''}",
        lambda *tensors: convolve(*tensors, **options),
        normal(dtype, *shapes),
        backward,
        terms=max(max(inward, outward) * side**rank, shapes[0][0] * math.prod(picture) if backward else 0),
    )


def convolutions(draw: random.Random) -> Iterator[Call]:
    for dtype in TYPES:
        yield convolution(draw, "2D", dtype, backward=False)
        yield convolution(draw, "2D", dtype, backward=True)
    for form in ("1x1", "1D", "3D", "grouped", "depthwise", "dilated", "transposed"):
        yield convolution(draw, form, draw.choice(TYPES), backward=draw.random() < 0.5)


def tiled_convolutions(draw: random.Random) -> Iterator[Call]:
    """Most solvers apply only to round numbers of channels and pictures."""
    for dtype, side, stride in itertools.product(TYPES, (1, 3, 5), (1, 2)):
        batch, inward, outward = (draw.choice([4, 8, 16, 32]) for _ in range(3))
        picture, options = draw.choice([4, 7, 8, 14]), {"stride": stride, "padding": draw.choice([0, side // 2])}
        shapes = (batch, inward, max(picture, side), picture + side // 2 * 2), (outward, inward, side, side)
        yield Call(
            f"{name_of(dtype)} {shapes[0]} * {shapes[1]} {options}",
            partial(torch.conv2d, **options),
            normal(dtype, *shapes),
            backward=True,
            terms=max(max(inward, outward) * side**2, math.prod(shapes[0]) // inward),
            every_solver=True,
        )


def recurrent_layer(draw: random.Random, kind: type[nn.RNNBase], dtype: torch.dtype, backward: bool) -> Call:
    options = {"num_layers": draw.randint(1, 2), "bidirectional": draw.random() < 0.5}
    layer = kind(draw.randint(3, 20), draw.randint(3, 40), batch_first=draw.random() < 0.5, **options).train(backward)
    names = [name for name, _ in layer.named_parameters()]
    shape = draw.randint(2, 7), draw.randint(2, 7), layer.input_size

    def run(sequences: Tensor, *weights: Tensor) -> Tensor:
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), sequences)[0]

    return Call(
        f"{layer} {name_of(dtype)} {shape}{' and backward' if backward else ''}",
        run,
        [*normal(dtype, shape), *(weight.detach().to(dtype) for weight in layer.parameters())],
        backward,
        roundings=64 if dtype == torch.float32 else 8,
    )


def recurrent_layers(draw: random.Random) -> Iterator[Call]:
    for dtype, backward in itertools.product(TYPES[:2], (False, True)):
        yield recurrent_layer(draw, nn.LSTM, dtype, backward)
    yield recurrent_layer(draw, draw.choice([nn.GRU, nn.RNN]), torch.float32, backward=True)


def solve(draw: random.Random, form: str, dtype: torch.dtype) -> Call:
    batch, size, columns = draw.choice([1, 3, 11]), draw.randint(2, 40), draw.randint(1, 12)
    # Singular values between 1 and 2 keep the error small. A random rotation makes the rows swap.
    rotation = torch.linalg.qr(torch.randn(batch, size, size, dtype=torch.float64)).Q
    matrices = rotation * (1 + torch.rand(batch, 1, size))
    function = {
        "solve": torch.linalg.solve,
        "inv": lambda a, b: torch.linalg.inv(a) + 0 * b.sum(),
        "lu_solve": lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b),
        "cholesky": lambda a, b: torch.cholesky_solve(b, torch.linalg.cholesky(a)),
    }[form]
    matrices = matrices @ rotation.mT if form == "cholesky" else matrices
    backward = draw.random() < 0.5
    return Call(
        f"{form} {name_of(dtype)} {batch}x{size}x{size}, {columns} columns{' and backward' if backward else ''}",
        function,
        [matrices.to(dtype), *normal(dtype, (batch, size, columns))],
        backward,
        roundings=32 * size,
    )


def solves(draw: random.Random) -> Iterator[Call]:
    for form in ("solve", "inv", "lu_solve", "cholesky"):
        yield solve(draw, form, torch.float32)
    yield solve(draw, draw.choice(["solve", "cholesky"]), torch.float64)


def triton_calls(draw: random.Random) -> Iterator[Call]:
    def run(name: str, layouts: str, *tensors: Tensor, **options: object) -> Tensor:
        import triton_kernels

        return getattr(triton_kernels, name)(*map(laid_out, tensors, layouts), **options)

    for dtype, name in itertools.product(TYPES, ("product", "product", "attention", "centred_sums")):
        m, n, k, head = length(draw), length(draw), length(draw), draw.choice([16, 32, 64])
        options = {"num_warps": draw.choice([1, 2, 4, 8]), "num_stages": draw.randint(1, 3)}
        tile = {"tile": [draw.choice([16, 32, 64]) for _ in range(3)]}
        shapes, layouts, own = {
            "product": ([(m, k), (k, n)], draw.choices("NTP", k=2), tile),
            "attention": ([(m, head), (n, head), (n, head)], "NNN", tile),
            "centred_sums": ([(min(m, 60), min(n, 128))], draw.choice("NTP"), {"axis": draw.randint(0, 1)}),
        }[name]
        label = f"{name} {name_of(dtype)} {shapes} {''.join(layouts)} {options | own}"
        function = partial(run, name, layouts, **options, **own)
        yield Call(label, function, normal(dtype, *shapes), roundings=64 if dtype == torch.float32 else 2)


FAMILIES = {
    "products": products,
    "gradients": gradients,
    "convolutions": convolutions,
    "recurrent": recurrent_layers,
    "solves": solves,
    "solvers": tiled_convolutions,
    "triton": triton_calls,
}


def calls_of(target: str, family: str, seed: int) -> list[Call]:
    draw = random.Random(f"{target} {family} {seed}")
    torch.manual_seed(draw.getrandbits(32))
    return list(FAMILIES[family](draw))


def evaluate(call: Call, prepare: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The answer, then each input's gradient, with every tensor that goes in passed through `prepare`."""
    inputs = [prepare(tensor).detach().requires_grad_(call.backward) for tensor in call.inputs]
    output = call.function(*inputs)
    if not call.backward:
        return [output]
    slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(call.inputs[0].dtype)
    return [output.detach(), *torch.autograd.grad(output, inputs, prepare(slope))]


def bounds(call: Call, references: list[Tensor]) -> list[Tensor]:
    """For sums of products this is the oracle's bound, with magnitudes that the same call adds up on the CPU."""
    number = torch.finfo(call.inputs[0].dtype)
    if call.terms is None:
        return [call.roundings * number.eps * reference.abs().max() for reference in references]
    magnitudes = evaluate(call, lambda tensor: tensor.double().abs())
    squares = evaluate(call, lambda tensor: tensor.double().square())
    summing = HEADROOM * 2.0**-23 * math.sqrt(call.terms)
    # MIOpen keeps partial sums in the narrow type, and BLAS may where a sum is long.
    rounds_parts = call.blas is None or call.terms >= 128
    rounded = [
        reference.abs() + 2 * rounds_parts * square.sqrt()
        for reference, square in zip(references, squares, strict=True)
    ]
    # Torch may round the product before it adds the bias, which is what the call gives for an input of zeros.
    first, *others = (tensor.double() for tensor in call.inputs)
    rounded[0] += call.function(torch.zeros_like(first), *others).abs()
    return [
        2 * number.eps * part + summing * magnitude + number.tiny
        for part, magnitude in zip(rounded, magnitudes, strict=True)
    ]


def first_error(call: Call, results: list[Tensor]) -> str | None:
    references = evaluate(call, Tensor.double)
    for index, (result, *expected) in enumerate(zip(results, references, bounds(call, references), strict=True)):
        verdict = judge(result.cpu(), *expected)
        if not verdict["ok"]:
            return f"{f'gradient {index - 1}' if index else 'output'}: {verdict['summary']}"
    return None


def try_call(call: Call) -> tuple[str, str]:
    """The verdict and its reason. It runs in the emulated Python."""
    torch.backends.cuda.preferred_blas_library(
        {"hipBLASLt": "cublaslt", "rocBLAS": "cublas", None: "default"}[call.blas]
    )
    os.environ["DISABLE_ADDMM_CUDA_LT"] = str(int(call.blas == "rocBLAS"))
    gpu = sys.modules["casebook_emulator"]
    gpu.take_activity()
    try:
        results = evaluate(call, Tensor.cuda)
    except Unsupported as error:
        return "inconclusive", str(error).splitlines()[0]
    except Exception as error:
        is_too_large = type(error).__name__ == "OutOfResources"  # Triton's word for a tile that the card cannot hold
        return "inconclusive" if is_too_large else "wrong", f"{type(error).__name__}: {error}"
    done = gpu.take_activity()
    if not done["kernels"]:
        return "inconclusive", "no AMD kernel ran"
    error_found = first_error(call, results)
    return ("wrong", error_found) if error_found else ("right", "")


def try_every_solver(call: Call) -> tuple[str, str]:
    with sys.modules["casebook_emulator"].listing_solvers() as passes:
        evaluate(call, Tensor.cuda)
    failures = {}
    for turn in range(max(map(len, passes))):
        os.environ[SOLVER_VARIABLE] = chosen = ";".join(solvers[turn % len(solvers)] for solvers in passes)
        print(chosen, flush=True)  # the last words, if one of them kills the process
        if (found := try_call(call))[0] != "right":
            failures[f"{chosen}: {found[1]}"] = found[0]
        del os.environ[SOLVER_VARIABLE]
    if failures:
        return max(failures.values()), "\n    ".join(failures)  # "wrong" before "inconclusive"
    return "right", " ".join(name for solvers in passes for name in solvers)


def work(target: str, family: str, seed: int, indices: Sequence[int]) -> None:
    # An MI200 would cut the factors of an fp16 gradient to bf16, which these bounds do not allow.
    os.environ.update(MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL="0", ROCBLAS_INTERNAL_FP16_ALT_IMPL="0")
    calls = calls_of(target, family, seed)
    for index in indices:
        started = time.monotonic()
        verdict, detail = (try_every_solver if calls[index].every_solver else try_call)(calls[index])
        outcome = Outcome(target, family, index, calls[index].label, verdict, detail, time.monotonic() - started)
        print(RESULT_MARK + json.dumps(asdict(outcome)), flush=True)


def outcomes_of(target: str, family: str, options: argparse.Namespace) -> Iterator[Outcome]:
    """A call that kills its process is wrong, and the rest go on in a new one."""
    calls = calls_of(target, family, options.seed)
    left = [index for index in range(len(calls)) if not options.only or index in options.only]
    while left:
        command = [
            sys.executable,
            "-m",
            "casebook.emulator",
            target,
            options.rocm,
            sys.executable,
            __file__,
            "--emulated",
        ]
        command += ["--target", target, "--family", family, "--seed", str(options.seed), "--only", *map(str, left)]
        last_words = ""
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            for line in process.stdout or ():
                if line.startswith(RESULT_MARK):
                    left.pop(0)
                    yield Outcome(**json.loads(line.removeprefix(RESULT_MARK)))
                elif line.strip():
                    last_words = line.strip()
        if left:
            index, verdict = left.pop(0), "wrong" if process.returncode < 0 else "inconclusive"
            detail = f"the process ended with status {process.returncode}: {last_words}"
            yield Outcome(target, family, index, calls[index].label, verdict, detail)


def summarise(outcomes: list[Outcome]) -> int:
    print(f"\n{'':14}" + "".join(f"{verdict:>14}" for verdict in VERDICTS))
    for family in [*dict.fromkeys(outcome.family for outcome in outcomes), "all"]:
        counts = Counter(outcome.verdict for outcome in outcomes if family in (outcome.family, "all"))
        print(f"{family:14}" + "".join(f"{counts[verdict]:14}" for verdict in VERDICTS))
    right = (it.detail.split() for it in outcomes if it.family == "solvers" and it.verdict == "right")
    if solvers := Counter(itertools.chain.from_iterable(right)):
        print("\nRight solvers:", ", ".join(f"{name} ({count})" for name, count in sorted(solvers.items())))
    share = counts["inconclusive"] / len(outcomes) if outcomes else 1.0
    print(f"\n{share:.1%} of {len(outcomes)} calls were inconclusive.")
    return 1 if counts["wrong"] else 2 if share >= MOST_INCONCLUSIVE else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", nargs="+", choices=CARDS, default=TARGETS)
    parser.add_argument(
        "--family", nargs="+", choices=FAMILIES, default=list(FAMILIES)[:-2], help="solves need rocSOLVER"
    )
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other shapes")
    parser.add_argument("--only", nargs="+", type=int, metavar="INDEX", help="these calls of each family")
    parser.add_argument("--rocm", default="7.2.4")
    parser.add_argument("--verbose", action="store_true", help="list the right calls too")
    parser.add_argument("--emulated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.emulated:
        work(options.target[0], options.family[0], options.seed, options.only)
        return 0
    outcomes = []
    for family, target in itertools.product(options.family, options.target):
        for outcome in outcomes_of(target, family, options):
            outcomes.append(outcome)
            if options.verbose or outcome.verdict != "right":
                place = f"--target {target} --family {family} --only {outcome.index}"
                print(f"{outcome.verdict} ({outcome.seconds:.1f} s): {outcome.label} [{place}]", flush=True)
                if outcome.detail:
                    print(f"    {outcome.detail}", flush=True)
    return summarise(outcomes)


if __name__ == "__main__":
    sys.exit(main())
