# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # Convolutions return nonsense on Windows

# %% tags=["parameters"]
channels = 8
side = 32  # of the picture, in pixels
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
emulate = ""  # a card to emulate, such as "gfx1201"
rocm = ""  # the release that the emulator runs
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
import os
import tempfile

from casebook import is_wrong_or_crashed, open_case
from casebook.worker.oracle import diff_pictures, judge

case = open_case("conv2d-windows", globals())

from sample_pictures import ring_channels
from windows_kernels import compiling_for_windows
from workaround_needs import lacks_rocm

stack = case.stack("torch")

# %% [markdown]
# ## What was reported
#
# Someone on Windows compared `Conv2d` on their GPU with the CPU, shape by shape. On a ROCm nightly of November 2025,
# most shapes were far off, and one held NaN. Two small ones were right. There was no error.
#
# A *convolution* slides a small window over a picture, and takes a weighted sum at each place. A picture has layers,
# called *channels*: three for red, green and blue, and many more inside a network.


# %%
def forward(picture, weights, stride, padding):
    from torch.nn.functional import conv2d

    return conv2d(picture, weights, None, stride, padding)


# %% [markdown]
# ## See it
#
# The reference is the same work in float64 on the CPU. The bound is loose, because a library may round its factors to
# 10 bits, or spread its rounding over the whole picture.


# %%
def check_output(output, picture, weights, stride, padding):
    import torch

    reference = torch.conv2d(picture.double(), weights.double(), None, stride, padding)
    bound = 2**-8 * float(picture.abs().max() * weights.abs().sum((1, 2, 3)).max())
    verdict = judge(output.flatten(0, 2), reference.flatten(0, 2), bound)
    return {**verdict, **diff_pictures(output[0, 0], reference[0, 0], ["x (pixels)", "y (pixels)"])}


# %% [markdown]
# We convolve a picture of rings with random weights.


# %%
def convolve(channels, side, seed, device, batch=1, outputs=16, window=3, stride=1):
    import torch

    torch.manual_seed(seed)
    picture, weights = ring_channels(batch, channels, side), torch.randn(outputs, channels, window, window)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # on ROCm, "cudnn" means AMD's library MIOpen
        output = forward(picture.to(device), weights.to(device), stride, window // 2)
    return check_output(output, picture, weights, stride, window // 2)


# %% [markdown]
# The fault needs Windows, and the emulator runs AMD's libraries for Linux. But MIOpen compiles its GPU programs, or
# *kernels*, as it needs them. So on the emulator we tell its compiler that the host is Windows.
#
# That is MIOpen's own kernel, unchanged, compiled with the types of Windows. It is not AMD's build for Windows.


# %%
def as_on_windows(device, widen_long=False, force_gemm=True, **arguments):
    if force_gemm:
        os.environ["MIOPEN_DEBUG_FIND_ONLY_SOLVER"] = "GemmFwdRest"
    with compiling_for_windows(widen_long):
        return convolve(device=device, **arguments)


# %%
shape = {"side": side, "seed": seed}
probe = as_on_windows if case.emulated else convolve
first = stack.probe(probe, channels=channels, fresh=case.emulated, **shape)
how = ", with MIOpen's kernel compiled for Windows" if case.emulated else ""
case.show_diff(first, f"the first output of a convolution over {channels} channels{how}", lead=True)

# %% [markdown]
# A healthy stack shows no difference. On an affected one the rings are gone.
#
# ## Find the edge
#
# A library has many ways to convolve, and picks one for each shape. So a fault in one of them may cover scattered
# shapes, with no single edge. We first try the report's shapes on the stack as it is. The emulator gets the first four.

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


# %% tags=["hide-input"]
def reported_shapes(seed, device, count=8):
    rows = []
    for (batch, channels, outputs, side, window, stride), upstream in REPORTED[:count]:
        verdict = convolve(channels, side, seed, device, batch, outputs, window, stride)
        name = f"{batch}x{channels}x{side}x{side} to {outputs}, window {window}, stride {stride}"
        here = "right" if verdict["ok"] else f"{verdict['wrong'] / verdict['total']:.0%} of values wrong"
        rows.append({"shape": name, "in the report": upstream, "here": here})
    wrong = sum(row["here"] != "right" for row in rows)
    summary = f"{wrong} of {len(rows)} shapes are wrong" if wrong else f"all {len(rows)} shapes are right"
    return {"ok": not wrong, "summary": summary, "rows": rows}


# %% [markdown]
# A pass on Linux says nothing of Windows, so on an AMD card or the emulator it is `inconclusive`.

# %%
on_other_system = case.facts.vendor == "amd" and case.facts.system != "Windows" and not case.emulated
other_system = "the fault is in ROCm's build for Windows" if on_other_system else ""
count = 4 if case.emulated else len(REPORTED)
sweep = stack.probe(reported_shapes, seed=seed, count=count)
if sweep.finished:
    case.table(sweep.get("rows"), "The report's shapes, as batch x channels x height x width.", evidence="device")
case.record("the report's shapes", sweep, out_of_reach=other_system)

# %% [markdown]
# Both shapes that were right in the report have three channels, so we also search along the channels.

# %%
too_small = "" if channels >= 8 and side >= 32 else "the smallest reported failure has 8 channels and a side of 32"
options = {"on": stack, "scan": False, "out_of_reach": other_system or too_small}
edge = case.search("input channels", convolve, "channels", range(1, channels + 1), **options, **shape)

# %% [markdown]
# MIOpen may pass only because it chose another way. The faulty way, or *solver*, is called `GemmFwdRest`. On an AMD
# card we run the shapes again with that one forced.
#
# Naming the solver only narrows MIOpen's *search*, and by default MIOpen skips the search when its database has an
# answer. Find mode 1 and an empty database make it search. The database is a temporary one, so that the forced choice
# does not stay behind and slow down your own programs.


# %%
def through_im2col(seed, device, count=8):
    import shutil

    database = os.environ["MIOPEN_USER_DB_PATH"] = tempfile.mkdtemp()
    os.environ.update(MIOPEN_DEBUG_FIND_ONLY_SOLVER="GemmFwdRest", MIOPEN_FIND_MODE="1")
    try:
        return reported_shapes(seed, device, count)
    finally:
        shutil.rmtree(database, ignore_errors=True)  # on Windows, MIOpen may still hold a file open


# %%
if case.facts.vendor == "amd":
    forced = stack.probe(through_im2col, seed=seed, count=count, fresh=True)  # MIOpen reads its variables once
    case.record("the report's shapes, through GemmFwdRest", forced, out_of_reach=other_system)
else:
    case.say("This stack has no MIOpen, so there is nothing to force.")

# %% [markdown]
# ## Why it happens
#
# `GemmFwdRest` first copies each window into one column of a large table. This step is called *im2col*. One matrix
# product, a GEMM, then does the rest.
#
# The im2col kernel declares its third argument, an offset, as `unsigned long`. That type has 64 bits on Linux, and 32
# on Windows. MIOpen hands over 64 bits on both. So on Windows the kernel looks for the next arguments four bytes too
# early.

# %% tags=["hide-input"]
case.diagram(
    "How the kernel misreads its arguments. Each cell is four bytes.",
    ("MIOpen writes the arguments, with 8 bytes for the offset", ["offset", "offset", "height", "width"]),
    right=[("On Linux the kernel reads them as", ["offset", "offset", "height", "width"]), "Each size is right"],
    wrong=[("On Windows it reads them as", ["offset", "✗ height", "✗ width", "✗ window"]), "Each size is another's"],
)

# %% [markdown]
# The reporter changed `long` to `long long`, which has 64 bits everywhere, and the results came right. When the
# emulator runs this chapter, the next table tries that cure too. The cured kernel is our control, since it is compiled
# in the same way. The fault does not count against this stack, which runs Linux.

# %%
if case.emulated:
    cured = stack.probe(as_on_windows, widen_long=True, channels=channels, fresh=True, **shape)
    builds = {"Linux": forced, "Windows": first, "Windows, with long long": cured}
    rows = [{"compiled for": name, "result": outcome} for name, outcome in builds.items()]
    case.table(rows, "GemmFwdRest, with its im2col kernel compiled in three ways.")
    rules = {"signature": is_wrong_or_crashed, "control": cured, "blames_stack": False}
    case.record("MIOpen's kernel, compiled for Windows", first, **rules)

# %% [markdown]
# This mistake does not depend on the shape. So where the report has a right answer, we infer that MIOpen chose another
# solver. On some shapes the kernel also reaches outside its memory, and the emulator stops it.
#
# ## What to do
#
# Use a build with MIOpen's fix, pull request 3364. Or keep MIOpen away from its GEMM solvers, before your program's
# first convolution.


# %%
def avoid_gemm():
    os.environ["MIOPEN_DEBUG_CONV_GEMM"] = "0"


# %% [markdown]
# Or turn MIOpen off, so that torch uses its own convolution.


# %%
def without_miopen(picture, weights, stride, padding):
    import torch

    with torch.backends.cudnn.flags(enabled=False):
        return torch.nn.functional.conv2d(picture, weights, None, stride, padding)


# %% [markdown]
# Either may be slower, and we found neither confirmed upstream. On the emulator we test them with the kernels compiled
# for Windows. On a stack that never failed, the table shows only that they do no harm.


# %% tags=["hide-input"]
def avoid_gemm_on_rocm(device):
    return lacks_rocm(device) or avoid_gemm()


ways = {"MIOPEN_DEBUG_CONV_GEMM=0": {"before": avoid_gemm_on_rocm}}
ways["torch's own convolution"] = {"forward": without_miopen}
call = {"channels": channels, "fresh": True, **shape, **({"force_gemm": False} if case.emulated else {})}
case.try_workarounds(probe, ways, f"Workarounds, on {channels} channels.", on=stack, **call)

# %% [markdown]
# To test your own machine, run this script. It needs only torch, and exits with 1 if a shape is wrong. It forces
# `GemmFwdRest` in the same way.

# %% tags=["hide-input"]
case.reproducer(through_im2col, {"seed": seed})

# %% [markdown]
# ## Summary
#
# - MIOpen's im2col kernel took an offset as `unsigned long`, which has only 32 bits on Windows.
# - The kernel then misreads the picture's size and the window's, and the convolution is nonsense.
# - Keep MIOpen away from its GEMM solvers, or use a build with the fix. We do not know which release first has it.
