import threading

import scipy.linalg  # noqa: F401
from threadpoolctl import threadpool_info, threadpool_limits

from jbayes._backend import one_blas_thread, workers


def counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_threads_that_overlap_leave_the_limit_as_it_was():
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with one_blas_thread():
            entered.set()
            may_leave.wait()

    with threadpool_limits(2, "blas"):
        with one_blas_thread():
            (thread := threading.Thread(target=other)).start()
            entered.wait()
            during = counts()
        may_leave.set()
        thread.join()
        assert (during, counts()) == ({1}, {2})


def test_tasks_that_fill_the_cores_get_one_thread_each(monkeypatch):
    monkeypatch.setattr(workers, "_cores", lambda: 2)
    with threadpool_limits(2, "blas"), workers.Workers() as pool:
        assert pool.map(lambda _: counts(), 2) == [{1}, {1}]
        assert pool.map(lambda _: counts(), 1) == [{2}]
