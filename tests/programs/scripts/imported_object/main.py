"""An object imported from a module is that module's own."""

from registry import TABLE, look_up

import airflow_provider_kinetic as kinetic


@kinetic.run(accelerator="cpu")
def train():
    TABLE["depth"] = 3
    return look_up("depth")


if __name__ == "__main__":
    result = train()
