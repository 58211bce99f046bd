"""Bundled images: container images with a job's requirements preinstalled.

An image is built once for each set of requirements, and tagged with their hash.
"""
