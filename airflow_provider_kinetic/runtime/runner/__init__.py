"""The runner: the process on each host that prepares the job and supervises the function."""
