import airflow_provider_kinetic as kinetic


@kinetic.run()
def evaluate(x):
    return x + 1
