"""Code that runs in the user process, beside the task's function. It has no storage client."""
