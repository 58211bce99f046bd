"""The "Kinetic" tab of a task instance, and the "Kinetic" page of all jobs, in Airflow's UI."""
