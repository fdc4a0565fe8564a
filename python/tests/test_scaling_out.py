"""Threads and forks."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphc


def run(session, x):
    return session.run(["y"], {"x": x})[0]


@pytest.fixture
def session(linear):
    return graphc.InferenceSession(linear, graphc.SessionOptions(intra_op_num_threads=2))


def test_threads_share_a_session(session, x):
    wanted = run(session, x)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda rows: (rows, run(session, x[:rows])), range(1, 200))
        assert all(np.array_equal(y, wanted[:rows]) for rows, y in results)


def test_another_thread_runs_during_a_run(session, x):
    # With this interval, a thread gets the GIL only when its holder lets go.
    interval, go, ran = sys.getswitchinterval(), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(run(session, x) is not None and ran for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_goes_on_whatever_other_threads_were_doing(session, x):
    wanted, stop = run(session, x), threading.Event()

    def keep_running():
        while not stop.is_set():
            run(session, x)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_running)
        statuses = []
        for rows in range(290, 300):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(60)
                    os._exit(int(not np.array_equal(run(session, x[:rows]), wanted[:rows])))
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
    assert statuses == [0] * 10
