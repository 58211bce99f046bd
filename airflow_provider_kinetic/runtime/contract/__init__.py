"""What Airflow's side and a job's processes share: documents, store keys and retries."""
