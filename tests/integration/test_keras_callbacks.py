"""A Keras script that is preempted again and again leaves what a plain run of it does."""

import random
from pathlib import Path

import pytest

from tests.sizes import tiny_local_model_env

SCRIPT = Path(__file__).parents[1] / "keras_script.py"
COMMON = ["jax==0.10.2", "orbax-checkpoint==0.12.13", "requests", "tensorboard==2.22.0"]
OLDER = ["keras==3.15.1", "tensorflow==2.22.0"]  # Its TensorBoard callback needs TensorFlow.
NEWER = ["keras==3.16.0", "tensorboardX==2.6.5"]
TORCH = ["torch==2.16.0"]

MAIN = """
    import os, signal, time
    from pathlib import Path
    import airflow_provider_kinetic as kinetic

    def main(is_relative, seed, data, steps_per_execution, notices):
        import keras
        from airflow_provider_kinetic.keras_callbacks import Checkpoint
        from keras_script import train

        def strike(phase, step):
            if (epochs[-1], phase, step) == notice:
                os.kill(os.getppid(), signal.SIGTERM)
                while not kinetic.preempted():
                    time.sleep(0.01)

        epochs, attempt = [], int(os.environ["KINETIC_ATTEMPT"])
        notice = tuple(notices[attempt - 1]) if attempt <= len(notices) else None
        fault = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: epochs.append(epoch),
            on_train_batch_begin=lambda step, logs: strike("training", step),
            on_test_batch_end=lambda step, logs: strike("validation", step),
        )
        folder = Path("run") if is_relative else kinetic.output_dir() / "run"
        extra = [fault, Checkpoint()] if notices else []
        return train(folder, seed, data, extra, steps_per_execution=steps_per_execution)
"""


def case(name, *values):
    return pytest.param(*values, id=name)


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("packages", "backend", "is_relative", "seed", "data", "steps_per_execution"),
    [
        case("3.16-relative", NEWER, "jax", True, 1, "arrays", 1),
        case("3.16-generator", NEWER, "jax", False, 2, "generator", 2),
        case("3.16-torch", NEWER + TORCH, "torch", False, 3, "PyDataset", 1),
        case("3.15-outputs", OLDER, "jax", False, 4, "arrays", 1),
        case("3.15-tensorflow", OLDER, "tensorflow", True, 5, "tf.data", 1),
    ],
)
def test_script_leaves_the_files_history_and_weights_of_a_plain_run(
    jobs, tmp_path_factory, packages, backend, is_relative, seed, data, steps_per_execution
):
    jobs.write(SCRIPT.name, SCRIPT.read_text())
    options = {
        "requirements": jobs.write("requirements.txt", "\n".join(COMMON + packages)),
        "env_vars": tiny_local_model_env(tmp_path_factory) | {"KERAS_BACKEND": backend},
    }
    arguments = is_relative, seed, data, steps_per_execution
    expected = jobs.run(MAIN, *arguments, [], **options)
    best, last = expected["best epoch"], expected["epochs"][-1]
    assert 0 < best < last < 19
    assert expected["files"]["logs"].keys() > {"train/batch_loss", "validation/epoch_loss"}

    draw = random.Random(seed)
    steps = range(0, 4, steps_per_execution)
    notices = [
        (draw.randrange(best + 1), "training", draw.choice(steps)),
        (draw.randrange(best + 1, last), "validation", steps_per_execution - 1),
        (last, "training", draw.choice(steps)),
    ]
    assert jobs.run(MAIN, *arguments, notices, **options) == expected
    assert sum("resumes epoch" in line for line in jobs.lines) == len(notices)
    assert not [line for line in jobs.lines if "a restart would lose" in line]
