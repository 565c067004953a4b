# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # Every framework aborts at start-up

# %% tags=["parameters"]
target = "gfx1100"  # the GPU to look for in the published packages
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
import contextlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from casebook import open_case
from casebook.downloads import Unavailable, fetch
from casebook.figures import BAD, GOOD, new_figure
from casebook.notebook.specimens import PACKAGES
from casebook.targets import Inventory, parse_gpu, runs_on, scan, sorted_targets
from casebook.worker.probe import report

case = open_case("missing-code-object", globals())
stack = case.stack()  # nothing is imported ahead, as the import may be what aborts
target = parse_gpu(target)

# %% [markdown]
# ## What was reported
#
# After an upgrade to ROCm 3.9, both TensorFlow and PyTorch died at once on gfx803 cards such as the RX 580.
# The misspelling is upstream's:
#
# ```text
# hip_code_object.cpp:120: guarantee(false && "hipErrorNoBinaryForGpu: Coudn't find binary for current devices!")
# Aborted (core dumped)
# ```
#
# Each design of AMD GPU has its own machine code, and a name for it: its *target*, such as gfx803 or gfx1100. A library
# carries a copy of its GPU code, a *code object*, for each target that it was built for. One library had no copy for
# gfx803. A framework loads dozens, and the message does not say which.
#
# The same fault lives on as `invalid device function`, `no kernel image is available`, and rocBLAS's
# `Cannot read TensileLibrary.dat`.
#
# ## See it
#
# We start each framework, and have it run a few kernels from different libraries. It notes what it has loaded as it
# goes, so we have the list even if it dies.


# %% tags=["hide-input"]
def loaded_libraries():
    """The path and size of each shared library in this process."""
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        paths = set(re.findall(r" (/.*\.so[.\d]*)$", maps.read(), re.M))
        return {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    return {}


# %%
def start_torch(device):
    import torch

    report(loaded_libraries())
    values = torch.rand(64, 64, device=device)
    float((values @ values).sum())
    return {"summary": f"torch starts, and runs its kernels on {values.device}"}


def start_tensorflow(device):
    import tensorflow as tf

    report(loaded_libraries())
    index = int(device.partition(":")[2] or 0)
    if device != "cpu" and index >= len(tf.config.list_physical_devices("GPU")):
        return {"skip": "TensorFlow cannot see the GPU; the case tensorflow-gfx-list looks into why"}
    with tf.device("/CPU:0" if device == "cpu" else f"/GPU:{index}"):
        values = tf.random.uniform((64, 64))
        float(tf.reduce_sum(values @ values))
    return {"summary": f"TensorFlow starts, and runs its kernels on {values.device.split('device:')[-1]}"}


# %% tags=["hide-input"]
SIGNS = "NoBinaryForGpu|invalid device function|InvalidDeviceFunction|no kernel image|Cannot read .*TensileLibrary"


def lacks_code(outcome):
    return not outcome.ok and outcome.says(SIGNS + "|device kernel image is invalid")


loaded = {}
for name, start in (("torch", start_torch), ("TensorFlow", start_tensorflow)):
    outcome = stack.probe(start, fresh=True, on_report=loaded.update)
    case.record(f"starting {name}", outcome, signature=lacks_code)

# %% [markdown]
# On an AMD GPU we then read each of those libraries, and name the ones with no code for it. A recent ROCm fails only
# when such code is called, so a library can be listed here and do no harm.


# %% tags=["hide-input"]
def scan_loaded(libraries):
    # The stack may be in a container or on another machine, where the same path is another file.
    here = [Path(path) for path, size in libraries.items() if os.path.isfile(path) and os.path.getsize(path) == size]
    kernels = [path.parent / "rocblas" / "library" for path in here if path.name.startswith("librocblas")]
    return Inventory([file for path in {*here, *filter(Path.is_dir, kernels)} for file in scan(path).files])


if case.facts.is_control or not case.facts.arch:
    case.say("This run has no AMD GPU of a known target, so there is nothing to look for in its libraries.")
elif (found := scan_loaded(loaded)).files:
    lacking = sorted("/".join(Path(path).parts[-2:]) for path in found.missing(case.facts.arch))
    answer = f"These have no code for {case.facts.arch}: {', '.join(lacking)}." if lacking else "Each has code for it."
    case.say(f"Loaded libraries with GPU code: {len(found.groups())}. {answer}", evidence="device")
else:
    advice = f"Run `casebook targets FOLDER --need {case.facts.arch}` on the stack's own files."
    case.say(f"None of the stack's GPU libraries can be read from here. {advice}", evidence="device")

# %% [markdown]
# ## Find the library
#
# The code objects sit in *bundles* inside the library, and each bundle starts with a list of its targets. Reading those
# lists needs no GPU. Here we do it for four real packages, two from Debian and two from PyPI.

# %%
libraries, lacking, unread = {}, [], []
for package in ("librocrand1 5.3.3", "librocsparse0 5.3.0", "onnxruntime-rocm 1.22.2", "jax-rocm7-plugin 0.10.2"):
    try:
        inventory = scan(fetch(PACKAGES[package]))
    except Unavailable as reason:
        unread.append(str(reason))
        continue
    libraries.update({f"{package}\n{Path(file.path).name}": file for file in inventory.files})
    lacking += [Path(path).name for path in inventory.missing(target)]


# %% tags=["hide-input"]
def draw_targets(libraries, gpu):
    processor = gpu.partition(":")[0]
    columns = sorted_targets([processor, *(code.partition(":")[0] for f in libraries.values() for code in f.targets)])
    figure, panel = new_figure(height=1.4 + 0.42 * len(libraries))
    panel.axvspan(columns.index(processor) - 0.5, columns.index(processor) + 0.5, color="#eeeeee")
    for row, file in enumerate(libraries.values()):
        present = [place for place, name in enumerate(columns) if file.bundles_for(name)]
        panel.scatter(present, [row] * len(present), color=GOOD, marker="s")
        if not file.bundles_for(gpu):
            panel.scatter(columns.index(processor), row, color=BAD, marker="x", s=70, linewidths=2)
    panel.set_xticks(range(len(columns)), columns, rotation=90, fontsize=8)
    panel.set_yticks(range(len(libraries)), list(libraries), fontsize=8)
    panel.set(xlabel="GPU target", xlim=(-0.6, len(columns) - 0.4), ylim=(len(libraries) - 0.5, -0.5))
    return figure


def show_targets(libraries, gpu, lacking, evidence):
    caption = f"A square marks code for a target. A cross marks a library with none for {gpu}."
    alt = f"A grid of libraries by GPU targets. Without {gpu}: {', '.join(lacking) or 'none'}."
    case.figure(draw_targets, libraries, gpu, caption=caption, alt=alt, evidence=evidence)


if libraries:
    show_targets(libraries, target, lacking, "artifact")
check = "published libraries without the target"
if lacking:
    reason = f"{len(lacking)} of {len(libraries)} libraries have no code for {target}: {', '.join(lacking)}"
    case.conclude(check, "artifact", "reproduced", reason, target=target, lacking=lacking)
elif unread:
    case.conclude(check, "artifact", "skipped", unread[0])
else:
    case.conclude(check, "artifact", "clean", f"all {len(libraries)} libraries have code for {target}", target=target)

# %% [markdown]
# A library without your target is not always a mistake: it may just be older than your card, or newer. The effect is
# the same. To ask this of your own environment, wheel or ROCm folder:
#
# ```bash
# casebook targets .venv --need gfx1100
# ```
#
# ## Find the edge
#
# This fault has no size at which it begins. Its edge is the rule by which HIP, ROCm's runtime, matches code to a GPU,
# and close is not enough. A target can also demand a setting of `xnack` or `sramecc`, two memory features, and a
# *generic* target serves a whole family.

# %% tags=["hide-input"]
pairs = [("gfx1030", "gfx1030"), ("gfx1030", "gfx1031"), ("gfx10-3-generic", "gfx1031")]
pairs += [(code, "gfx90a:sramecc+:xnack-") for code in ("gfx90a", "gfx90a:xnack-", "gfx90a:xnack+")]
rows = [{"code built for": code, "the GPU": gpu, "loads": runs_on(code, gpu)} for code, gpu in pairs]
case.table(rows, "HIP's rule, as `casebook targets` applies it.")

# %% [markdown]
# ## Why it happens
#
# In ROCm 3.9 the library was rocSPARSE, and its authors did mean to include gfx803. They kept their list of targets in
# a *cached* variable of CMake, their build tool. Such a variable keeps the first value that it is given, and a
# dependency, loaded a few lines earlier, had given it one already.

# %%
DEPENDENCY = 'set(AMDGPU_TARGETS "gfx900;gfx906;gfx908" CACHE STRING "")'
LIBRARY = 'set(AMDGPU_TARGETS "gfx803;gfx900;gfx906;gfx908" CACHE STRING "")'


# %% tags=["hide-input"]
def configure(versions, options=()):
    """Run CMake on each version of a project in turn, in one build folder, and give the targets that the last gets."""
    if not shutil.which("cmake"):
        return {"skip": "CMake is not installed"}
    with tempfile.TemporaryDirectory() as folder:
        for lines in versions:
            lines = ["cmake_minimum_required(VERSION 3.13)", "project(sparse NONE)", *lines]
            with open(os.path.join(folder, "CMakeLists.txt"), "w") as file:
                file.write("\n".join([*lines, 'message(STATUS "targets: ${AMDGPU_TARGETS}")']))
            ended = subprocess.run(["cmake", "-S.", "-Bbuild", *options], cwd=folder, capture_output=True, text=True)
            if ended.returncode:
                return {"skip": "CMake does not work here: " + " ".join(ended.stderr.split())[:200]}
    targets = re.search(r"targets: (\S*)", ended.stdout)[1].split(";")
    return {"ok": "gfx803" in targets, "summary": "built for " + ", ".join(targets), "targets": targets}


def write_stand_in(path, targets):
    """A bundle with a real list of targets, and one byte in place of each one's code."""
    names = [f"hipv4-amdgcn-amd-amdhsa--{name}".encode() for name in targets]
    entries = b"".join(struct.pack("<QQQ", 4096, 1, len(name)) + name for name in names)
    path.write_bytes((b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + entries).ljust(4097, b"\0"))


# %% [markdown]
# We run those two lines through the real CMake, in both orders. For each result we write a stand-in library, and let
# the scanner find the bad one. This is a **model**: ROCm 3.9's own files are not examined.

# %%
mistake, fix = [DEPENDENCY, LIBRARY], [LIBRARY, DEPENDENCY]
builds = {"dependency first": configure([mistake]), "library first": configure([fix])}

# %% tags=["hide-input"]
check, no_cmake = "CMake's first value wins", builds["dependency first"].get("skip")
if no_cmake:
    case.conclude(check, "model", "skipped", no_cmake)
else:
    with tempfile.TemporaryDirectory() as folder:
        for name, built in builds.items():
            write_stand_in(Path(folder, name), built["targets"])
        inventory = scan(folder)
    lacking = [Path(path).name for path in inventory.missing("gfx803")]
    show_targets({Path(file.path).name: file for file in inventory.files}, "gfx803", lacking, "model")
    reason = f"builds with no code for gfx803: {', '.join(lacking) or 'none'}"
    case.conclude(check, "model", "reproduced" if lacking else "clean", reason, lacking=lacking)

# %% [markdown]
# ## What to do
#
# Find the library with `casebook targets`, then install or make a build of it that has your target.
# If you rebuild, mind the cache: it outlives the fix.

# %% tags=["hide-input"]
if not no_cmake:
    tried = {
        "set the targets before the dependency": builds["library first"],
        "the same, in the old build folder": configure([mistake, fix]),
        "change nothing, and pass -DAMDGPU_TARGETS=gfx803": configure([mistake], ["-DAMDGPU_TARGETS=gfx803"]),
        "add FORCE to the library's line": configure([[DEPENDENCY, LIBRARY.replace(")", " FORCE)")]]),
    }
    rows = [
        {"change": name, "has gfx803": built.get("ok"), "result": built.get("summary")} for name, built in tried.items()
    ]
    case.table(rows, "Four ways to rebuild, run through CMake.", evidence="model")

# %% [markdown]
# Where no build has your target, `HSA_OVERRIDE_GFX_VERSION` can present the GPU as a sibling that is there, such as
# 10.3.0 for a gfx1031. That is safe only between GPUs that run the same machine code, and is not tested here.
#
# This script shows the mistake and its fix. It needs only CMake, and exits with 1 because its first build lacks gfx803.

# %% tags=["hide-input"]
case.reproducer(configure, {"versions": [mistake]}, {"versions": [fix]})
