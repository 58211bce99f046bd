"""A fitted subclass of an estimator comes back and predicts in the script."""

from sklearn.linear_model import LinearRegression

import airflow_provider_kinetic as kinetic


class Clipped(LinearRegression):
    def predict(self, x):
        return super().predict(x).clip(max=CEILING)


CEILING = 100


@kinetic.run()
def train(model):
    return model.fit([[0], [1], [2]], [0, 2, 4])


if __name__ == "__main__":
    model = train(Clipped())
    CEILING = 5
    result = model.predict([[1], [9]]).round(6).tolist(), type(model) is Clipped
