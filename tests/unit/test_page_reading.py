import threading
from types import SimpleNamespace

from airflow_provider_kinetic.ui import background
from dev.stack import wait_for


def test_what_was_read_for_an_earlier_visit_is_outdated_until_it_is_read_again(monkeypatch):
    clock, turns = SimpleNamespace(now=1e9), threading.Semaphore(1)
    monkeypatch.setattr(background, "time", SimpleNamespace(time=lambda: clock.now))
    reading = background.Reading(turns.acquire, pause=2)

    def is_outdated_after(seconds):
        wait_for("the last reading's end", lambda: not reading._is_running.locked())
        clock.now += seconds
        reading.refresh()
        is_outdated = reading.is_outdated
        turns.release()
        return is_outdated

    reading.refresh()
    assert [is_outdated_after(seconds) for seconds in (5, 70, 5)] == [False, True, False]
