"""Arguments are parsed under the main guard, where a helper is also defined."""

import argparse

import airflow_provider_kinetic as kinetic


@kinetic.run()
def train():
    return [rate_at(epoch) for epoch in range(args.epochs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args(["--epochs", "3"])

    def rate_at(epoch):
        return 1 / (args.epochs + epoch)

    result = train()
