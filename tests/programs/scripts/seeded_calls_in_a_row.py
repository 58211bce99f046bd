"""Each call draws on from where the one before stopped, also if that returned nothing."""

import random

import airflow_provider_kinetic as kinetic


@kinetic.run()
def trial(is_wanted):
    drawn = random.random()
    return drawn if is_wanted else None


random.seed(0)
result = [trial(True), trial(False), random.random(), trial(True)]
