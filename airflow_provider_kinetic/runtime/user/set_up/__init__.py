"""What the user process arranges before it calls the function."""
