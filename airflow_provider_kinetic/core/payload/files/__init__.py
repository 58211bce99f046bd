"""Choosing the files that are sent with a job."""
