"""Following a submitted job to its end, restarting it, and reporting on it."""
