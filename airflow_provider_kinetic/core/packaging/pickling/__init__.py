"""Packing a call: definitions travel as source, and values as pickles."""
