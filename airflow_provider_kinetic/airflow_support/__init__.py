"""Airflow's connections, secrets, task state and task log, as the other layers use them."""
