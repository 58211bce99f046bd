"""Lets a person into a running job: with a debugger, or with a command of their own."""
