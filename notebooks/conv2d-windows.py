# %% [markdown]
# # Convolutions return nonsense on Windows

# %% tags=["parameters"]
channels = 8
side = 32  # of the picture, in pixels
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
import os
import shutil
import tempfile

from casebook import open_case
from casebook.worker.oracle import diff_pictures, judge
from casebook.worker.plant import plant_call

case = open_case("conv2d-windows", globals())
stack = case.stack("torch")

shape = {"side": side, "seed": seed}
other_system = "the fault is in ROCm's build for Windows" if case.facts.vendor == "amd" else ""
if case.facts.system == "Windows" or case.emulated:  # a pass on an emulator is already doubted
    other_system = ""
too_small = "" if channels >= 8 and side >= 32 else "the smallest reported failure has 8 channels and a side of 32"

# %% [markdown]
# ## What was reported
#
# Someone on Windows compared `Conv2d` on their GPU with the CPU, shape by shape. On a ROCm nightly of November 2025,
# most shapes were far off, and one held NaN. Two small ones were right. There was no error.
#
# A *convolution* slides a small window over a picture, and takes a weighted sum at each place. A picture has layers,
# called *channels*: three for red, green and blue, and many more inside a network.
#
# ## See it
#
# We convolve a picture of rings, and compare it with the same work in float64 on the CPU.


# %% tags=["hide-input"]
def make_rings(batch, channels, side):
    import torch

    line = torch.linspace(-1, 1, side)
    radius = (line[:, None] ** 2 + line**2).sqrt()
    return torch.cos(10 * radius + 6.28 * torch.rand(batch, channels, 1, 1))


def compare_convolutions(output, picture, weights, stride):
    import torch

    def exact(picture, weights):
        return torch.conv2d(picture.double(), weights.double(), stride=stride, padding=weights.shape[-1] // 2)

    reference = exact(picture, weights)
    # A library may round its factors to 10 bits, or spread its rounding over the whole picture.
    bound = 2**-8 * float(picture.abs().max() * weights.abs().sum((1, 2, 3)).max())
    verdict = judge(output.flatten(0, 2), reference.flatten(0, 2), bound)
    return {**verdict, **diff_pictures(output[0, 0], reference[0, 0], ["x (pixels)", "y (pixels)"])}


# %%
def convolve(channels, side, seed, device, batch=1, outputs=16, window=3, stride=1, miopen=True):
    import torch
    from torch.nn.functional import conv2d

    torch.manual_seed(seed)
    picture = make_rings(batch, channels, side)
    weights = torch.randn(outputs, channels, window, window)

    # On ROCm, "cudnn" means AMD's library MIOpen.
    with torch.backends.cudnn.flags(enabled=miopen, allow_tf32=False):
        output = conv2d(picture.to(device), weights.to(device), None, stride, window // 2)

    return compare_convolutions(output, picture, weights, stride)


subject = f"the first output of a convolution over {channels} channels"
case.show_diff(stack.probe(convolve, channels=channels, **shape), subject)

# %% [markdown]
# So that anyone can see such a fault, we also *plant* one: with more than three channels, the convolution fetches its
# pixels from the wrong places. This is a **model**, not a ROCm result. The pattern of the slip is our own choice.


# %% tags=["hide-input"]
def misread_pixels(most_channels):
    import torch

    def conv2d(sound, picture, *others):
        if picture.shape[1] > most_channels and torch.backends.cudnn.enabled:
            place = torch.arange(picture.numel(), device=picture.device)
            picture = picture.flatten()[(place + place // picture.shape[-1]) % len(place)].view_as(picture)
        return sound(picture, *others)

    plant_call(torch.nn.functional, "conv2d", conv2d)


model = stack.planted(misread_pixels, most_channels=3)
case.show_diff(model.probe(convolve, channels=channels, **shape), subject)

# %% [markdown]
# ## Find the edge
#
# A library has many ways to convolve, and picks one for each shape. So a fault in one of them may cover scattered
# shapes, with no single edge. We first try eight shapes from the report.

# %% tags=["hide-input"]
# Batch, channels, outputs, side, window and stride; then the report's largest error, on inputs of its own.
REPORTED = [
    ((1, 3, 8, 16, 3, 1), "right"),
    ((1, 8, 16, 32, 3, 1), "off by 36"),
    ((2, 3, 8, 32, 5, 2), "right"),
    ((1, 16, 32, 64, 3, 1), "off by 167"),
    ((1, 32, 64, 64, 3, 2), "off by 95"),
    ((2, 32, 64, 80, 3, 1), "off by 3,444"),
    ((2, 32, 128, 80, 3, 2), "off by 163"),
    ((4, 32, 64, 56, 5, 1), "NaN"),
]


def reported_shapes(seed, device):
    rows = []
    for (batch, channels, outputs, side, window, stride), upstream in REPORTED:
        verdict = convolve(channels, side, seed, device, batch, outputs, window, stride)
        name = f"{batch}x{channels}x{side}x{side} to {outputs}, window {window}, stride {stride}"
        here = "right" if verdict["ok"] else f"{verdict['wrong'] / verdict['total']:.0%} of values wrong"
        rows.append({"shape": name, "in the report": upstream, "here": here})
    wrong = sum(row["here"] != "right" for row in rows)
    return {"ok": not wrong, "summary": f"{wrong} of {len(rows)} shapes are wrong", "rows": rows}


for on in (stack, model):
    sweep = on.probe(reported_shapes, seed=seed)
    if sweep.finished:
        case.table(
            sweep.get("rows"), "The report's shapes, as batch x channels x height x width.", evidence=on.evidence
        )
    case.record("the report's shapes", sweep, out_of_reach=other_system)

# %% [markdown]
# Both shapes that were right in the report have three channels, so we search along the channels. The model's edge is
# our guess: the report has nothing between 3 and 8.

# %% tags=["hide-input"]
for on in (stack, model):
    sizes, out_of_reach = range(1, channels + 1), other_system or too_small
    case.search("input channels", convolve, "channels", sizes, on=on, scan=False, out_of_reach=out_of_reach, **shape)

# %% [markdown]
# ## Why it happens
#
# One of MIOpen's ways to convolve, `GemmFwdRest`, first copies each window into one column of a large table. This step
# is called *im2col*. One multiplication of tables, a GEMM, then does the rest.
#
# The im2col program declared an offset and an index with the C++ type `long`. That type has 64 bits on Linux, and 32 on
# Windows. The reporter changed both to `long long`, which has 64 everywhere, and the results came right. So a pass on
# Linux says nothing of Windows, and on an AMD card it is `inconclusive`.
#
# MIOpen may also pass by choosing another way. On an AMD card we therefore run the shapes again with this one forced.
#
# Naming the solver is not enough, because that only narrows MIOpen's *search*, and by default MIOpen skips the search
# when its database has an answer. Find mode 1 and an empty database make it search. The database is a temporary one,
# so that the forced choice does not stay behind and slow down your own programs.


# %%
def through_im2col(seed, device):
    import torch

    database = tempfile.mkdtemp()
    os.environ["MIOPEN_DEBUG_FIND_ONLY_SOLVER"] = "GemmFwdRest"
    os.environ["MIOPEN_FIND_MODE"] = "1"
    os.environ["MIOPEN_USER_DB_PATH"] = database
    try:
        with torch.no_grad():
            return reported_shapes(seed, device)
    finally:
        shutil.rmtree(database, ignore_errors=True)  # on Windows, MIOpen may still hold a file open


# %% tags=["hide-input"]
if case.facts.vendor == "amd":
    forced = stack.probe(through_im2col, seed=seed, fresh=True)  # MIOpen reads each variable once in a process
    case.record("the report's shapes, through GemmFwdRest", forced, out_of_reach=other_system)
else:
    case.say("This stack has no MIOpen, so there is nothing to force.")

# %% [markdown]
# ## What to do
#
# Try a newer build. We found no workaround upstream, but turning MIOpen off avoids its im2col:
#
# ```python
# torch.backends.cudnn.enabled = False
# ```
#
# The model yields to this by design. Only a `device` table from an affected machine can prove it.

# %% tags=["hide-input"]
for on in (stack, model):
    ways = {"torch's own convolution": {"miopen": False}}
    case.try_workarounds(convolve, ways, f"The workaround, on {channels} channels.", on=on, channels=channels, **shape)

# %% [markdown]
# To test your own machine, run this script. It needs only torch, and exits with 1 if a shape is wrong. It forces
# `GemmFwdRest` in the same way.

# %% tags=["hide-input"]
case.reproducer(through_im2col, {"seed": seed})
