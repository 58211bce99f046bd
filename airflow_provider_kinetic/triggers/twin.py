"""The path under which tasks that are already deferred have stored ``DuplicateCallTrigger``."""

from airflow_provider_kinetic.triggers.duplicate_call import DuplicateCallTrigger

TwinTrigger = DuplicateCallTrigger
