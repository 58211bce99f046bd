"""Runs child processes and turns their output into the job's log."""
