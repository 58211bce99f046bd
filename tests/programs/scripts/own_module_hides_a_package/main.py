"""The script's module wins over an installed package of its name."""

from tokenizers import words

import airflow_provider_kinetic as kinetic


@kinetic.run(accelerator="cpu")
def prepare():
    return words("a b")


if __name__ == "__main__":
    result = prepare()
