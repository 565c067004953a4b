# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # A first language model

# %% tags=["parameters"]
prompt = "The history of the bicycle began"
tokens = 24
llama_cpp = ""  # the folder of your build; empty means the one on PATH, or Ubuntu's on the emulator
large_downloads = False  # true fetches the model, 270 MB
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
emulate = ""  # a card to emulate, such as "gfx1201"
rocm = ""  # the release that the emulator runs
timeout = 600.0  # seconds for one probe

# %% tags=["hide-input"]
from casebook import open_case
from casebook.downloads import Unavailable
from casebook.figures import draw_bars

case = open_case("hello-llama", globals())

from llama_files import ubuntu_build
from llama_programs import card_in, run_llama
from small_model import small_model

stack = case.stack()

# %% [markdown]
# [llama.cpp](https://github.com/ggml-org/llama.cpp) runs language models with no Python and no torch. Ollama and LM
# Studio are built on its code. In this lesson it writes a sentence on your card, and we check the card's numbers.
#
# ## Get llama.cpp and a model
#
# On Ubuntu 26.04 or newer, install `llama.cpp-tools`, `llama.cpp-tools-extra` and `libggml0-backend-hip`. Elsewhere,
# [build it](https://github.com/ggml-org/llama.cpp/blob/master/docs/build.md#hip) for your card. With no card, try it on
# the emulator: `casebook run hello-llama --emulate gfx1201 -p large_downloads=true`.
#
# A model is one file, in a format called GGUF. Ours is SmolLM2, with 135 million weights. We store each in 8 bits,
# which is called *quantising*. So it needs about 150 MB, where a model of 8 billion weights would need 9 GB.

# %% tags=["hide-input"]
model, folder = "", llama_cpp
try:
    if case.device != "cpu":
        model = str(small_model(large_downloads))
        folder = llama_cpp or (str(ubuntu_build("26.10", large_downloads)) if case.emulated else "")
except Unavailable as error:
    stack = stack.withheld(str(error).rstrip("."))
stack = stack.withheld("this lesson needs an AMD GPU, or --emulate") if case.device == "cpu" else stack

# %% [markdown]
# ## Write some text
#
# A model writes one *token* at a time, which is a word or a part of one. `-ngl 99` puts up to 99 of its layers on the
# card. With `--temp 0` it always takes the likeliest token, so each run gives the same text.


# %%
def llama(program, arguments, model, folder, on_card, device):
    import os

    where = ["-ngl", "99"] if on_card else ["--device", "none"]
    ended = os.path.exists(model) and run_llama(program, ["-m", model, "-v", *where, *arguments], folder, device)
    if not ended or (on_card and not card_in(ended[2])):
        return {"skip": "this llama.cpp has found no card through ROCm" if ended else f"the stack lacks {program}"}
    if ended[0]:
        raise RuntimeError(f"{program} gave status {ended[0]}: {ended[2][-300:]}")
    return {"text": ended[1].strip(), "log": ended[2][-2000:]}


def write(prompt, tokens, model, folder, on_card, device):
    arguments = ["-p", prompt, "-n", str(tokens), "-c", "512", "--temp", "0", "-no-cnv"]
    return llama("llama-completion", arguments, model, folder, on_card, device)


# %% [markdown]
# A build without ROCm quietly runs on the CPU instead. So we ask for the whole log with `-v`, and `card_in` looks for
# `using device ROCm0`.

# %%
files = {"model": model, "folder": folder}
texts = {
    where: stack.probe(write, prompt=prompt, tokens=tokens, on_card=where == "the card", **files)
    for where in ("the card", "the CPU")
}
case.table([{"on": where, "it wrote": it.get("text") or it} for where, it in texts.items()], "One prompt, twice.")

# %% [markdown]
# In a run on the emulator, "the card" is the emulated one.
#
# So small a model writes fluently, and makes its facts up. The two texts may also part after a while on a healthy card.
# Where two tokens are almost equally likely, the last bit of a sum decides, and all that follows is different.
#
# ## Check the numbers
#
# Text that looks fine is a weak test. *Perplexity* is a better one. It says how surprised the model is by a text that
# it is given, and a faulty card raises it, often a hundredfold. llama.cpp has other kernels for reading many tokens
# than for writing one, so we try both.

# %%
TEXT = (
    "A bicycle has two wheels, one behind the other. The rider turns the pedals, and a chain carries that force to "
    "the rear wheel. Gears make it easier to climb a hill, and brakes slow the wheels on the way down. People ride to "
    "work, to school and for pleasure, and in many cities there are more bicycles than cars on the road."
)


def perplexity(at_once, model, folder, on_card, device):
    import re

    arguments = ["-p", TEXT, "-c", "32", "-b", "32", "-ub", str(at_once), "--chunks", "1"]
    found = llama("llama-perplexity", arguments, model, folder, on_card, device)
    return (
        found if "skip" in found else {"value": float(re.search(r"\[1\](-?[\w.]+)", found["text"] + found["log"])[1])}
    )


def compare(at_once, due, model, folder, device):
    found = perplexity(at_once, model, folder, True, device)
    if "skip" in found:
        return found
    summary = f"the perplexity is {found['value']:.4g}, and the CPU's is {due['value']:.4g}"
    return {**found, "ok": abs(found["value"] / due["value"] - 1) < 0.1, "summary": summary}


# %% tags=["hide-input"]
on_cpu = stack.probe(perplexity, at_once=32, on_card=False, **files)
ways = {"reading 32 tokens at once": 32, "writing one at a time": 1}
on_card = {
    way: stack.probe(compare, at_once=n, due=on_cpu, **files) if on_cpu.ok else on_cpu for way, n in ways.items()
}
labels = ["the CPU", *("✗ " * (not it.ok) + f"the card, {way}" for way, it in on_card.items())]
case.figure(
    lambda *found: draw_bars({label: it["value"] for label, it in zip(labels, found)}, "perplexity"),
    on_cpu,
    *on_card.values(),
    caption="The perplexity of one short text. A healthy card is within 10% of the CPU.",
)
for way, outcome in on_card.items():
    case.record(way, outcome, control=next((it for it in on_card.values() if it.ok), None))

# %% [markdown]
# ## If it goes wrong
#
# | you see | it means |
# |---|---|
# | no `ROCm0` in the log | this build has no ROCm back end, or [cannot reach the card](../book/guide/linux.md) |
# | `invalid device function` | [this build lacks your card's target](llama-invalid-device-function.md) |
# | `out of memory` | the model is too large. Lower `-ngl`, which leaves layers on the CPU, or lower `-c` |
# | nonsense on the card, and sense on the CPU | a faulty kernel. Try another release, and report both perplexities |
#
# ## Summary
#
# - `llama-completion -m MODEL -ngl 99 -p TEXT` runs a model on the card. `llama-cli` does so as a chat.
# - Look for your card in the log, since llama.cpp falls back on the CPU without an error.
# - Compare the card's perplexity with the CPU's before you trust a new build.
