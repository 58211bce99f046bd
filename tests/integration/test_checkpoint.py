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


@pytest.mark.full_size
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
def test_frozen_weights_that_are_sharded_over_hosts_come_back(jobs, run_tries):
    jobs.write("frozen.py", FROZEN)
    source = """
        import os
        import airflow_provider_kinetic as kinetic
        def main(try_number):
            import jax, keras
            mesh = keras.distribution.DeviceMesh((2, 1), ["batch", "model"], jax.devices())
            layouts = keras.distribution.LayoutMap(mesh)
            layouts[".*(large|small)/kernel"] = (None, "batch")
            keras.distribution.set_distribution(keras.distribution.ModelParallel(
                layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
            ))
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from frozen import new_model
            from training import Fault, fit

            def train(base, *callbacks):
                model = new_model(base)
                assert not model.get_layer("large")._kernel.value.is_fully_replicated
                return fit(model, *callbacks, batch_size=32)

            death = Fault(lambda: os._exit(1), 2, 1) if try_number == 1 else Fault()
            return train(try_number, death, Checkpoint(every=0)), train(1), kinetic.output_dir()
    """
    resumed, alone, outputs = run_tries(source, tries=2, hosts=2)
    assert resumed == alone
    assert len(said(jobs, "resumes")) == 2
    assert sum(file.stat().st_size for file in Path(outputs).rglob("*")) < 2**20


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
            resumed = train(death, Checkpoint(every=3600))
            return resumed, train()
    """
    resumed, alone = run_tries(source, tries=3, hosts=2)
    assert resumed == alone
    assert said(jobs, "resumes") == [
        *["resumes epoch 2 at step 0"] * 2,
        *["resumes epoch 3 at step 0"] * 2,
    ]


FROZEN = """
    import keras
    import numpy as np

    def new_model(base, dtype=None):
        '''LoRA on a layer of 2**21 values, which are drawn from the seed ``base``.'''
        keras.utils.set_random_seed(1)
        model = keras.Sequential([
            keras.Input([6]),
            keras.layers.Dense(1024, trainable=False, dtype=dtype, name="small"),
            large := keras.layers.Dense(2048, use_bias=False, dtype=dtype, name="large"),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(2, activation="softmax"),
        ])
        large.kernel.assign(np.random.default_rng(base).normal(size=(1024, 2048)) / 32)
        large.enable_lora(1)
        model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
        return model
"""


def test_frozen_weights_are_written_once_and_come_back_if_the_function_draws_others(
    jobs, run_tries
):
    jobs.write("frozen.py", FROZEN)
    source = """
        import os
        import airflow_provider_kinetic as kinetic

        def written():
            processes = (open(f"/proc/{pid}/io").read() for pid in ("self", os.getppid()))
            return sum(int(text.split()[3]) for text in processes)

        def main(try_number):
            import keras
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from frozen import new_model
            from training import Fault, digest, fit, preempt

            class Measured(Checkpoint):
                def on_train_batch_begin(self, batch, logs=None):
                    before = written()
                    super().on_train_batch_begin(batch, logs)
                    print("written:", written() - before)

            def train(base, first, second):
                model = new_model(base, "bfloat16")
                bias = model.layers[0].bias
                shift = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: bias.assign_add(1))
                # The first epoch is the best, so the weights at the end are from before the notice.
                best = keras.callbacks.EarlyStopping(
                    min_delta=9, patience=9, restore_best_weights=True
                )
                histories = [fit(model, *first, epochs=1, batch_size=16)]
                histories += [fit(model, shift, best, *second, batch_size=32)]
                return histories, digest(model)

            fault = Fault(preempt, 1, 0) if try_number == 1 else Fault()
            resumed = train(try_number, [Measured(every=0)], [fault, Measured(every=0)])
            return resumed, train(1, [], []), kinetic.output_dir()
    """
    resumed, alone, outputs = run_tries(source, tries=2)
    assert resumed == alone
    assert said(jobs, "resumes") == ["resumes epoch 2 at step 1"]
    frozen_bytes = 2 * 2**21
    saves = [int(line.split()[1]) for line in said(jobs, "written:")]
    assert len(saves) > 8
    assert sum(size > frozen_bytes / 4 for size in saves) <= 1, saves
    assert sum(file.stat().st_size for file in Path(outputs).rglob("*")) < frozen_bytes / 4


@pytest.mark.full_size
def test_large_frozen_weights_have_only_a_digest_and_other_ones_are_refused(jobs, run_tries):
    jobs.write("frozen.py", FROZEN)
    source = """
        import shutil
        import airflow_provider_kinetic as kinetic
        from airflow_provider_kinetic.exceptions import ConfigurationError

        def main(try_number):
            import keras
            from airflow_provider_kinetic.keras_callbacks import Checkpoint, frozen_weights
            from frozen import new_model
            from training import digest, fit

            frozen_weights._MOST_BYTES_COPIED = 2**22
            folder = kinetic.output_dir()

            def train(model, name):
                fit(model, Checkpoint(name=name), epochs=1, batch_size=64)
                return sum(file.stat().st_size for file in folder.rglob("*"))

            def resume(name, change):
                shutil.copytree(folder / "first", folder / name)
                kernel = (model := new_model(0)).get_layer("large")._kernel
                kernel.assign(change(kernel.numpy()))
                try:
                    train(model, name)
                except ConfigurationError as error:
                    return str(error)
                return digest(model)

            def flip_bits(kernel, bit, count):
                kernel.view("uint32")[-1, -count:] ^= 1 << bit
                return kernel

            seeded = train(model := new_model(0), "first")
            same = resume("same", lambda kernel: kernel) == digest(model)
            refusals = [
                resume("last-bit", lambda kernel: flip_bits(kernel, 0, 1)),
                resume("two-signs", lambda kernel: flip_bits(kernel, 31, 2)),
                resume("rows", lambda kernel: kernel[::-1]),
            ]
            keras.backend.clear_session()  # It forgets the seed.
            return seeded, same, refusals, train(model, "unseeded")
    """
    seeded, is_same, refusals, unseeded = run_tries(source)
    assert seeded < 2**20 < 4 * 2**21 < unseeded
    assert is_same
    for refusal in refusals:
        assert "large/kernel is not the one that it was trained with" in refusal
    assert len(said(jobs, "needs no copy if the function calls keras.utils.set_random_seed")) == 1


@pytest.mark.full_size
@pytest.mark.parametrize("mode", ["int8", "float8"])
def test_quantized_model_resumes_with_its_scales(jobs, run_tries, mode):
    source = """
        def main(try_number, mode):
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import Fault, digest, fit, new_model, preempt

            def train(scale, *callbacks):
                hidden = (model := new_model()).get_layer("hidden")
                hidden.kernel.assign(hidden.kernel * scale)
                hidden.quantize(mode)
                if mode == "int8":
                    hidden.enable_lora(2)
                model.compile("adam", "sparse_categorical_crossentropy")
                return fit(model, *callbacks), digest(model)

            fault = Fault(preempt, 1, 4) if try_number == 1 else Fault()
            return train(try_number, fault, Checkpoint()), train(1)
    """
    resumed, alone = run_tries(source, mode, tries=2)
    assert resumed == alone


@pytest.mark.full_size
def test_layers_frozen_by_a_callback_and_between_fits_stay_so(jobs, run_tries, tmp_path_factory):
    source = """
        def main(try_number):
            import keras
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import Fault, digest, fit, new_model, preempt

            def train(first, second):
                model = new_model()

                def freeze(epoch, logs):
                    if epoch == 0:
                        model.layers[0].trainable = model.layers[1].trainable = False

                freezer = keras.callbacks.LambdaCallback(on_epoch_end=freeze)
                histories = [fit(model, freezer, *first)]
                model.layers[1].trainable = True
                model.compile("adam", "sparse_categorical_crossentropy")
                return [*histories, fit(model, *second)], digest(model)

            faults = [Fault(preempt, 1, 4) if try_number == n else Fault() for n in (1, 2)]
            return train(*([fault, Checkpoint()] for fault in faults)), train([], [])
    """
    requirements = jobs.write("requirements.txt", "keras==3.16.0\ntorch==2.16.0")
    env = tiny_local_model_env(tmp_path_factory) | {"KERAS_BACKEND": "torch"}
    resumed, alone = run_tries(source, tries=3, requirements=requirements, env_vars=env)
    assert resumed == alone
    assert said(jobs, "resumes") == ["resumes epoch 2 at step 5"] * 2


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
            (frozen := new_model()).layers[0].trainable = False
            inner = Checkpoint()
            inner.set_model(model)
            wrapper = keras.callbacks.LambdaCallback(on_train_begin=inner.on_train_begin)
            model.evaluate(x, y, callbacks=[Checkpoint()], verbose=0)
            return [
                resume("wider", new_model(width=9)),
                resume("batches", model, batch_size=16),
                resume("newer", model, {"position-0.json": '{"version": 4}'}),
                resume("damaged", model, {"optimizer-0.npz": ""}),
                resume("callback", model, {"Fault-1-0.pickle": ""}),
                resume("digests", model, {"frozen-0.json": ""}),
                resume("frozen", frozen),
            ], [
                refusal(lambda: fit(model, Checkpoint(), Checkpoint(name="other"))),
                refusal(lambda: fit(model, wrapper)),
            ], [
                refusal(lambda: Checkpoint(every))
                for every in (-1, timedelta(seconds=-1), float("nan"), "epoch", True)
            ], [refusal(lambda: Checkpoint(name=name)) for name in ("", "..", "a/b", 1)]
    """
    misfits, (twice, wrapped), intervals, names = run_tries(source)
    reasons = [
        "float32[6, 8] where the model has float32[6, 9]",
        "steps_per_epoch=8, not 4",
        "format 4, not 3",
        "optimizer-0.npz is damaged",
        "Fault-1-0.pickle is damaged",
        "frozen-0.json is damaged",
        "with other ones frozen",
    ]
    assert "two Checkpoint callbacks, and can resume from only one; remove the other" in twice
    assert "pass it directly in the callbacks=" in wrapped
    for message, reason in zip(misfits, reasons, strict=True):
        assert reason in message
        assert "give Checkpoint another name=, or clear the task" in message
    assert all("give seconds or a timedelta" in message for message in intervals)
    assert all("is not a folder name" in message for message in names)


def test_outside_a_job_each_call_trains_and_frozen_weights_are_written_once(run_tries):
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
            kernel, files = model.get_weights()[0].tobytes(), kinetic.output_dir().rglob("*.npz")
            return watcher.epochs_begun, sum(kernel in file.read_bytes() for file in files)
    """
    assert run_tries(source) == [[0, 0], 1]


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


@pytest.mark.full_size
def test_checkpoint_of_the_second_format_resumes_on_its_own_frozen_weights(jobs, run_tries):
    """The fixture is of a fit with a frozen first layer, which died in epoch 2."""
    source = """
        import shutil
        import airflow_provider_kinetic as kinetic
        def main(try_number, stored):
            import keras
            from airflow_provider_kinetic.keras_callbacks import Checkpoint
            from training import fit, new_model

            def train(scale, *callbacks):
                (model := new_model()).layers[0].trainable = False
                model.weights[0].assign(model.weights[0] * scale)
                fit(model, keras.callbacks.EarlyStopping(restore_best_weights=True), *callbacks)
                return [value for each in model.get_weights() for value in each.flat]

            shutil.copytree(stored, kinetic.output_dir() / "checkpoint")
            return train(2, Checkpoint()), train(1)
    """
    stored = Path(__file__).parents[1] / "fixtures" / "format-2" / "keras-checkpoint-2"
    resumed, alone = run_tries(source, Data(stored))
    assert resumed == pytest.approx(alone, abs=1e-4)
    assert said(jobs, "resumes") == ["resumes epoch 2 at step 4"]


def test_import_without_keras_says_where_to_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(ImportError, match=r"inside the task function.*kinetic\[keras\]"):
        import airflow_provider_kinetic.keras_callbacks  # noqa: F401


@pytest.mark.first_case_only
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
