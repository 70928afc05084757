"""`map_in_processes`, in which the caller's process is one of the workers."""

import os

import pytest

from c3vd_build.utils import executors


def divide_in_process(divisor):
    return 60 // divisor, os.getpid()


@pytest.fixture(autouse=True)
def use_two_cores(monkeypatch):
    monkeypatch.setattr(executors, "count_usable_cores", lambda: 2)


def test_results_of_both_processes_are_in_order():
    quotients, process_ids = zip(*executors.map_in_processes(divide_in_process, range(1, 21), 8), strict=True)
    assert list(quotients) == [60 // divisor for divisor in range(1, 21)]
    assert len(set(process_ids)) == 2 and os.getpid() in process_ids


def test_error_of_the_first_failing_job_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(executors.map_in_processes(divide_in_process, [0, *["not a number"] * 10], 2))
