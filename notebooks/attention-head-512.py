# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # Stable Diffusion's pictures come out corrupt

# %% tags=["parameters"]
head = 512
side = 32  # of the picture, in pixels
dtype = "bfloat16"
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
emulate = ""  # a card to emulate, such as "gfx1201"
rocm = ""  # the release that the emulator runs
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
from casebook import open_case
from casebook.worker.oracle import diff_pictures, judge, poison
from casebook.worker.plant import plant_call

case = open_case("attention-head-512", globals())

from sample_pictures import pixels_to_blur, roundings

stack = case.stack("torch")

# %% [markdown]
# ## What was reported
#
# After a nightly update, Stable Diffusion 3 made corrupt pictures on a Strix Halo (gfx1151). The reporter traced it to
# one call of *attention*, whose outputs were exactly 512 where they should have been under 1. On a gfx1100, the video
# model Wan 2.2 got false colours from the same call. Neither saw an error.


# %%
def attend(queries, keys, values):
    import torch

    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values)


# %% [markdown]
# Attention replaces each pixel with a weighted average of all pixels, in which similar ones count most. Each pixel is
# described by a list of numbers, whose length is the *head size*. Many models use 64 or 128. The part of an image model
# that draws the final picture, its VAE, often uses far more: these reports have 512 and 384.
#
# ## See it
#
# We describe the pixels so that neighbours are similar. Attention then blurs the picture. The reference is the same
# average, written out in float64 on the CPU.


# %%
def exact_attention(keys, values):
    keys, values = keys[0, 0].cpu().double(), values[0, 0].cpu().double()
    return (keys @ keys.T / keys.shape[1] ** 0.5).softmax(1) @ values


# %% [markdown]
# The values lie between 0 and 1, so a right answer is within a few roundings of that reference.


# %%
def blur(head, side, dtype, seed, device):
    import torch

    keys, values = (part.to(device, getattr(torch, dtype)) for part in pixels_to_blur(side, head, seed))
    poison(values.shape, values.dtype, device)  # so that a value which is never written stands out
    output, reference = attend(keys, keys, values)[0, 0], exact_attention(keys, values)
    pictures = diff_pictures(*(table[:, :3].reshape(side, side, 3) for table in (output, reference)))
    return {**judge(output, reference, roundings(8, output)), **pictures, "backend": chosen_backend(keys, values)}


# %% tags=["hide-input"]
def chosen_backend(keys, values):
    """The form of attention that torch picks for these tensors."""
    import torch

    names = {0: "plain", 1: "flash", 2: "efficient", 3: "cuDNN"}
    name = names.get(torch._fused_sdp_choice(keys, keys, values), "another")
    library = getattr(torch.backends.cuda, "preferred_rocm_fa_library", None)
    prefers_ck = torch.version.hip and library and library().name == "Ck"
    return f"{name}, by Composable Kernel" if prefers_ck and name != "plain" else name


# %%
shape = {"side": side, "dtype": dtype, "seed": seed}
subject = f"attention with a head size of {head}"
large = stack.probe(blur, head=head, **shape)
case.show_diff(large, subject, lead=True)

# %% [markdown]
# A healthy stack shows no difference.
#
# The faulty kernel is AOTriton's. It comes inside ROCm's torch, and we found no copy of either
# in Debian, on conda-forge or on PyPI. So without a card we can only *plant* the symptom: past a head size of 256,
# the fast form of attention returns 512 everywhere, which shows as white. **A planted fault is not a ROCm result.**


# %% tags=["hide-input"]
def saturate(largest):
    import torch

    def attention(sound, queries, *others, **options):
        output = sound(queries, *others, **options)
        is_fused = torch.backends.cuda.flash_sdp_enabled()
        return output.fill_(512) if is_fused and queries.shape[-1] > largest else output

    plant_call(torch.nn.functional, "scaled_dot_product_attention", attention)


# %%
LARGEST_RIGHT = 256
planted = stack.planted(saturate, largest=min(LARGEST_RIGHT, head - 64))
case.show_diff(planted.probe(blur, head=head, **shape), subject, lead=True)

# %% [markdown]
# An average of values between 0 and 1 cannot be 512. That makes a cheap test for any attention: each output must lie
# between the least and the greatest of the values that went in.
#
# ## Find the edge
#
# Torch has several forms of attention, called *back ends*, and picks one for each call. On ROCm, "flash" and
# "efficient" both come from the library AOTriton, and only they have the fault. So we first ask which one is picked.

# %%
tried = {64: stack.probe(blur, head=64, **shape), head: large}
rows = [{"head size": size, "back end": outcome.get("backend"), "result": outcome} for size, outcome in tried.items()]
case.table(rows, "The back end that torch picks for a small head and for a large one.")

# %% [markdown]
# A fixed torch gives the small head to AOTriton and keeps the large one away from it. That counts as `clean`.
# If AOTriton gets neither, it is absent or switched off, and a pass on an AMD card is `inconclusive`.

# %% tags=["hide-input"]
out_of_reach = "" if head > LARGEST_RIGHT else f"the reported fault needs a head size over {LARGEST_RIGHT}"
uses_aotriton = any(outcome.get("backend") in ("flash", "efficient") for outcome in tried.values())
if case.facts.vendor == "amd" and not uses_aotriton:
    out_of_reach = "AOTriton ran at neither size. On some cards it waits for TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1"

# %% [markdown]
# Now we search between the two sizes, in steps of 64: first on the stack under test, then with the planted fault.

# %%
sizes = range(64, head + 1, 64)
for on in (stack, planted):
    case.search("head size", blur, "head", sizes, on=on, scan=False, out_of_reach=out_of_reach, **shape)

# %% [markdown]
# ## Why it happens
#
# The fast form of attention is *fused*: one kernel does it all, and keeps its working numbers in the small, quick
# memory on the chip. On gfx11 cards, heads over 256 do not fit that memory well, and AOTriton's maintainer says that
# it does not support them there.
#
# Torch knew this, but applied the limit to AOTriton 0.11 alone. With a newer AOTriton, large heads got through. The fix
# applies the limit to later versions too, so that torch falls back to its plain form of attention.

# %% tags=["hide-input"]
case.diagram(
    "How a large head reaches a kernel that does not support it, as upstream explains it.",
    "A VAE asks for attention with a head size of 512, on a gfx11 card",
    "torch decides whether AOTriton may take the call",
    right=["With AOTriton 0.11, or the fix, it applies the limit of 256", "Its plain attention is right"],
    wrong=["With a newer AOTriton, it skips that limit", "The fused kernel returns wrong values"],
)

# %% [markdown]
# AOTriton comes inside torch's wheel, so the build of torch decides whether you have the fault, and the version of ROCm
# does not. Torch 2.13 is the first release with AOTriton 0.12. AMD's later builds of torch 2.12 have AOTriton 0.13, and
# we do not know whether they have the limit.
#
# ## What to do
#
# Use a torch with that fix, or ask for the plain form. It needs more memory on large pictures. In a real program, put
# this `with` around the VAE's `decode`.


# %%
def attend_plainly(queries, keys, values):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values)


# %% [markdown]
# Upstream, this cured Wan 2.2 on a gfx1100. The planted fault affects only the fused forms, so the workaround must
# pass there.

# %%
ways = {"the plain (MATH) backend": {"attend": attend_plainly}}
for on in (stack, planted):
    case.try_workarounds(blur, ways, f"The workaround, at a head size of {head}.", on=on, head=head, **shape)

# %% [markdown]
# To test your own machine, run this script. It needs only torch, and exits with 1 if a value is wrong. It lets torch
# choose the form of attention, so run it with the same environment variables as your model.

# %% tags=["hide-input"]
case.reproducer(blur, {"head": head, **shape})

# %% [markdown]
# ## Summary
#
# - On gfx11, AOTriton's fused attention does not support head sizes over 256, and a VAE often has one.
# - Some builds of torch send such heads to it anyway, and the picture is corrupt.
# - Run the VAE with the plain (MATH) back end, or use a torch with the fix. We do not know which release first has it.
