# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # TensorFlow ignores the GPU and trains on the CPU

# %% tags=["parameters"]
large_downloads = False  # 1.2 GB: each release's kernels, and two whole wheels
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
import os
import re
import tempfile
from pathlib import Path

from casebook import find_edge, open_case
from casebook.downloads import Unavailable, fetch
from casebook.figures import BAD, GOOD, UNKNOWN, new_figure
from casebook.notebook.specimens import TENSORFLOW_ROCM
from casebook.targets import scan, sorted_targets

case = open_case("tensorflow-gfx-list", globals())
stack = case.stack()  # nothing is imported ahead, as the probe must hear what the import prints

# %% [markdown]
# ## What was reported
#
# Someone installed `tensorflow-rocm` 2.14.0.600 for a Radeon RX 7900 XTX. Nothing failed. Training was just slow,
# because it ran on the CPU.
#
# Each design of AMD GPU has a *target* name, and this card's is gfx1100. TensorFlow keeps a list of the targets that it
# accepts. It ignores any other GPU, and says so in one line of a long log, ending with the list. This list began:
#
# ```text
# gfx1030gfx1100, gfx900, gfx906, gfx908, ...
# ```
#
# ## See it
#
# Does this stack's TensorFlow use its GPU? We let it place a computation where it likes, ask the result where it lives,
# and look through the log for that line.


# %%
def place_a_product():
    import tensorflow as tf

    product = tf.ones((64, 64)) @ tf.ones((64, 64))
    return tf, product.device.split("device:")[-1]


# %% tags=["hide-input"]
def where_it_runs(device):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"  # the line is only "information", which many people silence
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            tf, place = place_a_product()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            said = log.read()
            os.write(2, said)
    ignored = re.findall(
        r"Ignoring visible gpu device.*AMDGPU version ?: ([\w:+-]+)\.(.*)", said.decode(errors="replace")
    )
    summary = f"TensorFlow {tf.__version__} computes on {place}"
    summary += "".join(f". It ignores a {target}.{accepted.rstrip('. ')}" for target, accepted in ignored)
    found = {"summary": summary, "place": place, "ignored": [target for target, _ in ignored]}
    if "GPU" in place or ignored:  # ignoring an integrated GPU beside the card does no harm
        return {"ok": "GPU" in place, **found}
    if device == "cpu":
        return {"skip": f"{summary}, and this run has no GPU for it to ignore"}
    if not (tf.test.is_built_with_rocm() or tf.test.is_built_with_cuda()):
        return {"skip": f"{summary}, as it is a build for the CPU only"}
    return {**found, "ok": False, "summary": f"{summary}, but not because of its list. Run `casebook doctor`"}


outcome = stack.probe(where_it_runs, fresh=True)
ignored = {"ignored": outcome.get("ignored", []), "place": outcome.get("place")}
case.record("where TensorFlow computes", outcome, signature=lambda o: not o.ok and bool(o.get("ignored")), **ignored)

# %% [markdown]
# The rest needs no GPU. The list is in a C++ header, `device_description.h`, which the wheels ship. A wheel is a zip
# file, so we can fetch that one file out of each release on PyPI since 2.9.1, and read it as a compiler would.


# %%
def list_in(header):
    return re.search(r"supported_gfx_versions\(\)\s*\{\s*return\s*\{(.*?)\};", header, re.S)[1]


def accepted_by(header):
    entries = re.sub(r"//.*", "", list_in(header)).split(",")
    return ["".join(re.findall(r'"(.*?)"', entry)) for entry in entries if entry.strip()]


# %% [markdown]
# Being accepted is one thing, and having *kernels*, the compiled GPU code, is another. For those we scan a library from
# the same wheel. Without `large_downloads` we do that for the last two releases only.

# %% tags=["hide-input"]
releases = list(TENSORFLOW_ROCM)
headers, libraries, kernels, lacking, no_library = {}, {}, {}, "", ""
try:
    headers = {release: fetch(TENSORFLOW_ROCM[release]["header"]).read_text("utf-8") for release in releases}
except Unavailable as reason:
    lacking = no_library = str(reason)
try:
    for release in list(headers)[0 if large_downloads else -2 :]:
        libraries[release] = fetch(TENSORFLOW_ROCM[release]["library"])
        kernels[release] = [target for file in scan(libraries[release]).files for target in file.targets]
except Unavailable as reason:
    no_library = str(reason)
accepted = {release: accepted_by(header) for release, header in headers.items()}


def draw_releases(accepted, kernels):
    columns = sorted_targets(
        target for found in (accepted, kernels) for targets in found.values() for target in targets
    )
    styles = {
        (True, True): ("accepted, with kernels", {"marker": "s", "color": GOOD}),
        (True, False): ("accepted, no kernels", {"marker": "s", "facecolors": "none", "edgecolors": GOOD}),
        (True, None): ("accepted, kernels not read", {"marker": ".", "color": UNKNOWN}),
        (False, True): ("kernels, but refused", {"marker": "x", "color": BAD, "linewidths": 2}),
    }
    figure, panel = new_figure(height=4.8)
    for state, (label, style) in styles.items():
        cells = [
            (column, row)
            for row, release in enumerate(accepted)
            for column, target in enumerate(columns)
            if (target in accepted[release], target in kernels[release] if release in kernels else None) == state
        ]
        if cells:
            panel.scatter(*zip(*cells), label=label, s=50, **style)
    panel.set_xticks(range(len(columns)), columns, rotation=30, ha="right", fontsize=9)
    panel.set_yticks(range(len(accepted)), list(accepted), fontsize=9)
    panel.set(xlabel="GPU target", ylabel="tensorflow-rocm release", ylim=(len(accepted) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=4, fontsize=8)
    return figure


refused = {release: [target for target in kernels[release] if target not in accepted[release]] for release in kernels}
refusals = "; ".join(f"{release} refuses {' and '.join(cards)}" for release, cards in refused.items() if cards)
if accepted:
    caption = "The targets that each release accepts, and those that its libtensorflow_framework has kernels for."
    alt = f"A grid of releases by GPU targets. Refused in spite of having kernels: {refusals or 'none seen'}."
    case.figure(draw_releases, accepted, kernels, caption=caption, alt=alt, evidence="artifact")
check = "kernels shipped, card refused"
if refusals:
    case.conclude(
        check, "artifact", "reproduced", f"{refusals}, though it has their kernels", releases_read=len(kernels)
    )
else:
    case.conclude(check, "artifact", "skipped" if no_library else "clean", no_library or "no release refuses its own")

# %% [markdown]
# ## Find the edge
#
# None of these releases accepts gfx1100. But gfx1030, the RX 6800's target, used to be accepted. We bisect the releases
# for the one that lost it.


# %%
def accepts(release, target, headers):
    targets = accepted_by(headers[release])
    return {"ok": target in targets, "summary": f"{release} accepts {', '.join(targets)}"}


# %% tags=["hide-input"]
good = bad = None
if lacking:
    case.conclude("the release that lost gfx1030", "artifact", "skipped", lacking)
else:
    edge = find_edge(accepts, "release", releases, on=case.workbench(), scan=False, target="gfx1030", headers=headers)
    case.show_search(edge)
    case.record("the release that lost gfx1030", edge)
    good, bad = edge.last_good, edge.first_bad

# %% [markdown]
# ## Why it happens
#
# Compare how the list ends on each side of the edge.

# %% tags=["hide-input"]
if good and bad:
    rows = [
        {"release": release, "line of the list": " ".join(line.split())}
        for release in (good, bad)
        for line in list_in(headers[release]).strip().splitlines()[-2:]
    ]
    case.table(rows, "The last two lines of the list, from each wheel's header.", evidence="artifact")

# %% [markdown]
# Someone added a line for the new card, and no comma after the line above. That is no syntax error: C++ joins strings
# that stand side by side. So does Python:

# %%
["gfx90a", "gfx1030" "gfx1100"]  # fmt: skip

# %% [markdown]
# One name that no GPU has took the place of two real ones. The release that meant to add a card lost another.
#
# A header only shows the source. To be sure of what was built, we look for the joined name in the compiled library,
# and, with `large_downloads`, list the kernels in both whole wheels.

# %% tags=["hide-input"]
check = "the joined name in the compiled library"
if good in libraries and bad in libraries:
    counts = {release: libraries[release].read_bytes().count(b"gfx1030gfx1100") for release in (good, bad)}
    reason = "gfx1030gfx1100 occurs " + " and ".join(
        f"{n} time{'s' * (n != 1)} in {name}" for name, n in counts.items()
    )
    case.conclude(check, "artifact", "reproduced" if counts[bad] else "clean", reason, occurrences=counts)
    try:
        wheels = {release: fetch(TENSORFLOW_ROCM[release]["wheel"], large_downloads) for release in (good, bad)}
        rows = [
            {"release": release, "library": Path(file.path).name, "bundles of kernels": file.bundles}
            | {f"with {target}": file.bundles_for(target) for target in ("gfx1030", "gfx1100")}
            for release, wheel in wheels.items()
            for file in scan(wheel).files
        ]
        case.table(rows, "Every library with GPU code in the two wheels.", evidence="artifact")
    except Unavailable as reason:
        case.say(f"The whole wheels were not read: {reason}", evidence="artifact")
else:
    case.conclude(check, "artifact", "skipped", no_library or "the search found no edge")

# %% [markdown]
# ## What to do
#
# Install a newer release. They are on AMD's index only: PyPI stops at the broken one, so a plain
# `pip install tensorflow-rocm` on Python 3.10 still gets it. Put in your ROCm release for X.Y:
#
# ```bash
# pip install --upgrade tensorflow-rocm -f https://repo.radeon.com/rocm/manylinux/rocm-rel-X.Y/
# ```
#
# 2.15.0.600 is reported to work; this chapter does not examine it. The other ways out can be tried against the real
# lists. The usual trick, `HSA_OVERRIDE_GFX_VERSION`, presents a card as a sibling, and helps only if that is listed.

# %% tags=["hide-input"]
if good and bad:
    mended = accepted_by(re.sub(r'"gfx1030"(?=\s*//)', '"gfx1030",', headers[bad]))
    cards = ("gfx1030", "gfx1100")
    # A sibling is of the same generation: gfx103x or gfx110x.
    siblings = [card for card in cards if any(re.fullmatch(card[:-1] + ".", name) for name in accepted[bad])]
    tried = {f"{bad} as it is": accepted[bad], f"{bad}, posing as a sibling": siblings}
    tried |= {f"go back to {good}": accepted[good], f"add the comma to {bad}'s header": mended}
    rows = [{"way out": name, **{f"{card} accepted": card in found for card in cards}} for name, found in tried.items()]
    case.table(
        rows, "What each list would accept. A mended header still needs TensorFlow rebuilt.", evidence="artifact"
    )

# %% [markdown]
# To test your own machine, run this script. It needs only TensorFlow, and exits with 1 if that drops to the CPU.

# %% tags=["hide-input"]
case.reproducer(where_it_runs)
