"""The store for Amazon S3 and compatible servers."""
