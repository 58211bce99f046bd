"""Packaging a function, its arguments and the DAG bundle's files for a job."""
