"""Getting the Python stacks of a job's processes without ptrace, and putting them into words."""
