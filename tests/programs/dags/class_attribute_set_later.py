"""Attributes and a method are added to a class after its definition."""

from airflow.sdk import DAG, task


class Schedule:
    warmup = 10
    milestones = (1,)


def describe(self):
    return f"warm up for {self.warmup}"


Schedule.warmup = 500
Schedule.milestones += (30, 60)
Schedule.describe = describe
Schedule.DEFAULT = Schedule()


@task.kinetic
def train():
    return [Schedule().describe(), Schedule.milestones, isinstance(Schedule.DEFAULT, Schedule)]


with DAG("class_attribute_set_later"):
    train()
