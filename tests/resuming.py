"""Running an example's task so that a test has the time to preempt it in mid-epoch."""

import importlib.util
import sys

import numpy as np

from tests.examples import DAGS

IN_MID_EPOCH = "in mid-epoch"
# Calls the example's function. Only the first attempt's steps are slow, from the fifth on.
SLOWED = f"""
    import itertools, os, time
    steps = itertools.count(1)

    def after_step(*_):
        if os.environ["KINETIC_ATTEMPT"] == "1" and (step := next(steps)) >= 5:
            if step == 5:
                print({IN_MID_EPOCH!r})
            time.sleep(1)

    def slow_down_pytorch():
        from torch.optim.optimizer import register_optimizer_step_post_hook
        register_optimizer_step_post_hook(after_step)

    def slow_down_orbax():
        from orbax.checkpoint import CheckpointManager
        save = CheckpointManager.save
        CheckpointManager.save = lambda *args, **kwargs: after_step() or save(*args, **kwargs)

    def main(framework, function, *args):
        slow_down_pytorch() if framework == "pytorch" else slow_down_orbax()
        return function(*args)
"""


def example_task(file, name):
    spec = importlib.util.spec_from_file_location(f"unusual_prefix_{name}", DAGS / file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def example_function(file, name):
    return example_task(file, name).function


def safetensors_values(data):
    return data[8 + int.from_bytes(data[:8], "little") :]


def assert_same_weights(ours, theirs, tolerance=1e-5):
    """Compare float32 bytes. DDP adds up in another order in its first step, also of a restart."""
    ours, theirs = np.frombuffer(ours, "float32"), np.frombuffer(theirs, "float32")
    assert len(ours) > 1000
    print("Largest difference:", abs(ours - theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
