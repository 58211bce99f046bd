"""A search clones a pipeline with the file's own transformer and scorer."""

import numpy as np
from airflow.sdk import DAG, task
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline


class Power(TransformerMixin, BaseEstimator):
    def __init__(self, degree=1):
        self.degree = degree

    def fit(self, x, y=None):
        return self

    def transform(self, x):
        return x**self.degree


def worst_error(model, x, y):
    return -np.abs(model.predict(x) - y).max()


PIPELINE = make_pipeline(Power(), Ridge(alpha=0.01))


@task.kinetic
def train():
    x = np.arange(8.0).reshape(-1, 1)
    search = GridSearchCV(PIPELINE, {"power__degree": [1, 2, 3]}, scoring=worst_error, cv=2)
    return search.fit(x, x.ravel() ** 2).best_params_


with DAG("sklearn_estimator"):
    train()
