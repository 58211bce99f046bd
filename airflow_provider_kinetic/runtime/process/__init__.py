"""Running a child process and turning its output into a log."""
