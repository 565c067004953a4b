# %% [markdown]
# # A full-HD image comes back corrupt

# %% tags=["parameters"]
width = 1920
height = 1080
dtype = "float32"
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
import re

from casebook import find_edge, is_wrong_or_crashed, machine_terms, open_case
from casebook.worker.oracle import judge, poison, product_reference, thumbnail

case = open_case("mlp-large-batch", globals())
stack = case.stack("torch")

pixels = width * height
SIZES = [3, 256, 256, 256, 256, 3]
KNOWN_EDGES = {"float32": 2**19, "float16": 2**20, "bfloat16": 2**20}


def out_of_reach(dtype):
    edge = KNOWN_EDGES[dtype]
    return "" if pixels > edge else f"the known fault needs more than {edge:,} rows in {dtype}"


# %% [markdown]
# ## What was reported
#
# Someone taught a small network to turn any colour into pure red, and gave it a picture of random colours.
# At 960x540 the picture came back red. At 1920x1080 it came back corrupt, on the GPU only, with no error.
# Another report finds the same fault in fp64, which this chapter does not run.
#
# The network treats each pixel as one row of a table. Each of its five layers multiplies that table by a matrix of
# weights. This *matrix product* is called a GEMM, and ROCm's libraries hipBLASLt and rocBLAS do the work.


# %%
def make_network(seed, sizes=SIZES):
    import torch
    from torch import nn

    torch.manual_seed(seed)
    steps = []
    for inputs, outputs in zip(sizes, sizes[1:]):
        steps += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*steps[:-1], nn.Sigmoid())


# %% [markdown]
# We train it with the report's recipe. That happens on the CPU, so that only the rendering is under test.


# %% tags=["hide-input"]
def train(seed):
    import torch

    network = make_network(seed)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.1)
    red = torch.tensor([1.0, 0.0, 0.0]).expand(1024, 3)
    for _ in range(100):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(network(torch.rand(1024, 3)), red).backward()
        optimiser.step()
    return network.state_dict()


trained = stack.probe(train, seed=seed)

# %% [markdown]
# ## See it
#
# We render the picture on the device, and compare every pixel with the same network in float64 on the CPU.
# The input repeats a few thousand colours, so that this reference is quick to compute.


# %% tags=["hide-input"]
def load_network(weights, seed):
    """The trained network. Without weights, a narrow untrained one whose signal neither dies nor saturates."""
    import torch

    if weights:
        network = make_network(seed)
        network.load_state_dict({name: torch.as_tensor(values) for name, values in weights.items()})
    else:
        network = make_network(seed, [3, 32, 32, 3])
        for layer in network[::2]:
            torch.nn.init.kaiming_normal_(layer.weight)
    return network.requires_grad_(False)


def make_input(width, height, noise):
    """A palette, and each pixel's place in it: random colours, or rings on a gradient."""
    import torch

    if noise:
        return torch.rand(4099, 3), torch.randint(4099, (width * height,))
    y, x = torch.linspace(-1, 1, 90)[:, None].expand(90, 160), torch.linspace(-1.8, 1.8, 160).expand(90, 160)
    palette = torch.stack([x, y, torch.cos(7 * (x * x + y * y).sqrt())], -1).reshape(-1, 3)
    index = (torch.arange(height) * 90 // height)[:, None] * 160 + torch.arange(width) * 160 // width
    return palette, index.flatten()


def compare_pictures(picture, reference, width, height):
    import torch

    # Two steps of an 8-bit display, or what a narrow type loses over five layers.
    verdict = judge(picture, reference, max(2 / 255, 16 * torch.finfo(picture.dtype).eps))
    picture, reference = (image.float().cpu().reshape(height, width, 3) for image in (picture, reference))
    difference = thumbnail((picture - reference).abs().amax(2), keep_peaks=True)
    images = {"picture": thumbnail(picture), "reference": thumbnail(reference), "difference": difference}
    return {**verdict, **images, "extent": [width, height]}


# %%
def render(width, height, dtype, seed, device, weights=None):
    import torch

    dtype = getattr(torch, dtype)
    network = load_network(weights, seed).to(device, dtype)
    palette, index = make_input(width, height, noise=bool(weights))

    picture = network(palette[index].to(device, dtype))

    reference = network.to("cpu", torch.float64)(palette.to(dtype).double())[index]
    return compare_pictures(picture, reference, width, height)


# %%
settings = {"dtype": dtype, "seed": seed}
large = stack.probe(render, width=width, height=height, weights=trained, **settings)
case.show_diff(large, f"the trained network at {width}x{height}")

# %% [markdown]
# A healthy stack shows a red picture and no difference. On an affected one, the lower part of the picture is never
# computed. A card shows whatever that memory held before; the emulator fills it with a marker, which comes out black.
#
# The same network on a picture of half the width and height is our control.

# %%
small = stack.probe(render, width=width // 2, height=height // 2, weights=trained, **settings)
case.show_diff(small, f"the trained network at {width // 2}x{height // 2}")

# %% tags=["hide-input"]
case.record(
    "the report's picture",
    large,
    signature=lambda outcome: outcome.status == "wrong" and small.ok,  # right when small, wrong when large
    control=small,
    out_of_reach=out_of_reach(dtype),
)

# %% [markdown]
# A red picture is a poor test, because the trained network says "red" whatever it is given. That includes the
# wreckage of an earlier layer. An untrained network draws a picture that depends on every layer.

# %%
rings = stack.probe(render, width=width, height=height, **settings)
case.show_diff(rings, f"a small untrained network at {width}x{height}")

# %% [markdown]
# Better still is to check each layer alone, on a sound input. Every value is compared with float64, and may be off by
# no more than rounding explains. Layers 3 and 4 have the same shape as layer 2.


# %%
def one_layer(layer, rows, dtype, seed, device, chunk=None):
    import torch

    dtype = getattr(torch, dtype)
    linear = make_network(seed)[2 * layer - 2].requires_grad_(False).to(device, dtype)
    block = torch.randn(509, linear.in_features).to(dtype)  # a prime, so no power of two lines up with it
    inputs = block.to(device).repeat(rows // 509 + 1, 1)[:rows]
    poison((rows, linear.out_features), dtype, device)

    output = torch.cat([linear(part) for part in inputs.split(chunk)]) if chunk else linear(inputs)

    return judge(output, *product_reference(block, linear.weight.T, linear.bias, output))


# %% tags=["hide-input"]
def name_layer(layer):
    return f"layer {layer}, Linear({SIZES[layer - 1]}, {SIZES[layer]})"


layers = {}
for layer in (5, 1, 2):  # the quickest first
    layers[layer] = stack.probe(one_layer, layer=layer, rows=pixels, **settings)
    if is_wrong_or_crashed(layers[layer]):
        break
rows = [{"operator": name_layer(layer), "result": outcome} for layer, outcome in layers.items()]
case.table(rows, f"Each layer by itself on {pixels:,} rows, until one is wrong.")

unanswered = next((layer for layer, outcome in layers.items() if not outcome.ok), 5)
suspect = layer if is_wrong_or_crashed(layers[layer]) else unanswered

# %% [markdown]
# ## Find the edge
#
# If a layer is right on few rows and wrong on many, there is an edge between them. We search the layer that went
# wrong, or the last one if none did. The search tries sizes near each power of two, bisects the gap between a right
# size and a wrong one, and confirms both sides in fresh processes.

# %% tags=["hide-input"]
sizes = range(1, pixels + 1)
search = {"on": stack, "signature": is_wrong_or_crashed, "layer": suspect, "seed": seed}

# %%
edge = find_edge(one_layer, "rows", sizes, dtype=dtype, **search)
case.show_search(edge)

# %% tags=["hide-input"]
case.record("rows of a matrix product", edge, out_of_reach=out_of_reach(dtype), operator=name_layer(suspect))
if edge.last_good:
    terms = ", or ".join(machine_terms(edge.last_good)) or "no round number to a computer"
    where = f"line {edge.last_good // width + 1:,} of the picture"
    case.say(f"The last good size, {edge.last_good:,} rows, is {terms}. It ends in {where}.", evidence=edge.evidence)

# %% [markdown]
# ## Why it happens
#
# A library cuts a product's output into small *tiles*, and starts a GPU program, a *kernel*, with one group of threads
# for each tile. These *workgroups* are laid out in a grid, and each finds its tile from its x and y in that grid.
#
# For a layer with three outputs, hipBLASLt picks a kernel whose tiles are 8 rows high, and stacks them along y.
# On a gfx12 card, y has 16 bits. That is enough for 65,536 tiles, or 524,288 rows. A 960x540 picture has 518,400 rows,
# which just fit. Full HD has four times as many.
#
# The emulator sees each launch. When it runs this chapter, the next table shows both sides of the edge, and the same
# call on a card of the other generation.


# %% tags=["hide-input"]
def name_kernel(name):
    """A product kernel's name is hundreds of letters long. It starts with layouts and types, and MT is the tile."""
    parts = re.match(r"((?:[A-Za-z]+_){4}).*?(MT(\d+)x(\d+))", name)
    return f"{parts[1]}…{parts[2]}…, tile {parts[3]}x{parts[4]}" if parts else name[:40]


last_good = edge.last_good or min(KNOWN_EDGES[dtype], pixels - 1)
call = {"layer": suspect, **settings}
if case.emulated:
    here, other = case.facts.arch, "gfx1100" if case.facts.arch.startswith("gfx12") else "gfx1201"
    launches = {f"{here}, {n:,} rows": stack.probe(one_layer, rows=n, **call) for n in (last_good, last_good + 1)}
    past_the_edge = list(launches.values())[-1]
    twin = case.twin(other)
    if twin:
        with twin:
            launches[f"{other}, {last_good + 1:,} rows"] = twin.probe(one_layer, rows=last_good + 1, **call)
    case.show_launches(launches, f"The kernel and the grid for {name_layer(suspect)}.", name_kernel)
    case.show_id_reads(past_the_edge)

# %% [markdown]
# A gfx12 card gives each workgroup its y and z as the two halves of one register, `ttmp7`, and the kernel keeps the low
# 16 bits as y. Workgroup 65,536 therefore takes itself for workgroup 0. It computes the first rows again, and nobody
# computes the rows that were its own. The library gets no error, because the HIP call that it uses,
# `hipExtModuleLaunchKernel`, does not check the grid's height.
#
# A gfx11 card escapes because its workgroups get each of x, y and z in a whole register. In Debian's 7.2.4, the library
# also lays the tiles out along x there.
#
# Upstream describes the extra workgroups as dropped, where the emulator
# [assumes that they wrap around](../book/manual/emulator.md#what-is-assumed). Either way, the same rows stay unwritten.
#
# ## What to do
#
# Keep each product under the edge. Pixels do not affect each other, so chunks give the same picture:
#
# ```python
# picture = torch.cat([network(part) for part in pixels.split(524_288)])
# ```
#
# We test that on the whole picture's rows, and the other things that people try: a narrower type, and the other
# library. torch sends a product with a bias to hipBLASLt whichever library is preferred, so reaching rocBLAS also takes
# `DISABLE_ADDMM_CUDA_LT=1`. On a stack that never failed, the table shows only that they do no harm.


# %% tags=["hide-input"]
def with_library(library, device, **arguments):
    import os

    import torch

    if device == "cpu" or not hasattr(torch.backends.cuda, "preferred_blas_library"):
        return {"skip": "only a GPU under torch 2.4 or newer has a choice of library"}
    os.environ["DISABLE_ADDMM_CUDA_LT"] = str(int(library == "cublas"))
    torch.backends.cuda.preferred_blas_library(library)
    return one_layer(device=device, **arguments)


whole = {**call, "rows": pixels}
chunk = edge.last_good or KNOWN_EDGES["float32"]
tried = {f"chunks of {chunk:,} rows": stack.probe(one_layer, chunk=chunk, **whole)}
narrow_types = [narrow for narrow in ("float16", "bfloat16") if narrow != dtype]
for narrow in narrow_types:
    tried[narrow] = stack.probe(one_layer, **{**whole, "dtype": narrow})
for library, on_rocm in [("cublas", "rocBLAS"), ("cublaslt", "hipBLASLt")]:  # torch keeps NVIDIA's names on ROCm
    tried[f"{library} ({on_rocm} on ROCm)"] = stack.probe(with_library, library=library, fresh=True, **whole)
table = [{"workaround": name, "result": outcome} for name, outcome in tried.items()]
case.table(table, f"Workarounds for {name_layer(suspect)}, on {pixels:,} rows.")
case.show_launches(tried, "The kernel and the grid behind each workaround.", name_kernel)

# %% [markdown]
# A pass here depends on the build. Debian's rocBLAS picks a taller tile, while one report finds AMD's own rocBLAS wrong
# just past 524,288 rows. That report also finds fp16 and bf16 right at up to 1.68 million rows. But a narrow type only
# brings another kernel, which has 65,536 tiles too. So where a narrow type fails, we find its own edge.

# %% tags=["hide-input"]
for narrow in narrow_types:
    result = tried[narrow]
    if is_wrong_or_crashed(result):
        result = find_edge(one_layer, "rows", sizes, dtype=narrow, scan=False, **search)
    case.record(f"rows in {narrow}", result, out_of_reach=out_of_reach(narrow), operator=name_layer(suspect))

# %% [markdown]
# To test your own machine, run this script. It needs only torch, and exits with 1 if a layer is wrong.

# %% tags=["hide-input"]
case.reproducer(one_layer, *({"layer": n, "rows": pixels, **settings} for n in (1, 2, 5)))

# %% [markdown]
# ## Summary
#
# - On gfx12, a kernel can tell only 65,536 tiles apart along y. Rows past the last of them are never written.
# - The edge is 65,536 times the tile's height, so it moves with the layer's shape, the type and the library's build.
# - Chunks are the workaround to rely on. A narrower type or the other library only moves the edge.
