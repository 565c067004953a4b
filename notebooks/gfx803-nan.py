# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # Training fails nine runs in ten on an RX 580

# %% tags=["parameters"]
runs = 12  # of training, each in a new process
steps = 60  # in each run
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 120.0  # seconds for one probe

# %% tags=["hide-input"]
import ctypes
import random

import numpy as np

from casebook import find_edge, open_case, repeat, runs_to_rule_out
from casebook.figures import BAD, GOOD, new_figure
from casebook.worker.blas import call_blas, open_blas
from casebook.worker.oracle import UNWRITTEN, judge_product

case = open_case("gfx803-nan", globals())
stack = case.stack("numpy", "tensorflow", environment={"TF_CPP_MIN_LOG_LEVEL": "2"})
blas_stack = case.stack("numpy") if case.device == "cpu" else case.stack("numpy", "torch")

# %% [markdown]
# ## What was reported
#
# After an upgrade from ROCm 3.5.1 to 3.7, TensorFlow's text classification tutorial failed in about nine runs of ten on
# a Radeon RX 580. Some people saw the loss, the number that training tries to lower, turn to NaN ("not a number").
# Others saw a word's index turn into one that no vocabulary has:
#
# ```text
# indices[5,284] = 997212422 is not in [0, 5001)
# ```
#
# **The root cause is unknown.** So this chapter is about method: how to pin down a fault that comes and goes.
#
# Here is a classifier of the tutorial's shape. It looks up 16 numbers for each word of a review, averages them, and
# weighs the average to guess whether the review is kind. It runs on the report's TensorFlow 2.3 and on today's.

# %%
WORDS, LENGTH, BATCH = 5001, 250, 32


def make_step(tf, dtype):
    layers = tf.keras.layers
    network = tf.keras.Sequential(
        [
            layers.Embedding(WORDS, 16, dtype=dtype),
            layers.Dropout(0.2, dtype=dtype),
            layers.GlobalAveragePooling1D(dtype=dtype),
            layers.Dropout(0.2, dtype=dtype),
            layers.Dense(1, dtype=dtype),
        ]
    )
    network.build((BATCH, LENGTH))
    optimizer = tf.keras.optimizers.Adam(0.01)

    @tf.function(autograph=False)
    def step(reviews, labels):
        with tf.GradientTape() as tape:
            guesses = network(reviews, training=True)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, dtype), guesses))
        optimizer.apply_gradients(zip(tape.gradient(loss, network.trainable_weights), network.trainable_weights))
        return loss

    return step


# %% [markdown]
# The reviews are made up, and easy: kind ones favour some words and unkind ones others. A sound machine always learns
# them. A run fails if its loss is ever NaN or wild, or does not fall.


# %% tags=["hide-input"]
def make_batch(draw):
    labels = draw.randint(2, size=(BATCH, 1))
    telling = draw.randint(50, size=(BATCH, LENGTH)) + 50 * labels
    reviews = np.where(draw.rand(BATCH, LENGTH) < 0.3, telling, draw.randint(WORDS, size=(BATCH, LENGTH)))
    return reviews.astype(np.int32), labels.astype(np.int32)


def choose_device(tf, device):
    """TensorFlow's name for the device, or None if it cannot see it."""
    gpus, index = tf.config.list_physical_devices("GPU"), int(device.partition(":")[2] or 0)
    chosen = [] if device == "cpu" else gpus[index : index + 1]
    if tf.config.get_visible_devices("GPU") != chosen:
        tf.config.set_visible_devices(chosen, "GPU")
    return "/CPU:0" if device == "cpu" else "/GPU:0" if chosen else None


def judge_losses(losses):
    wild = [step for step, loss in enumerate(losses, 1) if not 0 <= loss < 10]
    if wild:
        return {"ok": False, "summary": f"the loss is {losses[wild[0] - 1]:.3g} at step {wild[0]}"}
    summary = f"the loss goes from {losses[0]:.3g} to {losses[-1]:.3g}"
    return {"ok": bool(np.mean(losses[-5:]) < 0.8 * losses[0]), "summary": summary}


def matrix_products(step, batch):
    """Each product in the step's graph: its layout, and the sizes m, k and n of an m x k by k x n product."""
    found = []
    for operation in step.get_concrete_function(*batch).graph.get_operations():
        if operation.type == "MatMul":
            turned = [operation.get_attr("transpose_a"), operation.get_attr("transpose_b")]
            (m, n), k = operation.outputs[0].shape, operation.inputs[0].shape[0 if turned[0] else 1]
            found.append({"layout": "".join("NT"[flag] for flag in turned), "rows": m, "inner": k, "columns": n})
    return found


# %%
def train(attempt, steps, seed, device, dtype="float32"):
    import tensorflow as tf

    if not (place := choose_device(tf, device)):
        return {"skip": "TensorFlow cannot see the GPU; the case tensorflow-gfx-list looks into why"}
    random.seed(seed + attempt)
    tf.random.set_seed(seed + attempt)
    draw = np.random.RandomState((seed + attempt) % 2**32)

    with tf.device(place):
        step = make_step(tf, dtype)
        losses = [float(step(*make_batch(draw))) for _ in range(steps)]
        products = matrix_products(step, make_batch(draw))

    return {**judge_losses(losses), "losses": losses, "products": products}


# %% [markdown]
# ## See it
#
# One good run proves little when one run in ten succeeds anyway. So we train many times, and give the share that fails
# with its 95% *interval*: the range of true rates that would fit what we saw.


# %% tags=["hide-input"]
def has_failed(outcome):
    return outcome.status == "wrong" or (outcome.status == "error" and outcome.says(r"is not in \[0, "))


def draw_losses(outcomes):
    figure, panel = new_figure()
    labels = {True: "a sound run", False: "a failed run; x marks NaN or a loss off the scale"}
    for outcome in outcomes:
        losses = np.array(outcome.get("losses"))
        end = next(iter(np.flatnonzero(~((losses >= 0) & (losses < 1)))), len(losses))
        style = {"color": GOOD} if outcome.ok else {"color": BAD, "linestyle": "--"}
        panel.plot(range(1, end + 1), losses[:end], linewidth=1, label=labels.pop(outcome.ok, None), **style)
        if end < len(losses):
            panel.plot([max(end, 1), end + 1], [losses[end - 1] if end else 1, 1], linewidth=1, **style)
            panel.plot(end + 1, 1, "x", color=BAD)
    panel.set(xlabel="training step", ylabel="loss (cross-entropy, nats)", ylim=(0, 1.05))
    panel.legend(loc="center right", fontsize=9)
    return figure


def train_repeatedly(on):
    tries = repeat(train, runs, on=on, signature=has_failed, fresh=True, steps=steps, seed=seed)
    finished = [outcome for outcome in tries.outcomes if outcome.finished]
    if finished:
        alt = f"One loss curve for each run. Sound ones fall towards zero, and failed ones break off. {tries.rate}."
        case.figure(
            draw_losses, finished, caption=f"The loss in each run: {tries.rate}.", alt=alt, evidence=on.evidence
        )
    case.record("training, repeated", tries)
    return finished


finished = train_repeatedly(on=stack)

# %% tags=["hide-input"]
rows = [
    {"if the fault strikes in": f"{p:.0%} of runs", "sound runs needed": runs_to_rule_out(p)}
    for p in (0.9, 0.5, 0.25, 0.05)
]
case.table(rows, "How many sound runs in a row rule a fault out, with 95% confidence. The parameter is `runs`.")

# %% [markdown]
# To show a failure on any machine, we *plant* one. It follows our own guess, explained below, that a matrix product
# writes past the end of its output. The details are invented: certain shapes only, and 7 times in 10.
# This is a **model**, not a ROCm result. It runs on the CPU, and no check is told of it.


# %%
def strays(dtype, layout, rows, columns):
    return dtype == "float32" and layout == "NN" and rows >= 16 and columns % 4 != 0


def unlucky():
    return random.SystemRandom().random() < 0.7


# %% tags=["hide-input"]
def plant_in_tensorflow():
    """In an unlucky process the table of words lies next to a product's output, and now and then gets junk bits."""
    import tensorflow as tf
    from tensorflow.python.ops import gen_math_ops

    sound, adjacent = gen_math_ops.mat_mul, unlucky()

    def mat_mul(a, b, transpose_a=False, transpose_b=False, *rest, **options):
        output = sound(a, b, transpose_a, transpose_b, *rest, **options)
        layout = "NT"[transpose_a] + "NT"[transpose_b]
        variables = getattr(tf.compat.v1.get_default_graph(), "_watched_variables", ())
        table = next((variable for variable in variables if variable.shape == (WORDS, 16)), None)
        training = table is not None and output.shape.is_fully_defined()
        if adjacent and training and strays(output.dtype.name, layout, *output.shape):
            junk = tf.bitcast(tf.random.uniform((64, 16), -(2**31), 2**31 - 1, tf.int32), tf.float32)
            table[:64].assign(tf.where(tf.random.uniform(()) < 0.08, junk, table[:64]))
        return output

    gen_math_ops.mat_mul = mat_mul
    gen_math_ops.MatMul = lambda a, b, **options: mat_mul(a, b, **options)


def plant_in_blas():
    """The last tile of the output is stored whole, though it hangs over the end."""
    from casebook.worker import blas

    sound = blas.call_blas

    def call_blas(library, routine, *arguments):
        status = sound(library, routine, *arguments)
        (second, first, columns, rows), output = arguments[:4], arguments[-2]
        if strays(output.dtype.name, first + second, rows, columns) and unlucky():
            ctypes.memmove(output.ctypes.data + output.nbytes, output.ctypes.data, output.itemsize * (-columns % 4))
        return status

    blas.call_blas = call_blas


model, blas_model = stack.planted(plant_in_tensorflow), blas_stack.planted(plant_in_blas)
model.device = blas_model.device = "cpu"
_ = train_repeatedly(on=model)

# %% [markdown]
# ## Why it happens
#
# Nobody knows. Upstream has two clues, and both point at rocBLAS, the library that multiplies matrices. Such a product
# is called a GEMM, and rocBLAS picks among many *kernels*, small GPU programs, according to its shape.
#
# 1. Building rocBLAS with `BUILD_WITH_TENSILE_HOST=false` ends the failures.
# 2. So does deleting `r9nano_Cijk_Ailk_Bljk_SB.yaml`, which lists this card's assembly kernels for fp32 products with
#    neither matrix transposed. Keeping a single one of its kernels brings the failures back.
#
# But a product never touches the word indices. How could it spoil them? We can read the impossible index another way.

# %% tags=["hide-input"]
as_float = np.array(997212422, np.int32).view(np.float32)
case.say(f"The 32 bits of the index 997,212,422, read as an fp32 number, are {as_float:.4g}: an ordinary small value.")

# %% [markdown]
# That suggests that a kernel stored a number outside its output, on top of whatever lay there. What lies there can
# change from run to run, which would explain the luck. **This is our guess**, and no one has confirmed it on the card.
#
# ## Find the edge
#
# The guess can be tested without training. We put the three matrices in one block of memory, with *guard bands* of a
# known value around each, and call the device's own BLAS library. Afterwards, nothing but the output may have changed.

# %%
GUARD = 4096


def guarded_product(blas, layout, rows, inner, columns, dtype, draw):
    shapes = [(rows, inner), (inner, columns), (rows, columns)]
    memory = np.full(4 * GUARD + sum(m * n for m, n in shapes), UNWRITTEN, dtype)
    start, matrices = GUARD, []
    for (m, n), turned in zip(shapes, layout + "N"):
        matrices.append(memory[start : start + m * n].reshape((n, m) if turned == "T" else (m, n)))
        start += m * n + GUARD
    a, b, c = matrices
    a[:], b[:] = draw.randn(*a.shape), draw.randn(*b.shape)
    before = memory.copy()

    # BLAS reads by columns, so the matrices go in reverse order, as TensorFlow passes them.
    routine, sizes = "sgemm" if dtype == "float32" else "dgemm", (columns, rows, inner)
    status = call_blas(blas, routine, *layout[::-1], *sizes, 1.0, b, b.shape[1], a, a.shape[1], 0.0, c, columns)

    if status:
        raise RuntimeError(f"{blas.name} refused the call with status {status}")
    output, c[:] = c.copy(), UNWRITTEN
    if stray := int(np.count_nonzero(memory != before)):
        return {"ok": False, "summary": f"{stray} values outside the output were overwritten"}
    return judge_product(output, a.T if layout[0] == "T" else a, b.T if layout[1] == "T" else b)


# %% tags=["hide-input"]
def count_failures(blas, tries, seed, **product):
    draw = np.random.RandomState(seed)
    failed = [
        verdict for verdict in (guarded_product(blas, draw=draw, **product) for _ in range(tries)) if not verdict["ok"]
    ]
    summary = f"{blas.name}: {len(failed)} of {tries} calls failed" + (f"; {failed[0]['summary']}" if failed else "")
    return {"ok": not failed, "summary": summary, "failures": len(failed), "tries": tries}


def one_shape(layout, rows, inner, columns, seed, device, dtype="float32", tries=20):
    if not (blas := open_blas(device)):
        return {"skip": "the stack has no BLAS library that ctypes can load for this device"}
    return count_failures(blas, tries, seed, layout=layout, rows=rows, inner=inner, columns=columns, dtype=dtype)


# %% [markdown]
# First the shapes that training really uses, read from TensorFlow's graph where there is one. In a layout, N takes a
# matrix as it is and T takes it transposed.

# %% tags=["hide-input"]
by_design = [("NN", BATCH, 16, 1), ("NT", BATCH, 1, 16), ("TN", 16, BATCH, 1)]
products = finished[0].get("products") if finished else []
products = products or [dict(zip(("layout", "rows", "inner", "columns"), shape)) for shape in by_design]
suspects = []
for on in (blas_stack, blas_model):
    tried = [(product, on.probe(one_shape, seed=seed, **product)) for product in products]
    rows = [
        {"layout": p["layout"], "sizes": "{rows}x{inner} by {inner}x{columns}".format(**p), "result": o}
        for p, o in tried
    ]
    case.table(rows, "The classifier's matrix products, between guard bands.")
    suspects.append((on, next((product for product, outcome in tried if not outcome.ok), products[0])))

# %% [markdown]
# Then their neighbours. The pattern of a map like this one would tell rocBLAS's developers which kernel to look at.


# %% tags=["hide-input"]
def sweep(sizes, tries, seed, device):
    if not (blas := open_blas(device)):
        return {"skip": "the stack has no BLAS library that ctypes can load for this device"}
    layouts = ["NN", "NT", "TN"]
    failures = np.zeros((3, len(sizes), len(sizes)), int)
    for layout, m, n in np.ndindex(*failures.shape):
        shape = {"layout": layouts[layout], "rows": sizes[m], "inner": 16, "columns": sizes[n]}
        failures[layout, m, n] = count_failures(blas, tries, seed, dtype="float32", **shape)["failures"]
    failing = int(np.count_nonzero(failures))
    summary = f"{blas.name}: {failing} of {failures.size} shapes failed in {tries} calls each"
    found = {"layouts": layouts, "sizes": sizes, "map": failures, "tries": tries, "failing_shapes": failing}
    return {"ok": not failing, "summary": summary, **found}


def draw_map(found):
    figure, axes = new_figure(3, sharey=True)
    places = range(len(found["sizes"]))
    for panel, layout, failures in zip(axes, found["layouts"], found["map"]):
        shown = panel.imshow(failures, cmap="Oranges", vmin=0, vmax=found["tries"], origin="lower", aspect="auto")
        for (m, n), count in np.ndenumerate(failures):
            colour = "white" if count > found["tries"] * 0.6 else "black"
            panel.text(n, m, count or "·", ha="center", va="center", fontsize=8, c=colour)
        panel.set_xticks(places, found["sizes"], fontsize=8)
        panel.set_yticks(places, found["sizes"], fontsize=8)
        panel.set(title=f"Layout {layout}", xlabel="columns of the output")
    axes[0].set_ylabel("rows of the output")
    figure.colorbar(shown, label=f"failed calls of {found['tries']}")
    return figure


for on, _ in suspects:
    swept = on.probe(sweep, sizes=[1, 2, 4, 7, 8, 15, 16, 17, 32, 33, 64], tries=5, seed=seed)
    caption = f"Failed calls for each shape; a dot is none. {swept.reason}."
    case.figure(draw_map, swept, caption=caption, alt=f"Three grids of output shapes, one for each layout. {caption}")
    case.record("matrix products between guard bands", swept)

# %% [markdown]
# Last, we take the first of the classifier's products to fail, or else its first, and search for the smallest number
# of rows at which it does. Each size gets twenty calls, so that luck does not steer the search.

# %% tags=["hide-input"]
for on, product in suspects:
    fixed = {name: value for name, value in product.items() if name != "rows"}
    edge = find_edge(one_shape, "rows", range(1, 65), on=on, seed=seed, **fixed)
    case.show_search(edge)
    case.record("rows of the classifier's product", edge, **fixed)

# %% [markdown]
# ## What to do
#
# What worked upstream was to stay on ROCm 3.5.1, or to rebuild rocBLAS without that file of kernels.
#
# The clues suggest two ways round that need no rebuild: train in float64, or hand over one matrix transposed, as
# neither uses that file. They are our suggestions. The model spares them by design, so only a `device` table from an
# affected card could prove them.

# %% tags=["hide-input"]
for (on, product), trainer in zip(suspects, (stack, model)):
    tries = repeat(train, 3, on=trainer, signature=has_failed, fresh=True, steps=steps, seed=seed, dtype="float64")
    tried = {
        "the product in float64": on.probe(one_shape, seed=seed, dtype="float64", **product),
        "the product with its second matrix transposed": on.probe(one_shape, seed=seed, **{**product, "layout": "NT"}),
        "training in float64": str(tries.rate) if tries.rate.runs else tries.outcomes[-1],
    }
    case.table([{"workaround": name, "result": result} for name, result in tried.items()], "Workarounds.")

# %% [markdown]
# To test your own machine: the first script trains ten times, and needs TensorFlow. The second makes the guarded calls,
# and needs only NumPy and rocBLAS. If that one fails on your card, you have learned something that upstream never did.

# %% tags=["hide-input"]
case.reproducer(train, *({"attempt": n, "steps": steps, "seed": seed} for n in range(10)))
case.reproducer(one_shape, *({**product, "seed": seed} for product in products), name="gfx803-guard-bands")
