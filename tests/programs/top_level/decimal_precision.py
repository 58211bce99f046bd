"""Decimal arithmetic has a precision, and a rounding that is set through another name."""

import decimal

from airflow.sdk import DAG, task

decimal.getcontext().prec = 4
context = decimal.getcontext()
context.rounding = decimal.ROUND_DOWN


@task.kinetic
def train():
    return str(decimal.Decimal(2) / 3)


with DAG("decimal_precision"):
    train()
