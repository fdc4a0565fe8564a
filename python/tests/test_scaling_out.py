"""Threads, forks and pickles."""

import copy
import os
import pickle
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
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


def test_a_pickle_keeps_the_options_and_needs_no_file(linear, x):
    session = graphc.InferenceSession(linear, quantize="w8a8")
    wanted, pickled = run(session, x), pickle.dumps(session)
    del session
    linear.unlink()
    again = pickle.loads(pickled)
    assert np.array_equal(run(again, x), wanted)
    assert np.array_equal(run(pickle.loads(pickle.dumps(again)), x), wanted)


def test_a_copy_is_of_the_same_file_in_any_working_directory(linear, x, monkeypatch):
    monkeypatch.chdir(linear.parent)
    session = graphc.InferenceSession(linear.name)
    monkeypatch.chdir(linear.parent.parent)
    assert np.array_equal(run(copy.copy(session), x), run(session, x))


def test_external_weights_must_be_where_they_were(linear, x, tmp_path):
    path = tmp_path / "split" / "model.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(linear), path, save_as_external_data=True, location="weights")
    pickled = pickle.dumps(graphc.InferenceSession(path))
    assert np.array_equal(run(pickle.loads(pickled), x), run(graphc.InferenceSession(linear), x))
    shutil.rmtree(path.parent)
    with pytest.raises(graphc.Error, match="its data is in the file weights"):
        pickle.loads(pickled)


def test_a_changed_file_is_not_sent_in_the_models_place(session, linear):
    linear.write_bytes(b"another")
    with pytest.raises(pickle.PicklingError, match="has changed"):
        pickle.dumps(session)
