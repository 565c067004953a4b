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
emulate = ""  # a card to emulate, such as "gfx1201"
rocm = ""  # the release that the emulator runs
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
from functools import partial

from casebook import open_case
from casebook.worker.oracle import poison

case = open_case("bmm-large-batch", globals())

from sample_pictures import colour_blends, judge_picture, roundings
from workaround_needs import lacks_choice_of_blas

stack = case.stack("torch")

# %% [markdown]
# ## What was found
#
# **This fault was found by emulation, and is not yet confirmed on a card.** [The operator survey](operator-survey.md)
# met it in AMD's own kernels. If you own a Radeon RX 9000 card and have ROCm 7.2 or older,
# [one script](#confirm-it-on-your-card) tests it.
#
# Some programs keep a small matrix for each of many things: a rotation for each point of a 3D scene, or a colour
# correction for each pixel. `torch.bmm` multiplies such a *batch* of matrices in one call.


# %%
def multiply(matrices, colours):
    import torch

    return torch.bmm(matrices, colours)


# %% [markdown]
# ## See it
#
# We give each pixel of a small picture its own 3x3 matrix, and compare the result with float64 on the CPU.
# `poison` marks the memory that the output will get, so that a value which is never written stands out.


# %%
def recolour(batch, width, dtype, seed, device):
    import torch

    matrices, colours = (part.to(device, getattr(torch, dtype)) for part in colour_blends(batch, width, seed))
    poison(colours.shape, colours.dtype, device)
    output = multiply(matrices, colours)
    reference = matrices.cpu().double() @ colours.cpu().double()
    return judge_picture(output, reference, roundings(16, output), width)


# %%
pixels = width * height
settings = {"width": width, "dtype": dtype, "seed": seed}
whole = stack.probe(recolour, batch=pixels, **settings)
case.show_diff(whole, f"a {width}x{height} picture, as a batch of {pixels:,} products", lead=True)

# %% [markdown]
# A healthy stack shows no difference. On an affected one, the end of the batch is never computed. A card would show
# whatever that memory held before. The emulator fills it with a marker, which comes out black.
#
# ## Find the edge
#
# We try a batch of two and the whole picture. If only the whole picture is wrong, we close in on the first wrong size.

# %%
GRID_DEPTH = 65_536
out_of_reach = "" if pixels > GRID_DEPTH else f"the known fault needs a batch of more than {GRID_DEPTH:,}"
sizes = range(2, pixels + 1)
edge = case.search("batch size", recolour, "batch", sizes, on=stack, scan=False, out_of_reach=out_of_reach, **settings)

# %% [markdown]
# ## Why it happens
#
# On these cards torch hands the batch to AMD's library hipBLASLt. It starts one GPU program, a *kernel*, with a group
# of threads for each product. These *workgroups* are laid out in a grid, and the batch runs along the grid's z.

# %% tags=["hide-input"]
case.diagram(
    "How the end of the batch is lost.",
    ("hipBLASLt starts one workgroup for each product, numbered along z", ["0", "1", "…", "65,535", "65,536"]),
    right=[("For gfx11 it lays them along x instead", ["0", "…", "65,535", "65,536"]), "Every product is computed"],
    wrong=[("On gfx12, z has 16 bits", ["0", "…", "65,535", "✗ 0 again"]), "The later products are never computed"],
)

# %% [markdown]
# The emulator sees each launch. When it runs this chapter, the next table shows both sides of the edge, and the same
# call on a card of the other generation. A gfx11 card gets hipBLASLt too, so that only the card changes.

# %%
launches = case.probe_both_sides(edge, expected=GRID_DEPTH)
case.show_launches(launches, "The largest launch of each call.")
case.show_id_reads(launches)

# %% [markdown]
# A gfx12 card gives each workgroup its z in half of a register, `ttmp7`. Those 16 bits cannot hold 65,536 or any later
# number, so no workgroup computes those products. The library gets no error, because the HIP call that it uses does
# not check the grid's depth.
#
# [The full-HD case](mlp-large-batch.md) meets the same limit along y, where it takes half a million rows. Along z it
# takes only 65,537 products, however small they are, and in every type.
#
# For other cards, hipBLASLt flattens the grid: it lays all workgroups along x, which has 32 bits. AMD's pull request
# 2681 does that for gfx12 too, but ROCm 7.2 [keeps the old way](https://github.com/ROCm/rocm-libraries/pull/5292) on
# purpose. So a later release should be right.
#
# The emulator [assumes](../book/manual/emulator.md#what-is-assumed) that the extra workgroups wrap around. A card may
# drop them or refuse the launch instead, at the same edge.
#
# ## What to do
#
# The products do not affect each other, so chunks give the same answer. Newer releases of HIP allow only 65,535
# workgroups along z, so we keep to that.


# %%
def in_chunks(matrices, colours, size=65_535):
    import torch

    return torch.cat([torch.bmm(a, b) for a, b in zip(matrices.split(size), colours.split(size))])


# %% [markdown]
# Or ask for the other library. Debian's rocBLAS cuts a batch into such chunks itself. AMD's own rocBLAS may hand the
# work back to hipBLASLt, so test it before you rely on it.


# %%
def with_rocblas(matrices, colours):
    import torch

    torch.backends.cuda.preferred_blas_library("cublas")  # torch keeps NVIDIA's names on ROCm
    return torch.bmm(matrices, colours)


# %% [markdown]
# We test both, and the narrower types too. On a stack that never failed, the table shows only that they do no harm.

# %% tags=["hide-input"]
last_good = edge.last_good or min(GRID_DEPTH, pixels - 1)
chunk = min(last_good, GRID_DEPTH - 1)
ways = {f"chunks of {chunk:,}": {"multiply": partial(in_chunks, size=chunk)}}
ways |= {narrow: {"dtype": narrow} for narrow in ("float16", "bfloat16") if narrow != dtype}
ways["cublas (rocBLAS on ROCm)"] = {"multiply": with_rocblas, "before": lacks_choice_of_blas, "fresh": True}
case.try_workarounds(recolour, ways, f"Workarounds, for a batch of {pixels:,}.", on=stack, batch=pixels, **settings)

# %% [markdown]
# ## Confirm it on your card
#
# This script needs only torch, and a few megabytes of memory. It tries a batch on each side of the edge, and exits
# with 1 if a value is wrong. From AMD's source we expect it to fail on ROCm 7.2 or older, and to pass on a later
# release. Only the releases named below were tried, on the emulator.

# %% tags=["hide-input"]
case.reproducer(recolour, *({**settings, "batch": n} for n in (last_good, max(pixels, GRID_DEPTH + 1))))

# %% [markdown]
# ## Summary
#
# - On the emulator, hipBLASLt lays a batch along the grid's z, where gfx12 can tell only 65,536 workgroups apart.
# - The products after those are never computed, in fp32, fp16 or bf16.
# - Multiply the batch in chunks. A release after ROCm 7.2 should be right, but is untested.
# - No card has confirmed this fault yet.
