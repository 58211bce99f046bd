"""A result is a closure and an instance of a class that the job defined."""

import airflow_provider_kinetic as kinetic


class Base:
    bias = 1


@kinetic.run()
def train(slope):
    class Fitted(Base):
        def predict(self, x):
            return slope * x + self.bias

    return Fitted(), lambda x: slope * x


if __name__ == "__main__":
    model, line = train(3)
    result = model.predict(2), isinstance(model, Base), line(2)
