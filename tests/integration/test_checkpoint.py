"""Keras fits that are cut short and resumed, as real local jobs."""

import dataclasses
import sys
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.exceptions import KineticError
from tests.examples import DAGS
from tests.jobs import new_identity
from tests.sizes import tiny_local_model_env

REQUIREMENTS = DAGS / "digits" / "requirements.txt"

TRAINING = """
    import hashlib, os, signal, time
    import keras
    import numpy as np
    from airflow_provider_kinetic import preempted

    random = np.random.default_rng(0)
    x = random.normal(size=(64, 6)).astype("float32")
    y = (x.sum(axis=1) > 0).astype("int32")

    def new_model(width=8, dtype=None, **options):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([
            keras.Input([6]),
            keras.layers.Dense(width, use_bias=False, dtype=dtype, name="hidden"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(2, activation="softmax"),
        ])
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 40))
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
        return model

    def fit(model, *callbacks, epochs=3, batch_size=8):
        history = model.fit(
            x, y, epochs=epochs, batch_size=batch_size, validation_data=(x, y), verbose=0,
            callbacks=list(callbacks),
        )
        return {"epochs": history.epoch, **history.history}

    def digest(model):
        return hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest()

    def preempt():
        os.kill(os.getppid(), signal.SIGTERM)
        while not preempted():
            time.sleep(0.01)

    class Fault(keras.callbacks.Callback):
        '''Strike after a step of training, or of validation, in one epoch.'''

        def __init__(self, strike=None, epoch=None, step=None, phase="train"):
            super().__init__()
            self.strike, self.place, self.epochs_begun = strike, (epoch, step, phase), []

        def on_epoch_begin(self, epoch, logs=None):
            self.epochs_begun.append(epoch)

        def on_train_batch_end(self, step, logs=None):
            if (self.epochs_begun[-1], step, "train") == self.place:
                self.strike()

        def on_test_batch_end(self, step, logs=None):
            if (self.epochs_begun[-1], step, "validation") == self.place:
                self.strike()
"""


@pytest.fixture
def run_tries(jobs, tmp_path_factory):
    """Run ``main(try_number, ...)`` as one task whose tries all fail but the last."""
    jobs.write("training.py", TRAINING)
    env = tiny_local_model_env(tmp_path_factory)

    def run(source, *args, tries=1, **options):
        function, identity = jobs.load(source), new_identity()
        options = {"requirements": REQUIREMENTS, "env_vars": env, "max_preemptions": 0, **options}

        def run_try(number):
            this_try = dataclasses.replace(identity, try_number=number)
            return jobs.run(function, number, *args, identity=this_try, **options)

        for number in range(1, tries):
            with pytest.raises(KineticError):
                run_try(number)
        return run_try(tries)

    return run


def said(jobs, text):
    return [line[line.index(text) :] for line in jobs.lines if text in line]


def test_fit_preempted_in_mid_epoch_and_in_validation_ends_as_one_left_alone(jobs, run_tries):
    source = """
        def main(try_number):
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import Fault, digest, fit, new_model, preempt

            places = {1: (0, 2), 2: (1, 4), 3: (1, 3, "validation"), 4: ()}
            history = fit(model := new_model(), Fault(preempt, *places[try_number]), Checkpoint())
            print("went on in try", try_number)
            expected_history = fit(alone := new_model())
            return [digest(model), history], [digest(alone), expected_history]
    """
    resumed, alone = run_tries(source, tries=4)
    assert resumed == alone
    assert said(jobs, "resumes") == [
        "resumes epoch 1 at step 3",
        "resumes epoch 2 at step 5",
        "resumes epoch 2 at step 8",
    ]
    assert said(jobs, "went on") == ["went on in try 4"]
    assert len(said(jobs, "is stored")) == 4


def test_death_in_a_second_fit_resumes_it_and_does_not_repeat_the_first(jobs, run_tries):
    source = """
        import os
        def main(try_number):
            import keras
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import Fault, digest, fit, new_model

            def train(first, second):
                model = new_model(dtype="bfloat16", steps_per_execution=3)
                return fit(model, *first), fit(model, *second), digest(model)

            epochs = []
            watcher = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: epochs.append(n))
            death = Fault(lambda: os._exit(1), 1, 5) if try_number == 1 else Fault()
            resumed = train([watcher, Checkpoint()], [death, Checkpoint(every=0)])
            return resumed, train([], []), epochs
    """
    resumed, alone, epochs_of_first_fit = run_tries(source, tries=2)
    assert resumed == alone
    assert epochs_of_first_fit == []
    assert said(jobs, "fit-2") == ["fit-2 resumes epoch 2 at step 3"]


@pytest.mark.full_size
def test_hosts_that_share_a_sharded_model_save_together_after_each_epoch(jobs, run_tries):
    source = """
        import os
        import airflow_provider_kinetic as kinetic
        def main(try_number):
            import jax, keras
            mesh = keras.distribution.DeviceMesh((2, 1), ["batch", "model"], jax.devices())
            layouts = keras.distribution.LayoutMap(mesh)
            layouts[".*hidden/kernel"] = (None, "batch")
            keras.distribution.set_distribution(keras.distribution.ModelParallel(
                layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
            ))
            import numpy as np
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from jax.experimental.multihost_utils import process_allgather
            from training import Fault, fit, new_model

            def train(*callbacks):
                model = new_model()
                np.random.seed(kinetic.host_index())
                history = fit(model, *callbacks, epochs=4)
                kernel = model.get_layer("hidden").kernel.value
                assert not kernel.is_fully_replicated
                return history, process_allgather(kernel, tiled=True)

            death = Fault(lambda: os._exit(1), try_number, 3) if try_number < 3 else Fault()
            resumed = train(death, Checkpoint())
            return resumed, train()
    """
    resumed, alone = run_tries(source, tries=3, hosts=2)
    assert resumed == alone
    assert said(jobs, "resumes") == [
        *["resumes epoch 2 at step 0"] * 2,
        *["resumes epoch 3 at step 0"] * 2,
    ]


def test_what_cannot_work_is_refused_with_the_remedy(run_tries):
    source = """
        import shutil
        from datetime import timedelta
        import airflow_provider_kinetic as kinetic
        from airflow_provider_kinetic.exceptions import ConfigurationError

        def main(try_number):
            import keras
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import Fault, fit, new_model, x, y

            def refusal(action):
                try:
                    action()
                except ConfigurationError as error:
                    return str(error)

            def resume(name, model, replace={}, **options):
                shutil.copytree(kinetic.output_dir() / "checkpoint", kinetic.output_dir() / name)
                for file, text in replace.items():
                    (kinetic.output_dir() / name / "fit-1" / file).write_text(text)
                return refusal(lambda: fit(model, Checkpoint(name=name), Fault(), **options))

            fit(model := new_model(), Checkpoint(), Fault())
            inner = Checkpoint()
            inner.set_model(model)
            wrapper = keras.callbacks.LambdaCallback(on_train_begin=inner.on_train_begin)
            model.evaluate(x, y, callbacks=[Checkpoint()], verbose=0)
            return [
                resume("wider", new_model(width=9)),
                resume("batches", model, batch_size=16),
                resume("newer", model, {"position-0.json": '{"version": 3}'}),
                resume("damaged", model, {"optimizer-0.npz": ""}),
                resume("callback", model, {"Fault-1-0.pickle": ""}),
            ], [
                refusal(lambda: fit(model, Checkpoint(), Checkpoint(name="other"))),
                refusal(lambda: fit(model, wrapper)),
            ], [
                refusal(lambda: Checkpoint(every))
                for every in (-1, timedelta(seconds=-1), float("nan"), "epoch", None, True)
            ], [refusal(lambda: Checkpoint(name=name)) for name in ("", "..", "a/b", 1)]
    """
    misfits, (twice, wrapped), intervals, names = run_tries(source)
    reasons = [
        "float32[6, 8] where the model has float32[6, 9]",
        "steps_per_epoch=8, not 4",
        "format 3, not 2",
        "optimizer-0.npz is damaged",
        "Fault-1-0.pickle is damaged",
    ]
    assert "two Checkpoint callbacks, and can resume from only one; remove the other" in twice
    assert "pass it directly in the callbacks=" in wrapped
    for message, reason in zip(misfits, reasons, strict=True):
        assert reason in message
        assert "clear the task or give Checkpoint another name=" in message
    assert all("give seconds or a timedelta" in message for message in intervals)
    assert all("is not a folder name" in message for message in names)


def test_outside_a_job_each_call_trains_and_frozen_weights_give_the_same_file(run_tries):
    source = """
        import os
        import airflow_provider_kinetic as kinetic
        def main(try_number):
            for name in [name for name in os.environ if name.startswith("KINETIC_")]:
                del os.environ[name]
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import Fault, fit, new_model

            model, watcher, checkpoint = new_model(), Fault(), Checkpoint(every=0)
            model.layers[0].trainable = model.layers[1].trainable = False
            for _ in range(2):
                fit(model, watcher, checkpoint, epochs=1)
            files = kinetic.output_dir().glob("checkpoint/*/non-trainable-0.npz")
            first, second = (file.read_bytes() for file in files)
            return watcher.epochs_begun, first == second
    """
    assert run_tries(source) == [[0, 0], True]


def test_checkpoints_of_the_first_format_resume(jobs, run_tries):
    """The fixture is of a fit that had finished, and a second that died in epoch 2."""
    source = """
        import shutil
        import airflow_provider_kinetic as kinetic
        def main(try_number, stored):
            import keras
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import fit, new_model

            class Keeper(keras.callbacks.Callback):
                def on_epoch_end(self, epoch, logs=None):
                    self.layer = self.model.layers[epoch]

            def train(*callbacks):
                model = new_model()
                histories = [fit(model, Keeper(), *callbacks) for _ in range(2)]
                curves = [value for each in histories for curve in each.values() for value in curve]
                return curves + [value for each in model.get_weights() for value in each.flat]

            shutil.copytree(stored, kinetic.output_dir() / "checkpoint")
            return train(Checkpoint()), train()
    """
    stored = Path(__file__).parents[1] / "fixtures" / "format-2" / "keras-checkpoint"
    resumed, alone = run_tries(source, Data(stored))
    assert resumed == pytest.approx(alone, abs=1e-4)  # Another processor may have written it.
    assert said(jobs, "Checkpoint checkpoint/") == [
        "Checkpoint checkpoint/fit-1 is of a finished fit, which is not trained again",
        "Checkpoint checkpoint/fit-2 resumes epoch 2 at step 4",
    ]
    assert len(said(jobs, "a restart would lose Keeper.layer")) == 1


def test_import_without_keras_says_where_to_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(ImportError, match=r"inside the task function.*kinetic\[keras\]"):
        import airflow_provider_kinetic.keras_callbacks  # noqa: F401


@pytest.mark.parametrize("batches", ["counted", "uncounted"])
def test_curves_of_a_resumed_fit_are_those_of_one_left_alone(jobs, run_tries, batches):
    source = """
        def main(try_number, batches):
            from collections import ChainMap
            import keras
            from airflow_provider_kinetic import log_metrics
            from airflow_provider_kinetic.keras_callbacks import Checkpoint, Metrics
            from training import Fault, fit, new_model, preempt

            class Uncounted(Metrics):
                def set_params(self, params):
                    self.params = ChainMap({"steps": None}, params)

            metrics = Metrics() if batches == "counted" else Uncounted()
            fault = Fault(preempt, 1, 4) if try_number == 1 else Fault()
            fit(new_model(), fault, metrics, Checkpoint())
            fit(new_model(), Metrics(prefix="alone/"))
            ones = keras.ops.ones([999, 999])
            log_metrics(pending=keras.ops.max(ones @ ones))
    """
    run_tries(source, batches, tries=2)
    lines = jobs.report(jobs.started[-1]).metrics
    alone = dict(lines["alone/loss"].points)
    assert list(alone) == list(range(1, 25))
    assert dict(lines["loss"].points) == alone
    assert lines["loss"].restarts == [14]
    assert lines["val_accuracy"].points == lines["alone/val_accuracy"].points
    assert [step for step, _ in lines["val_accuracy"].points] == [8, 16, 24]
    assert lines["pending"].points == [(0, 999)]
