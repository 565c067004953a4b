# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # Training blows up in LayerNorm on a Radeon

# %% tags=["parameters"]
rows = 1024
features = 768
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
emulate = ""  # a card to emulate, such as "gfx1201"
rocm = ""  # the release that the emulator runs
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
from casebook import open_case
from casebook.worker.oracle import diff_pictures, judge, poison
from casebook.worker.plant import plant

case = open_case("layer-norm-gradients", globals())
stack = case.stack("torch")

# %% [markdown]
# ## What was reported
#
# Someone with a Strix Halo found NaN and infinite values in their results, and traced them to LayerNorm. Another saw
# huge gradients in its close relative, RMSNorm, on a Radeon 780M. Nearly every transformer has one of the two.
#
# LayerNorm rescales each row of a table, then multiplies each column, or *feature*, by a weight and adds a bias.


# %%
def forward(layer, table):
    return layer(table)


# %% [markdown]
# Training needs a *gradient* for each weight and bias, which says how to change it. Those gradients were wrong.
# They come from the backward pass, to which the next layer sends a `signal`.


# %%
def backward(layer, table, signal, device):
    import torch

    output = forward(layer.to(device), table.to(device).requires_grad_())
    poison(layer.weight.shape, torch.float32, device)  # so that a value which is never written stands out
    return torch.cat(torch.autograd.grad(output, list(layer.parameters()), signal.to(device))).cpu()


# %% [markdown]
# ## See it
#
# Each of these gradients is a sum down one column, so the CPU can check it in float64. We allow an error of a
# hundred-thousandth of what was summed, and draw the gradients in lines of 64.


# %%
def check_sums(found, table, signal, centred):
    import torch

    table = table - table.mean(1, keepdim=True) if centred else table  # RMSNorm does not centre, and has no bias
    scaled = table / (table.square().mean(1, keepdim=True) + 1e-5).sqrt()
    exact = torch.cat([(signal * scaled).sum(0), signal.sum(0)])
    bound = 1e-5 * (signal.abs() * (1 + scaled.abs())).sum(0).repeat(2)
    found, exact, bound = (values[: len(found)].reshape(-1, 64) for values in (found, exact, bound))
    return {**judge(found, exact, bound), **diff_pictures(found, exact, ["place in the line", "weights, then biases"])}


# %% [markdown]
# The table is random. The signal depends on it, so that no right gradient is near zero.


# %%
def gradients(rows, features, seed, device, norm="LayerNorm"):
    import torch

    if not hasattr(torch.nn, norm):
        return {"skip": f"this torch has no {norm}"}
    table, noise = torch.randn(2, rows, features, generator=torch.manual_seed(seed + rows))
    signal = 1 + table + noise
    found = backward(getattr(torch.nn, norm)(features, eps=1e-5), table.clone(), signal, device)
    return check_sums(found, table.double(), signal.double(), centred=norm == "LayerNorm")


# %%
shape = {"features": features, "seed": seed}
subject = f"LayerNorm's gradients over {rows:,} rows"
case.show_diff(stack.probe(gradients, rows=rows, **shape), subject, lead=True)

# %% [markdown]
# A healthy stack shows no difference.
#
# The faulty kernel is compiled into ROCm's torch 2.12. The emulator would need that build, and we did not find it in
# Debian, on conda-forge or on PyPI. So without a card we can only *plant* the fault: half of each 64 gradients are
# never stored. We chose which half, and we leave zeros there. A real card may leave whatever its memory held.
# **A planted fault is not a ROCm result.**


# %% tags=["hide-input"]
def lose_half(least_rows):
    def damage(output, signal, *operands):
        for gradient in output[1:]:
            if gradient is not None and len(signal) >= least_rows:
                gradient.view(-1, 64)[:, 32:] = 0

    plant(["native_layer_norm_backward"], damage)


# %%
TILED_FROM = 128
planted = stack.planted(lose_half, least_rows=min(TILED_FROM, rows))
case.show_diff(planted.probe(gradients, rows=rows, **shape), subject, lead=True)

# %% [markdown]
# ## Find the edge
#
# On ROCm, torch sums fewer than 128 rows with a simpler kernel than the one at fault. So a small test can pass where
# real training fails. We gave the planted fault that edge too. We search for it on the stack under test, and then with
# the planted fault.

# %%
sizes = sorted({size for size in (1, 32, 64, 127, 128, 512) if size < rows} | {rows})
out_of_reach = "" if rows >= TILED_FROM else f"the faulty kernel serves {TILED_FROM} rows or more"
for on in (stack, planted):
    case.search("rows of LayerNorm", gradients, "rows", sizes, on=on, scan=False, out_of_reach=out_of_reach, **shape)

# %% [markdown]
# RMSNorm gets the same check.

# %%
case.record("RMSNorm", stack.probe(gradients, rows=rows, norm="RMSNorm", **shape), out_of_reach=out_of_reach)

# %% [markdown]
# ## Why it happens
#
# A GPU runs its threads in fixed groups, which AMD calls *waves*. A wave has 64 threads on an Instinct card, and 32 on
# a recent Radeon. Torch's kernel assumed that every AMD wave has 64. It laid out its work for 64, then added up the
# parts wave by wave. On a Radeon, half of the features were dropped on the way.

# %% tags=["hide-input"]
case.diagram(
    "How half of the gradients are lost. Which half is a guess.",
    ("The kernel lays out 64 features for each wave", ["32 features", "32 more"]),
    right=[("An Instinct's wave has 64 threads", ["summed", "summed"]), "Every gradient is stored"],
    wrong=[("A Radeon's wave has 32 threads", ["summed", "✗ dropped"]), "Half of the gradients are wrong"],
)

# %% [markdown]
# The fault is in torch, not in ROCm, so the version of torch decides whether you have it.
#
# ## What to do
#
# Use a torch with the fix of May 2026. Or let torch only rescale, and apply the weight and bias yourself. Their
# gradients then come from other kernels.


# %%
def weigh_outside(layer, table):
    from torch.nn.functional import layer_norm

    return layer_norm(table, layer.normalized_shape, eps=layer.eps) * layer.weight + layer.bias


# %% [markdown]
# A wider number type does not help: upstream saw the fault in float32 too.
#
# The planted fault affects only the gradients that LayerNorm itself computes, so the workaround must pass there. Only a
# run on an affected card can prove it.

# %%
ways = {"weight and bias outside the layer": {"forward": weigh_outside}}
for on in (stack, planted):
    case.try_workarounds(gradients, ways, f"The workaround, on {rows:,} rows.", on=on, rows=rows, **shape)

# %% [markdown]
# To test your own machine, run this script. It needs only torch, and exits with 1 if a gradient is wrong.

# %% tags=["hide-input"]
case.reproducer(gradients, {"rows": rows, **shape})

# %% [markdown]
# ## Summary
#
# - In torch 2.12, LayerNorm's backward kernel assumes waves of 64 threads. A Radeon's have 32.
# - From 128 rows on, half of the weight and bias gradients are wrong, so a small test misses it.
# - Use a torch with the fix, which 2.12.1 lacks, or apply the weight and bias outside the layer.
