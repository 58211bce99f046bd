"""The sweeper: a thread in each triggerer that stops jobs whose task no longer waits for them.

Normally the worker or the trigger stops the job. But a dead worker cannot, and a trigger that is
removed before it starts never runs its cleanup. The triggerer has what is needed to step in: both
Airflow's database and the cluster's credentials.
"""
