"""The script's package wins over an installed one, also when only the job imports it."""

import airflow_provider_kinetic as kinetic


@kinetic.run()
def train():
    from tabulate.rows import header

    return header()


if __name__ == "__main__":
    result = train()
