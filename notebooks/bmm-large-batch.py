# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # A batch of more than 65,536 small products goes wrong

# %% tags=["parameters"]
width = 400
height = 225
dtype = "float32"
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
from casebook import open_case
from casebook.worker.oracle import judge, poison, thumbnail

case = open_case("bmm-large-batch", globals())
stack = case.stack("torch")

GRID_DEPTH = 65_536
pixels = width * height
out_of_reach = "" if pixels > GRID_DEPTH else f"the known fault needs a batch of more than {GRID_DEPTH:,}"

# %% [markdown]
# ## See it
#
# **This fault was found by emulation, and is not yet confirmed on a card.** [The operator survey](operator-survey.md)
# met it in AMD's own kernels. If you own a Radeon RX 9000 card, [one minute](#confirm-it-on-your-card) settles it.
#
# Some programs keep a small matrix for each of many things: a rotation for each point of a 3D scene, or a colour
# correction for each pixel. `torch.bmm` multiplies such a *batch* of matrices in one call.
#
# We give each pixel of a small picture its own 3x3 matrix, and compare the result with float64 on the CPU.


# %% tags=["hide-input"]
def make_pairs(batch, width, seed):
    """For each pixel, a matrix that blends its colour's channels, and that colour. Every value lies from 0 to 1."""
    import torch

    torch.manual_seed(seed)
    place = torch.arange(batch)
    x, y = place % width / width, place // width / width
    colours = torch.stack([x, (20 * torch.hypot(x - 0.5, y - 0.28)).cos(), (9 * y).sin()], 1) / 2 + 0.5
    matrices = 0.7 * torch.eye(3).roll(1, 0) + 0.1 * torch.rand(batch, 3, 3)
    return matrices, colours[:, :, None]


def compare_colours(output, reference, width):
    import torch

    verdict = judge(output, reference, 16 * torch.finfo(output.dtype).eps)  # each value is a sum of three terms
    if len(output) % width:
        return verdict
    picture, reference = (image.float().cpu().reshape(-1, width, 3) for image in (output, reference))
    difference = thumbnail((picture - reference).abs().amax(2), keep_peaks=True)
    images = {"picture": thumbnail(picture), "reference": thumbnail(reference), "difference": difference}
    return {**verdict, **images, "extent": [width, len(picture)]}


# %%
def recolour(batch, width, dtype, seed, device, chunk=None):
    import torch

    matrices, colours = (part.to(device, getattr(torch, dtype)) for part in make_pairs(batch, width, seed))
    poison(colours.shape, colours.dtype, device)  # so that a value which nobody wrote shows

    if chunk:
        output = torch.cat([torch.bmm(*pair) for pair in zip(matrices.split(chunk), colours.split(chunk))])
    else:
        output = torch.bmm(matrices, colours)

    return compare_colours(output, matrices.cpu().double() @ colours.cpu().double(), width)


# %%
settings = {"width": width, "dtype": dtype, "seed": seed}
whole = stack.probe(recolour, batch=pixels, **settings)
case.show_diff(whole, f"a {width}x{height} picture, as a batch of {pixels:,} products")

# %% [markdown]
# A healthy stack shows no difference. On an affected one, the end of the batch is never computed. A card would show
# whatever that memory held before; the emulator fills it with a marker, which comes out black.
#
# ## Find the edge
#
# We try a batch of two and the whole picture. If only the whole one is wrong, we close in on the first wrong size.

# %%
options = {"on": stack, "scan": False, "out_of_reach": out_of_reach}
edge = case.search("batch size", recolour, "batch", range(2, pixels + 1), **options, **settings)

# %% [markdown]
# ## Why it happens
#
# On these cards torch hands the batch to AMD's library hipBLASLt. It starts one GPU program, a *kernel*, with a group
# of threads for each product. These *workgroups* are laid out in a grid, and the batch runs along the grid's z.
#
# The emulator sees each launch. When it runs this chapter, the next table shows both sides of the edge, and the same
# call on a card of the other generation.


# %% tags=["hide-input"]
def name_kernel(name):
    return name[:40] + "…"


last_good = edge.last_good or min(GRID_DEPTH, pixels - 1)
if case.emulated:
    here, other = case.facts.arch, "gfx1100" if case.facts.arch.startswith("gfx12") else "gfx1201"
    launches = {f"{here}, batch {n:,}": stack.probe(recolour, batch=n, **settings) for n in (last_good, last_good + 1)}
    past_the_edge = list(launches.values())[-1]
    twin = case.twin(other)
    if twin:
        with twin:
            launches[f"{other}, batch {last_good + 1:,}"] = twin.probe(recolour, batch=last_good + 1, **settings)
    case.show_launches(launches, "The largest launch of each call.", name_kernel)
    case.show_id_reads(past_the_edge)

# %% [markdown]
# A gfx12 card gives each workgroup its z in half of a register, `ttmp7`. Those 16 bits cannot name product number
# 65,536 or any later one, so nobody computes them. The library gets no error, because the HIP call that it uses does
# not check the grid's depth.
#
# [The full-HD case](mlp-large-batch.md) meets the same limit along y, where it takes half a million rows. Along z it
# takes only 65,537 products, however small they are, and in every type.
#
# Two things could make a card differ. AMD's own build of hipBLASLt may pick a kernel that lays all its workgroups along
# x, which has 32 bits. And the emulator [assumes](../book/manual/emulator.md#what-is-assumed) that the extra workgroups
# wrap around; a card may drop them or refuse the launch instead, at the same edge.
#
# ## What to do
#
# The products do not affect each other, so chunks give the same answer:
#
# ```python
# output = torch.cat([torch.bmm(a, b) for a, b in zip(left.split(65_536), right.split(65_536))])
# ```
#
# We test that, a narrower type, and the other library. Debian's rocBLAS cuts a batch into such chunks itself. AMD's own
# rocBLAS may hand the work back to hipBLASLt, so test it before you rely on it. On a stack that never failed, the table
# shows only that they do no harm.


# %% tags=["hide-input"]
def with_rocblas(device, **arguments):
    import torch

    if device == "cpu" or not hasattr(torch.backends.cuda, "preferred_blas_library"):
        return {"skip": "only a GPU under torch 2.4 or newer has a choice of library"}
    torch.backends.cuda.preferred_blas_library("cublas")  # torch keeps NVIDIA's names on ROCm
    return recolour(device=device, **arguments)


call = {"batch": pixels, **settings}
tried = {f"chunks of {last_good:,}": stack.probe(recolour, chunk=last_good, **call)}
for narrow in ("float16", "bfloat16"):
    if narrow != dtype:
        tried[narrow] = stack.probe(recolour, **{**call, "dtype": narrow})
tried["cublas (rocBLAS on ROCm)"] = stack.probe(with_rocblas, fresh=True, **call)
table = [{"workaround": name, "result": outcome} for name, outcome in tried.items()]
case.table(table, f"Workarounds, for a batch of {pixels:,}.")

# %% [markdown]
# ## Confirm it on your card
#
# This script needs only torch, and takes a few megabytes. It tries a batch on each side of the edge, and exits with 1
# if a value is wrong.

# %% tags=["hide-input"]
case.reproducer(recolour, *({**settings, "batch": n} for n in (last_good, max(pixels, GRID_DEPTH + 1))))

# %% [markdown]
# Either answer is news. To share it, run `casebook run bmm-large-batch` and
# [contribute the run](../book/manual/contributing-a-run.md).
#
# ## Summary
#
# - On the emulator, hipBLASLt lays a batch along the grid's z, where gfx12 can tell only 65,536 workgroups apart.
# - The products after those are never computed, in fp32, fp16 or bf16.
# - Multiply the batch in chunks. No card has confirmed this fault yet.
