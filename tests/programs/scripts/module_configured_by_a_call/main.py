"""The script's `main` configures a module through a function, a class attribute and a patch."""

import backend

import airflow_provider_kinetic as kinetic


def quiet_banner():
    return "patched"


@kinetic.run()
def train():
    return backend.describe()


def main():
    backend.set_precision("bfloat16")
    backend.Defaults.seed = 42
    backend.banner = quiet_banner
    return train()


if __name__ == "__main__":
    result = main()
