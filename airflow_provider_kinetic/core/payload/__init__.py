"""What a job gets: its environment, files, call and inputs."""
