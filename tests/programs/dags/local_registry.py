"""A decorator fills a table of the same file, exactly once for each function."""

from airflow.sdk import DAG, task

TRANSFORMS = []


def transform(function):
    TRANSFORMS.append(function)
    return function


@transform
def strip(text):
    return text.strip()


@transform
def lower(text):
    return text.lower()


@task.kinetic
def train():
    text = "  Hello "
    for step in TRANSFORMS:
        text = step(text)
    return [text, [step.__name__ for step in TRANSFORMS], TRANSFORMS[0] is strip]


with DAG("local_registry"):
    train()
