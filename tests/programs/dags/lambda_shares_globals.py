"""A lambda and a factory's function see a global that the task changes."""

from airflow.sdk import DAG, task

STEP = 0


def make_schedule(base):
    def schedule():
        return base / (1 + STEP)

    return schedule


SCHEDULES = [make_schedule(8), lambda: STEP * 10]


@task.kinetic
def train():
    global STEP
    STEP = 3
    return [schedule() for schedule in SCHEDULES]


with DAG("lambda_shares_globals"):
    train()
