"""The decorated function is a local of a click command."""

import click

import airflow_provider_kinetic as kinetic


@click.command()
@click.option("--rate", type=float)
def main(rate):
    @kinetic.run()
    def train(steps):
        return rate * steps

    return train(4)


if __name__ == "__main__":
    result = main(["--rate", "0.25"], standalone_mode=False)
