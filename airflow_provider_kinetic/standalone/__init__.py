"""Running jobs from a script, a notebook or the command line, outside any Airflow task."""
