"""A job calls a decorated method of its instance, and a decorated function that calls itself."""

import airflow_provider_kinetic as kinetic


@kinetic.run()
def halvings(size):
    return 0 if size == 1 else 1 + halvings(size // 2)


class Search:
    @kinetic.run()
    def score(self, trial):
        return halvings(2**trial)

    @kinetic.run()
    def best(self, trials):
        return max(self.score(trial) for trial in range(trials))


if __name__ == "__main__":
    result = Search().best(3)
