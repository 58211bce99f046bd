"""Train a BERT classifier with tf.distribute, on one host or two, and score the saved model.

The reviews beside this file are made up from a template: 1 for praise and 0 for complaint.
"""

import csv
import hashlib
from pathlib import Path
from typing import Any

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic

TENSORFLOW = {"KERAS_BACKEND": "tensorflow"}
BATCH_SIZE = 16  # Over all devices together.


def read_reviews(file: Path) -> tuple[list[str], list[int]]:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.DictReader(lines))
    return [row["text"] for row in rows], [int(row["label"]) for row in rows]


def new_classifier(preset: str, rate: float) -> Any:
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    model = keras_hub.models.BertTextClassifier.from_preset(preset, num_classes=2)
    model.preprocessor.sequence_length = 32
    model.compile(optimizer=keras.optimizers.Adam(rate), jit_compile=False)
    return model


def tokenized(model: Any, texts: list[str], labels: list[int]) -> Any:
    import tensorflow as tf

    # Outside the model, and as numbers: a strategy cannot split the boolean padding mask.
    tokens = {name: tf.cast(value, "int32") for name, value in model.preprocessor(texts).items()}
    return tf.data.Dataset.from_tensor_slices((tokens, labels))


def save(model: Any) -> Path:
    file = kinetic.output_dir() / f"classifier-{kinetic.host_index()}.keras"
    model.save(file)
    return file


@task.kinetic(accelerator="{{ params.accelerator }}", env_vars=TENSORFLOW)
def train_mirrored(reviews: str, preset: str, epochs: int, rate: float) -> Path:
    import tensorflow as tf

    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    strategy = tf.distribute.MirroredStrategy(devices)
    print("Replicas:", strategy.num_replicas_in_sync)
    with strategy.scope():
        model = new_classifier(preset, rate)
    batches = tokenized(model, *read_reviews(Path(reviews, "train.csv"))).batch(BATCH_SIZE, True)

    preprocessor, model.preprocessor = model.preprocessor, None
    model.fit(batches, epochs=epochs, verbose=2)
    model.preprocessor = preprocessor  # So that the saved model takes text.
    return save(model)


@task.kinetic(accelerator="{{ params.accelerator }}", hosts=2, env_vars=TENSORFLOW)
def train_on_two_hosts(reviews: str, preset: str, epochs: int, rate: float) -> Path:
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # TF_CONFIG is already set.
    with strategy.scope():
        model = new_classifier(preset, rate)
        model.optimizer.build(model.trainable_variables)
    texts, labels = read_reviews(Path(reviews, "train.csv"))
    print("First review here:", texts[kinetic.host_index()])
    mine = tokenized(model, texts, labels).shard(kinetic.host_count(), kinetic.host_index())
    batches = strategy.distribute_datasets_from_function(
        lambda context: mine.repeat().batch(context.get_per_replica_batch_size(BATCH_SIZE))
    )

    # Keras 3's fit() does not work under this strategy, so the step is written out.
    def step(tokens: Any, targets: Any) -> Any:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                targets, model(tokens, training=True)
            )
            loss = tf.nn.compute_average_loss(losses, global_batch_size=BATCH_SIZE)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    @tf.function
    def train_step(batch: Any) -> Any:
        return strategy.reduce("SUM", strategy.run(step, batch), axis=None)

    remaining = iter(batches)
    for _ in range(epochs):
        losses = [train_step(next(remaining)) for _ in range(len(texts) // BATCH_SIZE)]
        print(f"Loss: {sum(losses) / len(losses):.4f}")
    trained = b"".join(weight.numpy().tobytes() for weight in model.trainable_weights)
    print("Weights:", hashlib.sha256(trained).hexdigest())
    return save(model)


@task.kinetic(env_vars=TENSORFLOW)
def evaluate(classifier: str, reviews: str) -> float:
    import keras
    import keras_hub  # noqa: F401 - it registers the model's classes

    texts, labels = read_reviews(Path(reviews, "test.csv"))
    model = keras.saving.load_model(classifier, compile=False)
    return (model.predict(texts, verbose=0).argmax(axis=1) == labels).mean()


@dag(
    schedule=None,
    params={
        "preset": Param(type="string"),
        "accelerator": Param(type="string"),
        "epochs": Param(type="integer", minimum=1),
        "learning_rate": Param(type="number", minimum=0),
    },
)
def bert_mirrored(
    preset: str = "bert_tiny_en_uncased",
    accelerator: str = "gpu-l4x2",
    epochs: int = 20,
    learning_rate: float = 0.0002,
) -> None:
    reviews = kinetic.Data("./reviews/")
    evaluate(kinetic.Data(train_mirrored(reviews, preset, epochs, learning_rate)), reviews)


@dag(
    schedule=None,
    params={
        "preset": Param(type="string"),
        "accelerator": Param(type="string"),
        "epochs": Param(type="integer", minimum=1),
        "learning_rate": Param(type="number", minimum=0),
    },
)
def bert_two_hosts(
    preset: str = "bert_tiny_en_uncased",
    accelerator: str = "gpu-l4",
    epochs: int = 20,
    learning_rate: float = 0.0002,
) -> None:
    reviews = kinetic.Data("./reviews/")
    evaluate(kinetic.Data(train_on_two_hosts(reviews, preset, epochs, learning_rate)), reviews)


bert_mirrored()
bert_two_hosts()
