"""Tensors that are carried from run to run."""

import copy
import pickle

import numpy as np
import pytest

import graphc


@pytest.fixture
def state(model_of):
    model = model_of(
        """g (float[past, 2] past_rows, float[new, 2] x) => (float[all, 2] all_rows, float total) {
            all_rows = Concat<axis = 0>(past_rows, x)
            total = ReduceSum<keepdims = 0>(all_rows)
        }"""
    )
    return graphc.InferenceSession(model, carry={"all_*": "past_*"}).new_state()


def add(state, number):
    (total,) = state.run(None, {"x": [[number, 0]]})
    return float(total)


def test_a_state_grows_until_it_is_reset_or_set(state):
    assert state.get("past_rows") is None
    assert [add(state, n) for n in (1, 2, 3)] == [1, 3, 6]
    assert state.get("past_rows").tolist() == [[1, 0], [2, 0], [3, 0]]
    state.reset()
    assert add(state, 5) == 5
    state.set("past_rows", np.ones((3, 2), np.float32))
    assert state.run(["total"], {"x": [[1, 1]]}) == [8]


def test_a_failed_run_changes_nothing(state):
    add(state, 1)
    with pytest.raises(graphc.InputError, match="shape"):
        state.run(None, {"x": [[1, 2, 3]]})
    with pytest.raises(graphc.InputError, match='no output "all_rows"'):
        state.run(["all_rows"], {"x": [[1, 2]]})
    assert add(state, 2) == 3


@pytest.mark.parametrize("branch", [copy.copy, lambda state: pickle.loads(pickle.dumps(state))])
def test_branches_are_independent(state, branch):
    add(state, 1)
    other = branch(state)
    assert (add(state, 10), add(other, 100), add(state, 0)) == (11, 101, 11)
