# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # An LSTM goes wrong when the batch grows

# %% tags=["parameters"]
batch = 120
steps = 600
hidden = 128
layers = 1  # the report has 4
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
from casebook import open_case
from casebook.worker.oracle import diff_pictures, judge

case = open_case("lstm-large-batch", globals())
stack = case.stack("torch")

GRID_LIMIT = 65_535
if case.device == "cpu" or case.emulated:  # the limit is on batch x steps, so a slow device may have a narrow LSTM
    hidden = min(hidden, 16)
shape = {"steps": steps, "hidden": hidden, "layers": layers, "seed": seed}
out_of_reach = "" if batch * steps > GRID_LIMIT + 1 else "the reported fault needs batch x steps over 65,536"

# %% [markdown]
# ## What was reported
#
# An LSTM is a network that reads a sequence one step at a time, and keeps a memory of what it has read. A *batch* is
# a number of sequences read side by side. They never mix, so the size of the batch should not change any answer.
#
# On a gfx1201 card it did. With sequences of 600 steps, the mean relative error was 0.0007 in a batch of 100, which is
# rounding. In a batch of 110 it was 0.014, and in a batch of 120 it was 0.17. There was no error message and no NaN.
#
# ## See it
#
# We fill a batch with copies of three sequences, so that the CPU can work out every right answer in float64.
# A GPU runs the report's width and type, fp16. To save time, the emulator gets a narrower LSTM in fp16, and a CPU one
# in fp32.


# %% tags=["hide-input"]
def make_lstm(steps, hidden, layers, dtype, seed):
    """The report's kind of LSTM, with biases large enough to be missed, and three sequences of slow waves."""
    import torch

    torch.manual_seed(seed)
    lstm = torch.nn.LSTM(60, hidden, layers, batch_first=True, bidirectional=True).requires_grad_(False)
    for name, values in lstm.named_parameters():
        if name.startswith("bias"):
            values.uniform_(-0.4, 0.4)
    waves = torch.sin(torch.linspace(0, 12, steps)[:, None] * torch.rand(3, 1, 60) + 6 * torch.rand(3, 1, 60))
    return lstm.to(dtype), waves.to(dtype)


def compare_sequences(output, reference):
    # Outputs lie within 1 of zero, and fp16 rounds them by about 0.001.
    verdict = judge(output, reference, 0.02)
    shown = verdict["last_wrong_row"] or 0
    return {**verdict, **diff_pictures(output[shown].T[:48], reference[shown % 3].T[:48], ["step", "output"])}


# %%
def read_batch(batch, steps, hidden, layers, seed, device, chunk=None, miopen=True):
    import torch

    dtype = torch.float32 if device == "cpu" else torch.float16
    lstm, sequences = make_lstm(steps, hidden, layers, dtype, seed)
    inputs = sequences.to(device)[torch.arange(batch) % 3]

    with torch.backends.cudnn.flags(enabled=miopen):  # on ROCm, "cudnn" means MIOpen
        lstm.to(device)
        output = torch.cat([lstm(part)[0] for part in inputs.split(chunk or batch)])

    reference = lstm.to("cpu", torch.float64)(sequences[:batch].double())[0]
    return compare_sequences(output, reference)


# %%
full = stack.probe(read_batch, batch=batch, **shape)
case.show_diff(full, f"the first outputs of one sequence, in a batch of {batch}")

# %% [markdown]
# A healthy stack shows no difference. On an affected one the answer is still smooth and of a likely size, and only the
# two ends of the sequence are off. Without a reference beside it, nobody would doubt it.
#
# ## Find the edge
#
# We try a batch of one and the full batch. If only the full one is wrong, we close in on the first wrong size.

# %%
sizes = range(1, batch + 1)
options = {"on": stack, "scan": False, "out_of_reach": out_of_reach}
edge = case.search("batch size", read_batch, "batch", sizes, **options, **shape)

# %% tags=["hide-input"]
if edge.last_good:
    products = f"{edge.last_good * steps:,} to {edge.first_bad * steps:,}"
    case.say(f"Across this edge, batch times steps goes from {products}.", evidence=edge.evidence)

# %% [markdown]
# ## Why it happens
#
# On ROCm, torch hands an LSTM to AMD's library MIOpen. MIOpen adds the *bias*, a constant that every step needs, with
# one small GPU program, a *kernel*. It does so for all steps of all sequences at once, and asks for a grid of
# workgroups that is batch times steps high. With 600 steps, 109 sequences fit under 65,536 and 110 do not.
#
# The emulator sees each launch. When it runs this chapter, the next table shows the tallest one on both sides of
# the edge, and the same call on a card of the other generation.

# %% tags=["hide-input"]
largest_right = edge.last_good or max(1, GRID_LIMIT // steps)
if case.emulated:
    here, other = case.facts.arch, "gfx1100" if case.facts.arch.startswith("gfx12") else "gfx1201"
    over = min(largest_right + 1, batch)
    launches = {f"{here}, batch {n}": stack.probe(read_batch, batch=n, **shape) for n in (over - 1, over)}
    past_the_edge = list(launches.values())[-1]
    twin = case.twin(other)
    if twin:
        with twin:
            launches[f"{other}, batch {over}"] = twin.probe(read_batch, batch=over, **shape)
    case.show_launches(launches, f"The tallest launch, with {steps:,} steps.")
    case.show_id_reads(past_the_edge)

# %% [markdown]
# A gfx12 card gives each workgroup its y in half of a register, `ttmp7`, so y cannot pass 65,535. On the emulator,
# workgroup 65,536 takes itself for workgroup 0. The first steps then get their bias twice, and the last steps get none.
# More sequences push more steps over, which fits the report: its error grows from batch 110 to batch 120.
# A gfx11 workgroup gets its y in a whole register, so the same launch is right there.
#
# One analysis, made on ROCm 7.14, finds instead that the launch is refused and that MIOpen never checks. Then no step
# would get its bias. The emulator [assumes the wrap](../book/manual/emulator.md#what-is-assumed); the edge is the same.
#
# ## What to do
#
# Move to ROCm 10. Until then, split the batch, or turn MIOpen off so that torch uses its own LSTM:
#
# ```python
# with torch.backends.cudnn.flags(enabled=False):
#     output, state = lstm(inputs)
# ```
#
# We test both. On a stack that never failed, the table shows only that they do no harm.

# %% tags=["hide-input"]
ways = {f"batches of at most {largest_right:,}": {"chunk": largest_right}, "torch's own LSTM": {"miopen": False}}
case.try_workarounds(read_batch, ways, f"Workarounds, for {batch:,} sequences.", on=stack, batch=batch, **shape)

# %% [markdown]
# The same report has a second fault, which this chapter does not run. On any card before ROCm 7.14, a far larger
# batch stops with `miopenStatusBadParm` and `Lengths must be > 0`. There, 6 x layers x steps x hidden size x
# directions x batch has overflowed a 32-bit count: at batch 583, for the reporter. The same workarounds apply.
#
# To test your own machine, run this script. It needs only torch, and exits with 1 if a value is wrong.

# %% tags=["hide-input"]
case.reproducer(read_batch, {"batch": batch, **shape})

# %% [markdown]
# ## Summary
#
# - MIOpen adds an LSTM's bias in a grid that is batch times steps high, and gfx12 can tell only 65,536 rows apart.
# - Past that, the outputs look likely and are wrong.
# - Split the batch, turn MIOpen off, or move to ROCm 10.
