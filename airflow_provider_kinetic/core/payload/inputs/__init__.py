"""Checking, hashing and uploading a job's inputs."""
