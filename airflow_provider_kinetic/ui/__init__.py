"""The "Kinetic" tab on a task instance's page in Airflow's UI."""
