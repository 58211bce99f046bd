"""An ordinary Keras script with every callback that Keras ships. It runs in a job."""

import hashlib
import json
import random
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import keras
import numpy as np
from keras import callbacks as shipped

STEPS, VALIDATION_STEPS = 4, 2


class Tally(keras.callbacks.Callback):
    """A user's callback, which counts every hook, draws random numbers and keeps a file open."""

    def __init__(self, hooks, path):
        super().__init__()
        self.hooks, self.path, self.generator = hooks, path, np.random.default_rng(0)

    def on_train_begin(self, logs=None):
        self.total, self.draws, self.file = keras.ops.zeros([]), [], self.path.open("a")

    def on_epoch_begin(self, epoch, logs=None):
        self.hooks.append(f"epoch {epoch}")

    def on_train_batch_begin(self, batch, logs=None):
        self.hooks.append(f"step {batch}")

    def on_train_batch_end(self, batch, logs=None):
        self.total += logs["loss"]
        self.draws.append((self.generator.random(), random.random()))
        print(batch, logs["loss"], file=self.file)

    def on_test_batch_end(self, batch, logs=None):
        self.hooks.append(f"validation {batch}")

    def on_train_end(self, logs=None):
        self.hooks.append(f"end {logs['loss']}")
        self.file.close()


class Batches(keras.utils.PyDataset):
    """Shuffles itself after each epoch."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.generator = x, y, np.random.default_rng(0)
        self.order = np.arange(len(x))

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        rows = np.split(self.order, STEPS)[index]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.generator.shuffle(self.order)


def training_data(kind, x, y):
    """Return the arguments of ``fit`` that give it the data."""
    if kind == "arrays":
        return {"x": x, "y": y, "batch_size": len(x) // STEPS}
    if kind == "PyDataset":
        return {"x": Batches(x, y)}
    if kind == "generator":
        generator = np.random.default_rng(0)
        rows = iter(lambda: generator.integers(len(x), size=8).tolist(), None)
        return {"x": ((x[r], y[r]) for r in rows), "steps_per_epoch": STEPS, "shuffle": False}
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0)
    return {"x": dataset.batch(len(x) // STEPS), "shuffle": False}


def monitor_server(path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            with path.open("a") as file:
                print(json.loads(form["data"][0])["epoch"], file=file)
            self.send_response_only(200)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def train(folder, seed, kind, extra, **compile_options):
    """Fit with the callbacks in a seeded order and ``extra`` among them. Return all it leaves."""
    folder.mkdir(exist_ok=True)
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(32, 6)).astype("float32")
    y = x.sum(axis=1, keepdims=True)
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([6]), *layers])
    optimizer = keras.optimizers.Adam(0.015, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, "mse", metrics=["mae"], **compile_options)

    hooks = []
    tally = Tally(hooks, folder / "steps.txt")
    stopping = shipped.EarlyStopping(patience=4, min_delta=0.01, restore_best_weights=True)
    callbacks = [
        shipped.ModelCheckpoint(folder / "best.keras", save_best_only=True),
        shipped.ModelCheckpoint(
            folder / "{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=7
        ),
        stopping,
        shipped.ReduceLROnPlateau(patience=2, factor=0.5, cooldown=1),
        shipped.LearningRateScheduler(lambda epoch, rate: rate * 0.95),
        shipped.CSVLogger(folder / "log.csv"),
        shipped.CSVLogger(folder / "appended.csv", append=True),
        shipped.TensorBoard(folder / "logs", update_freq=3),
        shipped.SwapEMAWeights(swap_on_epoch=True),
        shipped.BackupAndRestore(folder / "backup"),
        shipped.OrbaxCheckpoint(folder.resolve() / "orbax", save_best_only=True),
        shipped.RemoteMonitor(monitor_server(folder / "posted.txt")),
        shipped.TerminateOnNaN(),
        shipped.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(square=epoch**2)),
        shipped.ProgbarLogger(),
        shipped.History(),
        tally,
    ]
    assert {name for name in dir(shipped) if name[0].isupper()} - {"Callback", "CallbackList"} == {
        type(callback).__name__ for callback in callbacks if callback is not tally
    }
    order = random.Random(seed)
    order.shuffle(callbacks)
    for callback in extra:
        callbacks.insert(order.randrange(len(callbacks) + 1), callback)
    history = model.fit(
        **training_data(kind, x, y),
        # On its way to the training's labels the model passes these, so an early epoch is the best.
        validation_data=(x, 0.4 * y),
        validation_batch_size=len(x) // VALIDATION_STEPS,
        epochs=20,
        callbacks=callbacks,
        verbose=0,
    )
    return {
        "history": history.history,
        "epochs": history.epoch,
        "best epoch": stopping.best_epoch,
        "weights": digest(model),
        "tally": [hooks, float(tally.total), tally.draws],
        "next random number": random.random(),
        "files": {path.name: contents(path, model) for path in folder.iterdir()},
    }


def digest(model):
    return hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest()


def contents(path, model):
    if path.suffix in (".keras", ".h5"):
        model.load_weights(path)
        return digest(model)
    if path.name == "logs":
        return curves(path)
    return sorted(each.name for each in path.iterdir()) if path.is_dir() else path.read_text()


def curves(logs):
    """Return the points of each of TensorBoard's curves, which every process adds a file to."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    points = defaultdict(list)
    for file in Path(logs).glob("*/events.*"):
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.tag.startswith(("epoch_", "batch_", "evaluation_")):
                    point = event.step, float(make_ndarray(value.tensor))
                    points[f"{file.parent.name}/{value.tag}"].append(point)
    return {name: sorted(curve) for name, curve in points.items()}
