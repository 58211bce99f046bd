"""A saved pipeline holds the file's transformer and one of its functions."""

import joblib
import numpy as np
from airflow.sdk import DAG, task
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import airflow_provider_kinetic as kinetic


def square(x):
    return np.square(x)


class Centre(TransformerMixin, BaseEstimator):
    def fit(self, x, y=None):
        self.mean_ = np.mean(x)
        return self

    def transform(self, x):
        return x - self.mean_


@task.kinetic
def fit():
    pipeline = make_pipeline(FunctionTransformer(square), Centre()).fit([[1.0], [3.0]])
    joblib.dump(pipeline, path := kinetic.output_dir() / "pipeline.joblib")
    return path


@task.kinetic
def predict(path):
    return joblib.load(path).transform([[4.0]]).tolist()


with DAG("sklearn_pipeline"):
    predict(kinetic.Data(fit()))
