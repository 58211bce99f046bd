"""The backend that runs each attempt of a job as a Kubernetes Job."""
