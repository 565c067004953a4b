# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% [markdown]
# # A first model in TensorFlow
#
# We teach a Keras network to tell ten kinds of clothing apart. TensorFlow falls back to the CPU without an error, so
# we also ask where the work was done. [Install TensorFlow](/book/guide/tensorflow.md) first.
#
# The default run is short. This one uses all the data, and should pass 90%:
#
# ```bash
# casebook run hello-tensorflow -p train_size=60000 -p epochs=10
# ```

# %% tags=["parameters"]
train_size = 4000
epochs = 4
batch_size = 64
data = ""  # a folder with Fashion-MNIST's four IDX files; empty means find or download them
save_to = ""  # a file to keep the trained model in: NAME.keras, or NAME.h5 under Keras 2
seed = 0
device = "auto"
python = ""  # the stack's command; empty means this Python
timeout = 1800.0  # seconds for one probe

# %% tags=["hide-input"]
from casebook import open_case
from casebook.notebook.lessons import review
from casebook.notebook.lessons.data import FASHION_MNIST, load

case = open_case("hello-tensorflow", globals())
stack = case.stack("tensorflow")
model_path = review.destination(save_to)

# %% [markdown]
# ## The data
#
# Fashion-MNIST is a set of 28x28 pictures from a shop's catalogue. It has the form of the MNIST digits, and is harder.

# %%
images = load(FASHION_MNIST, train_size, data)
review.show_samples(case, images)

# %% [markdown]
# ## The network
#
# Two *convolutions* find edges and then shapes, and two *dense* layers turn those into a score for each kind.


# %%
def make_model():
    from tensorflow import keras

    layers = keras.layers
    edges = [layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D()]
    shapes = [layers.Conv2D(48, 3, activation="relu"), layers.MaxPooling2D()]
    scores = [layers.Flatten(), layers.Dropout(0.25), layers.Dense(128, activation="relu"), layers.Dense(10)]
    model = keras.Sequential([keras.Input((28, 28, 1)), *edges, *shapes, *scores])
    model.compile(optimizer="adam", loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def as_input(pictures):
    return pictures[..., None].astype("float32") / 255


# %% tags=["hide-input"]
def model_file(folder):
    from tensorflow import keras

    return folder + ("/model.keras" if hasattr(keras, "ops") else "/model.h5")  # only Keras 3 has `ops`


def saved_bytes(model):
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        model.save(model_file(folder))
        with open(model_file(folder), "rb") as file:
            return file.read()


# %% [markdown]
# ## Train it
#
# TensorFlow takes the first GPU that it can see, so we show it only the one that was asked for, or none.
# An *epoch* is one pass over the pictures.


# %%
def train(arrays, epochs, batch_size, seed, device):
    import random
    import time

    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    chosen = [] if device == "cpu" else gpus[int(device.split(":")[1]) :][:1]
    if device != "cpu" and not chosen:
        return {"skip": "TensorFlow does not see the GPU. Run `casebook doctor`, or pass --device cpu"}
    tf.config.set_visible_devices(chosen, "GPU")

    random.seed(seed)  # Keras 3 draws its seeds from here
    tf.random.set_seed(seed)
    pictures, tests = as_input(arrays["train_images"]), as_input(arrays["test_images"])
    model = make_model()

    history = []
    for _ in range(epochs):
        started = time.perf_counter()
        loss = model.fit(pictures, arrays["train_labels"], batch_size=batch_size, verbose=0).history["loss"][0]
        seconds = time.perf_counter() - started
        guesses = model.predict(tests, batch_size=500, verbose=0).argmax(1)
        history.append({"loss": loss, "accuracy": (guesses == arrays["test_labels"]).mean(), "seconds": seconds})

    used = model(tests[:1]).device.split("device:")[-1]
    return {"history": history, "guesses": guesses, "device": used, "saved": saved_bytes(model)}


# %%
trained = stack.probe(train, arrays=images.for_probe, epochs=epochs, batch_size=batch_size, seed=seed)
review.show_training(case, trained, images)

# %% [markdown]
# The loss should fall as the accuracy rises. Judge speed by the later epochs, since the first also builds the graph
# and, on a GPU, compiles kernels.
#
# ## Its mistakes
#
# At this size shirts, coats and pullovers look alike, so a sound network confuses them.

# %%
review.show_mistakes(case, trained, images)

# %% [markdown]
# ## Save it and load it again
#
# Training ended with `model.save`. We load that file in a new process, on the CPU. That tests the file, and it gives a
# second opinion on the GPU. To keep the file, pass `-p save_to=clothes.keras`.


# %%
def guess_again(trained, arrays):
    import tempfile

    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    with tempfile.TemporaryDirectory() as folder:
        with open(model_file(folder), "wb") as file:
            file.write(trained["saved"])
        model = tf.keras.models.load_model(model_file(folder))
    return model.predict(as_input(arrays["test_images"]), batch_size=500, verbose=0).argmax(1)


reloaded = stack.probe(guess_again, trained=trained, arrays=images.for_probe, fresh=True)
if model_path and trained.ok:
    model_path.write_bytes(trained.value["saved"])

# %% [markdown]
# ## The verdict
#
# `clean` means that the network learned, on the device that was asked for, and that its saved copy agrees.
# For any other verdict, run [`casebook doctor`](/book/manual/doctor.md).

# %%
review.conclude(case, trained, reloaded, images)
