"""What a running job uses and where it waits: resource samples, stacks and stall detection."""
