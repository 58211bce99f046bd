"""Turning what the function returned or raised into the result that is stored."""
