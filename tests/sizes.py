"""How much work the slow tests do. `make soak` runs the load tests at their full size."""

import os

IS_FULL_SIZE = os.environ.get("KINETIC_TEST_FULL_SIZE") == "1"
# A tiny model spends its time compiling, and its threads would only spin for the busy cores.
TINY_MODEL_ENV = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "OMP_NUM_THREADS": "1"}


def tiny_local_model_env(tmp_path_factory):
    """The same for local jobs, which also share every program that JAX compiles, however small."""
    return TINY_MODEL_ENV | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.getbasetemp() / "jax-cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
