"""A package, so that its Airflow stops after the last of its tests."""
