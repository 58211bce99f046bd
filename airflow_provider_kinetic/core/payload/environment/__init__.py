"""What a job runs on: its requirements, its project and its Python."""
