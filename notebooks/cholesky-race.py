# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # A few Cholesky factors in each batch are wrong

# %% tags=["parameters"]
batch = 2048
size = 80
runs = 5
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
from casebook import open_case, repeat, runs_to_rule_out
from casebook.figures import BAD, GOOD, new_figure
from casebook.worker.oracle import diff_pictures, judge
from casebook.worker.plant import plant_call

case = open_case("cholesky-race", globals())
stack = case.stack("torch")

REPORTED_RATE = 50 / 10_240
needed = runs_to_rule_out(REPORTED_RATE)
shape = {"batch": batch, "size": size, "seed": seed}
out_of_reach = ""
if batch * runs < needed or size <= 32:
    out_of_reach = f"the reported race needs about {needed} matrices, each wider than one wave of 32 threads"

# %% [markdown]
# ## What was reported
#
# The *Cholesky factor* of a matrix is a kind of square root: a triangle of numbers that, multiplied by its own mirror
# image, gives the matrix back. Gaussian processes and many other statistical methods rest on it.
#
# Someone factored 10,240 matrices in float64 on a Radeon AI PRO R9700. Fifty of the factors were wrong, though the
# library, rocSOLVER, reported success.
#
# ## See it
#
# We start from a triangle, so that we know the answer, and fill a batch with copies of its matrix. Every copy must give
# the triangle back. The report calls rocSOLVER directly and we go through torch, with a size of our own choice.


# %% tags=["hide-input"]
def factor_on_device(matrices):
    import torch

    if not matrices.is_cuda:
        return torch.linalg.cholesky(matrices)
    before = torch.backends.cuda.preferred_linalg_library()
    torch.backends.cuda.preferred_linalg_library("cusolver")  # on ROCm this leads to rocSOLVER, not MAGMA
    try:
        return torch.linalg.cholesky(matrices)
    finally:
        torch.backends.cuda.preferred_linalg_library(before)


def compare_factors(factors, triangle):
    verdict = judge(factors, triangle[None], 1e-9)
    errors = (factors - triangle.to(factors.device)).abs_().flatten(1).amax(1)
    wrong = (~(errors <= 1e-9)).nonzero().flatten().tolist()
    summary = f"{len(wrong):,} of {len(factors):,} factors are wrong"
    return {**verdict, **diff_pictures(factors[int(errors.argmax())], triangle), "which": wrong, "summary": summary}


# %%
def factor_batch(batch, size, seed, device, attempt=0, method="plain"):
    import torch

    torch.manual_seed(seed)
    triangle = (torch.rand(size, size).tril() + 4 * torch.eye(size)).double()
    matrices = (triangle @ triangle.T).to(device).repeat(batch, 1, 1)

    factor = {"plain": factor_on_device, "checked": factor_and_check, "numpy": factor_in_numpy}
    return compare_factors(factor[method](matrices), triangle)


# %% tags=["hide-input"]
def factor_in_numpy(matrices):
    import numpy
    import torch

    return torch.from_numpy(numpy.linalg.cholesky(matrices.cpu().numpy()))


def factor_and_check(matrices):
    """Test each factor on a random vector, and redo those that fail."""
    import torch

    factors, vector = factor_on_device(matrices), torch.rand_like(matrices[:, :, :1])
    expected = matrices @ vector
    for _ in range(10):
        error = (factors @ (factors.mT @ vector) - expected).norm(dim=(1, 2))
        wrong = ~(error <= 1e-11 * expected.norm(dim=(1, 2)))
        if not wrong.any():
            return factors
        factors[wrong] = factor_on_device(matrices[wrong])
    raise ArithmeticError("some factors are still wrong after ten tries")


subject = f"the worst factor in a batch of {batch:,}"
tries = repeat(factor_batch, runs, on=stack, **shape)
case.show_diff(next((outcome for outcome in tries.outcomes if not outcome.ok), tries.outcomes[0]), subject)

# %% [markdown]
# So that anyone can see the fault, we also *plant* it: now and then, part of one column is divided by the wrong number.
# This is a **model**, not a ROCm result. On a real card the error would spread to later columns too.


# %% tags=["hide-input"]
def lose_race(rate):
    import random

    import torch

    luck = random.SystemRandom()

    def cholesky(sound, matrices):
        factors = sound(matrices)
        for index in range(len(factors)):
            if luck.random() < rate:
                column = luck.randrange(factors.shape[-1] // 2)
                factors[index, factors.shape[-1] // 2 :, column] *= factors[index, column, column].sqrt()
        return factors

    plant_call(torch.linalg, "cholesky", cholesky)


model = stack.planted(lose_race, rate=max(REPORTED_RATE, 10 / batch))  # a small batch gets a higher rate
planted_tries = repeat(factor_batch, runs, on=model, **shape)
case.show_diff(planted_tries.outcomes[0], subject)

# %% [markdown]
# ## Find the edge
#
# A fault of chance has no edge to close in on: the same input passes once and fails the next time. So we repeat the
# same batch, and mark which copies go wrong. Marks that line up would point to a size or a place in memory. Marks that
# wander point to timing.


# %% tags=["hide-input"]
def draw_runs(wrong_by_run):
    figure, axes = new_figure(height=2.6)
    for run, wrong in enumerate(wrong_by_run, 1):
        axes.plot([0, batch], [run, run], color=GOOD, linewidth=1, label="right" if run == 1 else None)
        axes.plot(wrong, [run] * len(wrong), "x", color=BAD, label="wrong" if run == 1 else None)
    axes.set(xlabel="place in the batch", ylabel="run", yticks=range(1, len(wrong_by_run) + 1))
    figure.legend(loc="outside right upper")
    return figure


for found in (tries, planted_tries):
    if wrong_by_run := [outcome.get("which") for outcome in found.outcomes if outcome.finished]:
        caption = f"{sum(map(len, wrong_by_run)):,} of {batch * len(wrong_by_run):,} factors are wrong."
        alt = f"One line for each run of the batch, with a cross at each wrong factor. {caption}"
        case.figure(draw_runs, wrong_by_run, caption=caption, alt=alt, evidence=found.evidence)
    case.record("a batch of factors, repeated", found, out_of_reach=out_of_reach)
case.say(f"At the reported rate, it takes {needed} right factors in a row to be 95% sure that the fault is absent.")

# %% [markdown]
# ## Why it happens
#
# For each column, 1,024 threads read one number on the diagonal and take its square root. The first thread then writes
# that root back to the same place. Nothing made it wait until the others had read.
#
# A thread that comes late reads the root, takes the root again, and divides its share of the column by that. This is a
# *race*: the answer depends on who arrives first. The cure is a *barrier*, a line at which all threads wait. With it,
# the reporter's 50 wrong factors fell to none.
#
# ## What to do
#
# We found no workaround upstream, short of rebuilding rocSOLVER. But a factor is far cheaper to check than to make:
# for a random vector `v`, `L @ (L.mT @ v)` must equal `A @ v`. Redo those that fail, or do all the work on the CPU.

# %% tags=["hide-input"]
ways = {"check each factor, and redo the wrong ones": {"method": "checked"}, "NumPy, on the CPU": {"method": "numpy"}}
for on in (stack, model):
    case.try_workarounds(factor_batch, ways, f"Workarounds, for {batch:,} matrices.", on=on, **shape)

# %% [markdown]
# To test your own machine, run this script. It needs only torch, and exits with 1 if a factor is wrong. The check
# above is in it, as `factor_and_check`.

# %% tags=["hide-input"]
case.reproducer(factor_batch, *({**shape, "attempt": attempt} for attempt in range(runs)))
