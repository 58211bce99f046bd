"""A task on the worker: what it checks, asks for and reports around its job.

Parsing a DAG file imports only ``validation`` and ``context_values``.
"""
