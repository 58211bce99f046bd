"""Turning a call into a submission: its code, inputs and requirements."""
