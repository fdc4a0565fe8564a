"""Pickles and copies hold the weights of their session, and old pickles keep opening."""

import copy
import os
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphc
from graphc._session import Settings

# Each sample holds `all_rows = concat(past_rows, x * [2, 3])` and `total = sum(all_rows)`. Its name
# ends in the version of its format. Never make one again: add one for each new version.
SAMPLES = Path(__file__).parent / "samples"
SETTINGS = {
    "threads": 3,
    "isa": "reference",
    "precision": "bf16",
    "quantize": "w8a8",
    "heuristic": None,
    "carry": {"all_*": "past_*"},
    "open_dims": ["new"],
}


def sample(kind, version):
    return pickle.loads((SAMPLES / f"{kind}-{version}.pickle").read_bytes())


@pytest.mark.parametrize(("version", "seed"), [(0, None), (1, 7)])
def test_a_frozen_session_opens_whole(version, seed):
    first = sample("session", version)
    for session in first, pickle.loads(pickle.dumps(first)):
        assert asdict(session._graphc.settings) == asdict(Settings(**SETTINGS, seed=seed))
        rows, total = session.run(None, {"past_rows": [[1, 1]], "x": [[1, 10]]})
        assert (rows.tolist(), total) == ([[1, 1], [2, 30]], 34)


@pytest.mark.parametrize(("version", "seed"), [(0, None), (1, 7)])
def test_a_frozen_state_opens_whole(version, seed):
    first = sample("state", version)
    for state in pickle.loads(pickle.dumps(first)), first:
        assert asdict(state._owner._graphc.settings) == asdict(Settings(**SETTINGS, seed=seed))
        assert state.get("past_rows").tolist() == [[2, 30], [4, 60]]
        assert state.run(None, {"x": [[1, 1]]}) == [101]


@pytest.mark.parametrize("kind", ["session", "state"])
def test_a_newer_pickle_is_refused(kind):
    original = sample(kind, 1)
    with pytest.raises(graphc.UnsupportedError, match="version 2.*upgrade"):
        original.__setstate__(original.__getstate__() | {"version": 2})


@pytest.fixture
def save(model_of, tmp_path):
    """Saves `y = x + value` at one path, and returns that. The file keeps its size and time."""

    def save(value, is_external=False):
        text = "g (float[1] x) => (float[512] y) { y = Add(x, w) }"
        model = onnx.load_from_string(model_of(text, w=np.full(512, value, np.float32)))
        path = tmp_path / "folder" / "model.onnx"
        path.parent.mkdir(exist_ok=True)
        path.with_name("weights").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=is_external, location="weights")
        for file in path.parent.iterdir():
            os.utime(file, (1, 1))
        return path

    return save


def weight(session):
    return session.run(None, {"x": [0]})[0][0]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_the_weights_that_were_loaded(save, duplicate):
    session = graphc.InferenceSession(save(1))
    save(2)
    assert weight(duplicate(session)) == 1


def test_a_pickle_has_the_weights_that_were_loaded(save):
    pickled = pickle.dumps(graphc.InferenceSession(save(1)))
    path = save(2)
    assert weight(pickle.loads(pickled)) == 1
    path.unlink()
    assert weight(pickle.loads(pickle.dumps(pickle.loads(pickled)))) == 1


def test_a_pickle_is_of_the_same_file_in_any_working_directory(save, monkeypatch):
    path = save(1, is_external=True)
    monkeypatch.chdir(path.parent)
    session = graphc.InferenceSession(path.name)
    monkeypatch.chdir(path.parent.parent)
    assert weight(pickle.loads(pickle.dumps(session))) == 1


def test_external_weights_must_be_what_and_where_they_were(save):
    pickled = pickle.dumps(graphc.InferenceSession(save(1, is_external=True)))
    save(2, is_external=True)
    with pytest.raises(graphc.FileError, match="weights, beside .* holds other weights"):
        pickle.loads(pickled)
    path = save(1, is_external=True)
    assert weight(pickle.loads(pickled)) == 1
    shutil.rmtree(path.parent)
    with pytest.raises(graphc.Error, match="its data is in the file weights"):
        pickle.loads(pickled)


@pytest.mark.parametrize("name", ["model.onnx", "weights"])
def test_a_changed_file_is_not_sent_in_the_models_place(save, name):
    path = save(1, is_external=True)
    session = graphc.InferenceSession(path)
    path.with_name(name).write_bytes(b"another")
    with pytest.raises(pickle.PicklingError, match=f"{name} has changed"):
        pickle.dumps(session)
