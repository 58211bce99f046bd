"""Backends, which run jobs on this machine or on Kubernetes."""
