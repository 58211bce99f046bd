"""A method and a function are retried by tenacity."""

import tenacity
from airflow.sdk import DAG, task

ATTEMPTS = []


class Flaky(Exception):
    pass


class Downloader:
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(Flaky), stop=tenacity.stop_after_attempt(5)
    )
    def fetch(self):
        ATTEMPTS.append("try")
        if len(ATTEMPTS) < 3:
            raise Flaky
        return "weights"


@task.kinetic
def train():
    return [Downloader().fetch(), len(ATTEMPTS)]


with DAG("tenacity_retries"):
    train()
