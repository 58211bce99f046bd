"""The store for Google Cloud Storage."""
