"""An argument caches its own bound method."""

import functools

import airflow_provider_kinetic as kinetic


class Grid:
    def __init__(self):
        self.area = functools.lru_cache(8)(self.area)

    def area(self, n):
        return n * n


@kinetic.run(accelerator="cpu")
def compute(grid):
    return grid.area(3)


if __name__ == "__main__":
    result = compute(Grid())
