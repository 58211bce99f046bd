"""What a job did, used and cost, read from the store alone."""
