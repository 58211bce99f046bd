"""Which job a task instance has."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from airflow_provider_kinetic.exceptions import RemoteError
from airflow_provider_kinetic.execution.identity import identity


def identity_of(context=(), **fields):
    names = {"dag_id": "d", "task_id": "t", "run_id": "r"}
    ti = SimpleNamespace(**{**names, "map_index": -1, "max_tries": 2, "try_number": 1, **fields})
    run = SimpleNamespace(start_date=datetime(2026, 1, 1, tzinfo=UTC))
    return identity({"ti": ti, "dag_run": run, **dict(context)})


@pytest.mark.parametrize("newer", [{}, {"region_id": "root", "region_index": 0}])
@pytest.mark.parametrize(
    ("map_index", "released"), [(-1, "job-9658e823e187a566"), (3, "job-d15ad05754adfa3e")]
)
def test_id_outside_a_loop_is_that_of_the_first_release(map_index, released, newer):
    assert identity_of(map_index=map_index, **newer).job_id() == released


@pytest.mark.slow
def test_retry_of_a_loops_second_pass_does_not_get_the_value_of_the_first(jobs):
    source = """
        import os
        def main(number):
            assert number == 1 or os.environ["KINETIC_ATTEMPT"] == "2"
            return number
    """

    def run(number, try_number):
        place = {"region_id": "region", "region_index": number, "try_number": try_number}
        return jobs.run(source, number, identity=identity_of({"loop": object()}, **place))

    assert run(1, try_number=1) == 1
    with pytest.raises(RemoteError):
        run(2, try_number=1)
    assert run(2, try_number=2) == 2
