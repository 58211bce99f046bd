"""The key under which a call's result is cached: a digest of each thing that it depends on."""
