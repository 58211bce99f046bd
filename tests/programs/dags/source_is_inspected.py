"""The function reads a helper's source, signature and docstring, as tracing compilers do."""

import inspect
import traceback

from airflow.sdk import DAG, task


def kernel(x: float, *, scale: float = 2.0) -> float:
    """Scale a number."""
    return x * scale  # Kept in the source.


class Block:
    def forward(self):
        return 1 / 0


@task.kinetic
def train():
    try:
        Block().forward()
    except ZeroDivisionError as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
    described = [inspect.getsource(kernel), str(inspect.signature(kernel)), kernel.__doc__]
    return [described, inspect.getsource(Block), frame.lineno, frame.line]


with DAG("source_is_inspected"):
    train()
