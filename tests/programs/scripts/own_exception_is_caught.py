"""The script catches its own exception from the job."""

import airflow_provider_kinetic as kinetic


class Diverged(ArithmeticError):
    pass


@kinetic.run()
def train():
    raise Diverged("loss is NaN")


if __name__ == "__main__":
    try:
        train()
    except Diverged as error:
        result = "loss is NaN" in str(error)
