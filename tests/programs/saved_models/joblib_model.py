"""The task that loads a model with joblib never names its class."""

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic


class Doubler:
    def transform(self, x):
        return 2 * x


@task.kinetic
def fit():
    import joblib

    joblib.dump(Doubler(), path := kinetic.output_dir() / "model.joblib")
    return path


@task.kinetic
def predict(path):
    import joblib

    return joblib.load(path).transform(2)


with DAG("joblib_model"):
    predict(kinetic.Data(fit()))
