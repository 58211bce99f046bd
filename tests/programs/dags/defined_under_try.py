"""Optional imports have fallbacks."""

from airflow.sdk import DAG, task

try:
    from accelerated_kernels import softplus

    HAS_KERNELS = True
except ImportError:
    import math

    HAS_KERNELS = False

    def softplus(x):
        return math.log1p(math.exp(x))


try:
    import tomllib as toml
except ImportError:
    toml = None


@task.kinetic
def train():
    return [HAS_KERNELS, softplus(0), toml.loads("a = 1")]


with DAG("defined_under_try"):
    train()
