"""The ``airflow kinetic`` commands."""
