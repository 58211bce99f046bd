"""Rebuilding a file that a job cannot import, such as a DAG file, from some of its statements."""
