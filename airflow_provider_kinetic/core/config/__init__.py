"""What the user configures: a task's options and the connection's settings."""
