"""How the workers of a job share its shards, in their runners."""
