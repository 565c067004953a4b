# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # A Triton kernel reads zeros past 2 GiB

# %% tags=["parameters"]
rows = 384  # of 8 MiB each, so 3 GiB in all
large_downloads = False  # 1.6 GB: eight releases of Triton, which take 6 GB of disk
newer_release = ""  # one more release of Triton to try, such as "3.10.0"
device = "auto"
python = ""  # the stack's command; empty means this Python
emulate = ""  # a card to emulate, such as "gfx1201"
rocm = ""  # the release that the emulator runs
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
import os
import re

from casebook import find_edge, open_case
from casebook.worker.oracle import diff_pictures, judge

case = open_case("triton-past-2-gib", globals())

from pinned_releases import TRITON

stack = case.stack("torch")
releases = case.releases("triton", TRITON, "torch", newer=newer_release, large_downloads=large_downloads)

# %% [markdown]
# ## What was reported
#
# One of torch's own tests of `torch.compile` gave wrong numbers on an MI300X. It was right with the variable
# `AMDGCN_USE_BUFFER_OPS=0`. One of AMD's developers saw the same on a Radeon, and found that the tensor had between 2
# and 4 GiB.
#
# `torch.compile` writes its kernels in Triton. We write one by hand, which copies the first columns out of a large
# table. Each instance of it takes one column.

# %%
WIDTH = 2**21  # values in a row, which is 8 MiB of fp32


# %%
def make_kernel():
    import triton
    import triton.language as tl

    @triton.jit
    def copy_columns(table, strip, rows, WIDTH: tl.constexpr, INDEX: tl.constexpr):
        row, column = tl.arange(0, 512), tl.program_id(0)
        values = tl.load(table + column + row.to(INDEX) * WIDTH, mask=row < rows)
        tl.store(strip + column + row * 256, values, mask=row < rows)

    return copy_columns


# %% [markdown]
# No offset here overflows: the largest is under 2^30 values. We paint rings into those columns, and the copy must be
# exact.


# %%
def copy_rings(rows, device, index):
    import torch
    import triton.language as tl

    down, across = torch.arange(rows)[:, None] - 192.0, torch.arange(256) - 128.0
    rings = 2 + (down.hypot(across) / 6).cos()
    table, strip = torch.empty(rows, WIDTH, device=device), torch.full((rows, 256), -1.0, device=device)
    table[:, :256] = rings.to(device)
    kernel = make_kernel()[(256,)](table, strip, rows, WIDTH, getattr(tl, index))
    return strip.cpu(), rings.double(), kernel.asm.get("amdgcn", "")


# %% tags=["hide-input"]
def read_table(rows, device, buffer_operations="1", index="int32"):
    import torch

    if device == "cpu":
        return {"skip": "Triton compiles for a GPU"}
    os.environ.update({"AMDGCN_USE_BUFFER_OPS": buffer_operations} if buffer_operations else {})
    with torch.cuda.device(device):
        strip, rings, assembly = copy_rings(rows, device, index)
    loads = ", ".join(sorted(set(re.findall(r"\b(?:buffer|global)_load_\w+", assembly))))
    verdict = judge(strip, rings, 0)
    zeros = (
        f"{verdict['wrong']:,} values are wrong from row {verdict['first_wrong_row']} on, and {verdict['zero']:,} are 0"
    )
    summary = "the copy is exact" if verdict["ok"] else zeros
    return {**verdict, **diff_pictures(strip, rings), "summary": summary, "loads": loads}


def reads_zeros(outcome):
    return outcome.status == "wrong" and outcome.get("zero") == outcome.get("wrong")


out_of_reach = "" if rows * WIDTH * 4 > 2**31 else "the known fault needs a table of more than 2 GiB"

# %% [markdown]
# ## See it
#
# We try the stack's own Triton, first as it is set up and then with buffer operations on. A table of half a GiB is the
# control.

# %%
as_it_is = stack.probe(read_table, rows=rows, buffer_operations="", fresh=True)
small, large = stack.probe(read_table, rows=64), stack.probe(read_table, rows=rows)
for check, outcome in {"as the stack is set up": as_it_is, "with buffer operations on": large}.items():
    case.record(check, outcome, signature=reads_zeros, control=small, out_of_reach=out_of_reach)

# %% [markdown]
# If that Triton is right, or there is none, the rest of the chapter uses Triton 3.5.1.

# %%
faulty = stack if reads_zeros(large) else releases.stack("3.5.1")
shown = large if faulty is stack else faulty.probe(read_table, rows=rows)
case.show_diff(shown, f"the first columns of a table of {rows / 128:g} GiB", lead=True)

# %% [markdown]
# ## Find the edge
#
# We search over the table's height.

# %%
edge = find_edge(read_table, "rows", range(1, rows + 1), on=faulty, signature=reads_zeros, scan=False)
case.show_search(edge)

# %% tags=["hide-input"]
case.record("rows of the table", edge, out_of_reach=out_of_reach, blames_stack=faulty is stack and reads_zeros(large))
if edge.last_good:
    case.say(f"The largest table that is read rightly has {edge.last_good / 128:g} GiB.", evidence=edge.evidence)

# %% [markdown]
# Then we search over Triton's releases, with buffer operations on and a table just past 2 GiB. Each release is
# installed apart from the stack. An emulator also tries the cards of the report.

# %%
options = {"cards": ["gfx1200", "gfx942"], "signature": reads_zeros, "control": small}
case.search_releases("past 2 GiB, by release", read_table, releases, rows=257, **options)

# %% [markdown]
# ## Why it happens
#
# An AMD GPU has two ways to load. A *global* load takes a whole 64-bit address for each thread. A *buffer* load takes
# one base address and a size for all threads, and only a 32-bit offset for each, which saves registers. The card checks
# each offset against the size, and gives zero for one that is out of range.
#
# Triton always states the size as just under 2 GiB. Before it chose a buffer load, it checked that the offset fits in
# 32 bits and is not negative. But that offset counts values, and the card's counts bytes.

# %% tags=["hide-input"]
case.diagram(
    "How the end of the table turns to zeros.",
    ("Counted in values, each offset fits in 32 bits", ["row 0", "…", "row 255", "row 256", "…"]),
    right=["In bytes they pass 2 GiB, so the compiler keeps a global load", "Every row is read"],
    wrong=[
        ("The compiler takes a buffer load, whose range is 2 GiB", ["0", "…", "255", "✗ 256", "✗ …"]),
        "The card gives zero for each row that is out of range",
    ],
)

# %% [markdown]
# ## What to do
#
# Turn buffer operations off, or compute the offsets in 64 bits. Both leave the compiler no choice but a global load.
# The table names the instruction in each compiled kernel.

# %%
ways = {"none": {}, "AMDGCN_USE_BUFFER_OPS=0": {"buffer_operations": "0"}, "64-bit offsets": {"index": "int64"}}
tried = {name: faulty.probe(read_table, rows=rows, fresh=True, **changes) for name, changes in ways.items()}
tried["Triton 3.6.0"] = releases.stack("3.6.0").probe(read_table, rows=rows)
table = [{"workaround": name, "result": outcome, "its load": outcome.get("loads")} for name, outcome in tried.items()]
case.table(table, f"Workarounds, on {rows / 128:g} GiB.")

# %% [markdown]
# To test your own machine, run this script. It needs torch, its Triton and 3 GiB on the GPU. It turns buffer operations
# on, and exits with 1 if the copy is wrong.

# %% tags=["hide-input"]
case.reproducer(read_table, {"rows": 64}, {"rows": rows})

# %% [markdown]
# ## Summary
#
# - With buffer operations on, Triton 3.4 and 3.5 may read a larger tensor with a load that reaches only 2 GiB.
# - The card gives zero for the rest, with no error.
# - Set `AMDGCN_USE_BUFFER_OPS=0`, use 64-bit offsets, or install Triton 3.6 or newer.
