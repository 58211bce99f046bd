"""Planning and pickling a call, so that it loads in a job without its DAG file."""
