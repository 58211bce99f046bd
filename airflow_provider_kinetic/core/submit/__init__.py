"""Turning a payload into an attempt: its record, its launch and what the store must hold."""
