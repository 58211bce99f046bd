"""Samplers of each accelerator's utilisation and memory. They need no package in the image."""
