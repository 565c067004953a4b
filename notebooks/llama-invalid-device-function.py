# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # llama.cpp finds the card, and stops at the first token

# %% tags=["parameters"]
llama_cpp = ""  # the folder of your build; empty means the one on PATH
large_downloads = False  # true fetches two of Ubuntu's builds for the emulator, 250 MB
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
emulate = ""  # a card to emulate, such as "RX 7600"
rocm = ""  # the release that the emulator runs
timeout = 180.0  # seconds for one probe

# %% tags=["hide-input"]
from pathlib import Path

from casebook import open_case
from casebook.downloads import Unavailable
from casebook.figures import draw_marks
from casebook.targets import scan

case = open_case("llama-invalid-device-function", globals())

from llama_files import UBUNTU, ubuntu_build
from llama_programs import card_in, run_llama, write_empty_model

stack = case.stack()

# %% [markdown]
# ## What was reported
#
# llama.cpp names the card, loads the whole model onto it, and then stops:
#
# ```text
# ROCm error: invalid device function
# ```
#
# People have reported this since 2023, with their own builds and with official ones. The card is healthy, and so is
# the model.
#
# ## See it
#
# We ask llama.cpp's `llama-bench` for one token, from an empty model of 150 kB that we write ourselves.


# %%
def first_token(folder, device):
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        write_empty_model(model := f"{scratch}/empty.gguf")
        ended = run_llama(
            "llama-bench", ["-m", model, *["-v", "-ngl", "99", "-p", "0", "-n", "1", "-r", "1"]], folder, device
        )
    if not ended or not card_in(ended[2]):
        return {"skip": "this llama.cpp has found no card through ROCm" if ended else "llama-bench is not installed"}
    card = card_in(ended[2])
    if "invalid device function" in ended[2] or "no kernel image" in ended[2]:
        return {"ok": False, "summary": f"it has no kernels for the {card}", "before_any_kernel": True}
    if ended[0]:
        raise RuntimeError(f"llama-bench gave status {ended[0]}: {ended[2][-200:]}")
    return {"summary": f"it runs on the {card}"}


# %% [markdown]
# On a card, that tests your own build. The emulator can try Ubuntu's packages too, on other cards.

# %% tags=["hide-input"]
builds, why_not = {}, "Ubuntu's builds are tried with --emulate"
try:
    builds = {release: str(ubuntu_build(release, large_downloads)) for release in UBUNTU if case.emulated}
except Unavailable as error:
    why_not = str(error)
CARDS = {"gfx1102": "RX 7600", "gfx1100": "RX 7900 XTX", "gfx1201": "RX 9070 XT", "gfx906": "Radeon VII"}
tried = {}
for card in CARDS if builds else ():
    twin = case.twin(card, modules=())
    tried[card] = {release: twin.probe(first_token, folder=folder) for release, folder in builds.items()}
    twin.close()
if tried:
    marks = {"ok": "✓ runs", "wrong": "✗ stops"}
    grid = {
        f"{CARDS[card]} ({card})": {release: marks.get(it.status, "no answer") for release, it in row.items()}
        for card, row in tried.items()
    }
    is_seen = any(it.status == "wrong" for row in tried.values() for it in row.values())
    caption = "Ubuntu's llama.cpp, asked for one token."
    case.figure(draw_marks, grid, "Ubuntu", "", caption=caption, evidence="emulated", lead=is_seen)
else:
    case.say(why_not, evidence="device")

# %% [markdown]
# The verdict is on your build. Without one, the emulator takes that of Ubuntu 26.04, the release with long-term
# support.

# %% tags=["hide-input"]
control = next((it for row in tried.values() for it in row.values() if it.ok), None)
own = stack.probe(first_token, folder=llama_cpp or builds.get("26.04", ""))
case.table([{"build": "Ubuntu 26.04's" if builds and not llama_cpp else "yours", "result": own}], "This stack.")
case.record("the first token", own, control=control)

# %% [markdown]
# ## Why it happens
#
# A GPU program, a *kernel*, is compiled for one kind of card, its *target*. A build holds kernels only for the targets
# that its maker listed. Finding the card and filling its memory need no kernel, so all looks well until the first
# token.

# %% tags=["hide-input"]
libraries = {release: next(Path(folder).rglob("libggml-hip.so")) for release, folder in builds.items()}
rows = [{"Ubuntu": name, "targets": ", ".join(scan(it).files[0].targets)} for name, it in libraries.items()]
if rows:
    case.table(rows, "The targets in each build's `libggml-hip.so`.", evidence="artifact")

# %% tags=["hide-input"]
case.diagram(
    "What HIP does at the first launch, on an RX 7600.",
    "llama.cpp launches a kernel on a gfx1102",
    right=["The build has gfx1102, or gfx11-generic", "The kernel runs"],
    wrong=["The build has only gfx1100 and gfx1101", "invalid device function"],
)

# %% [markdown]
# A *generic* target, such as gfx11-generic, serves a whole family. Ubuntu 26.10 added two of them.
# [Other libraries](missing-code-object.md) have the same gap, with other errors.
#
# ## What to do
#
# See which targets your build has, with no card needed:
#
# ```bash
# casebook targets path/to/libggml-hip.so --need "RX 7600"
# ```
#
# Then take a build that has yours, or make one. `casebook doctor` names your card's target.
#
# ```bash
# cmake -B build -DGGML_HIP=ON -DGPU_TARGETS=gfx1102
# cmake --build build
# ```
#
# Prefer your own target to a generic one. On a Radeon 860M, a generic build once gave only question marks.
#
# This script tests the `llama-bench` on your PATH. Its build decides the result, and the release of ROCm does not. The
# failure that is named below is that of Ubuntu 26.04's package.

# %% tags=["hide-input"]
case.reproducer(first_token, {"folder": ""})

# %% [markdown]
# ## Summary
#
# - `invalid device function` means that this build of llama.cpp has no kernels for your card.
# - It shows only at the first token, since nothing before that needs a kernel.
# - Use a build that lists your target. [A first language model](hello-llama.md) goes on from there.
