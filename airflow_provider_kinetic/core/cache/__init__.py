"""The cache of results: a call's key, its entry, and the lease that lets it run only once."""
