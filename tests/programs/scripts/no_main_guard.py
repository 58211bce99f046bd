"""A script with no main guard has a function and a class whose names the job could mistake."""

import airflow_provider_kinetic as kinetic


class Path:
    steps = 2


def main():
    return Path.steps


@kinetic.run()
def run():
    return main(), Path()


steps, path = run()
result = steps, isinstance(path, Path)
