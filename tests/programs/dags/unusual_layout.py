"""Statements share lines, names are not ASCII, and a string's indentation matters."""

# fmt: off
import math
import operator

from airflow.sdk import DAG, task

# fmt: off
größe = 4; τ = math.tau  # noqa: E702
def fläche(): return operator.mul(größe, τ)
with DAG("unusual_layout"):
    def prompt():
        return """Frage:
    eingerückt
bündig"""
    @(
        task.kinetic
    )
    def train(
    ): return [fläche(), \
prompt()]
    train()
