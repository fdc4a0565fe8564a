"""Tensors that are carried from run to run."""

import copy
import pickle
import sys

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


@pytest.mark.parametrize(
    "branch", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_branches_are_independent(state, branch):
    add(state, 1)
    other = branch(state)
    assert (add(state, 10), add(other, 100), add(state, 0)) == (11, 101, 11)


def test_a_deep_copy_shares_the_session(state):
    assert copy.deepcopy({"beam": state})["beam"]._owner is state._owner


@pytest.fixture
def state_of(model_of):
    def state_of(text, carry, **constants):
        return graphc.InferenceSession(model_of(text, **constants), carry=carry).new_state()

    return state_of


def interrupt(state, feed):
    """Runs as if Ctrl-C were pressed during the native run, which Python sees at its end."""

    def on_event(frame, event, argument):
        if event == "return" and frame.f_locals.get("outputs"):
            raise KeyboardInterrupt

    sys.setprofile(on_event)
    try:
        with pytest.raises(KeyboardInterrupt):
            state.run(None, feed)
    finally:
        sys.setprofile(None)


def test_an_interrupted_run_changes_nothing(state_of):
    state = state_of(
        """g (float[p] past, float[1] sum, float[n] x) => (float all, float next, float y) {
            all = Concat<axis = 0>(past, x)
            y = ReduceSum(all)
            next = Add(sum, y)
        }""",
        {"all": "past", "next": "sum"},
    )
    interrupt(state, {"x": [9]})
    assert (state.get("past"), state.get("sum")) == (None, None)
    for number, past, total in [(1, [1], 1), (2, [1, 2], 4), (3, [1, 2, 3], 10)]:
        state.run(None, {"x": [number]})
        for length in 1, 100:
            interrupt(state, {"x": [9] * length})
            assert (state.get("past").tolist(), state.get("sum")) == (past, total)


@pytest.mark.parametrize("batch", ["?", "batch_of_h"])
def test_an_unnamed_batch_starts_with_the_size_of_the_inputs(model_of, batch):
    model = model_of(
        f"""g (float[{batch}, 1] h, float[?, ?] x) => (float next, float y) {{
            sums = ReduceSum(x, one)
            next = Add(h, sums)
            y = Neg(next)
        }}""",
        one=np.int64([1]),
    )
    session = graphc.InferenceSession(model, carry={"next": "h"})
    for rows, columns in [(1, 1), (1, 5), (3, 1), (3, 2), (2, 3)]:
        state, feed = session.new_state(), {"x": np.ones((rows, columns), np.float32)}
        for step in 1, 2:
            assert state.run(None, feed)[0].tolist() == [[-columns * step]] * rows


def test_an_axis_that_nothing_gives_a_size_must_be_set(state_of):
    state = state_of(
        "g (float[?] h, float x) => (float next, float y) { next = Add(h, x)  y = Neg(next) }",
        {"next": "h"},
    )
    with pytest.raises(graphc.InputError, match='size of axis 0 of "h", so set that first'):
        state.run(None, {"x": 1})
    state.set("h", [1, 2])
    assert state.run(None, {"x": 1})[0].tolist() == [-2, -3]


@pytest.mark.parametrize("shape", ["batch, length", "?, ?", "?, length", "batch, past"])
@pytest.mark.parametrize("factor", ["mask", "one"])
def test_a_cache_starts_empty_whatever_its_axes_are_called(model_of, shape, factor):
    model = model_of(
        f"""g (float[{shape}] past, float[batch, length] x, float[batch, length] mask)
            => (float all, float y) {{
            all = Concat<axis = 1>(past, x)
            y = Mul(all, {factor})
        }}""",
        one=np.float32(1),
    )
    session = graphc.InferenceSession(model, carry={"all": "past"})
    for batch, lengths in [(2, [3, 1, 4]), (1, [1, 1, 2]), (3, [2, 2])]:
        state, row = session.new_state(), []
        for length in lengths:
            row += [length] * length
            feed = {"x": [[length] * length] * batch, "mask": [[1] * len(row)] * batch}
            assert state.run(None, feed)[0].tolist() == [row] * batch


def test_a_cache_may_stay_empty_for_a_run(state_of):
    state = state_of(
        """g (float[p] past, float[n] x) => (float all, float y) {
            late = Slice(x, two, end)
            all = Concat<axis = 0>(past, late)
            y = Neg(all)
        }""",
        {"all": "past"},
        two=np.int64([2]),
        end=np.int64([100]),
    )
    results = [state.run(None, {"x": x})[0].tolist() for x in ([1, 2], [1, 2, 3])]
    assert results == [[], [-3]]


@pytest.fixture
def averager(model_of):
    """Its one query attends evenly, so it gives the mean of all the numbers that it has read."""
    model = model_of(
        """g (float[1, 1, n, 1] x, float[1, 1, past, 1] "past.k", float[1, 1, past, 1] "past.v")
            => (float[1, 1, n, 1] y, float[1, 1, all, 1] "new.k", float[1, 1, all, 1] "new.v") {
            zeros = Sub(x, x)
            "new.k" = Concat<axis = 2>("past.k", zeros)
            "new.v" = Concat<axis = 2>("past.v", x)
            turned = Transpose<perm = [0, 1, 3, 2]>("new.k")
            scores = MatMul(x, turned)
            shares = Softmax(scores)
            y = MatMul(shares, "new.v")
        }"""
    )
    return lambda **options: graphc.InferenceSession(model, carry={"new.*": "past.*"}, **options)


def numbers(*values):
    return {"x": np.array(values, np.float32).reshape(1, 1, -1, 1)}


def test_a_batch_steps_each_state_or_none(averager):
    session = averager(kv_cache="f16")
    first, second = session.new_state(), session.new_state()
    first.run(None, numbers(1, 3))
    with pytest.raises(graphc.InputError, match="beyond the range of f16"):
        session.run_batch([(first, numbers(100)), (second, numbers(1e5))])
    with pytest.raises(graphc.InputError, match="twice"):
        session.run_batch([(first, numbers(100)), (first, numbers(100))])
    outputs = session.run_batch([(first, numbers(5)), (second, numbers(2049))])
    assert [y.item() for (y,) in outputs] == [3, 2048]


def test_a_state_is_cut_back_before_and_after_it_is_pickled(averager):
    state = averager().new_state()
    state.run(None, numbers(1, 3, 100, 100))
    for own in pickle.loads(pickle.dumps(state)), state:
        own.truncate(2)
        assert own.run(None, numbers(8))[0].item() == pytest.approx(4)
    with pytest.raises(graphc.InputError, match="exact or f16"):
        averager(kv_cache="f8")


def test_only_the_outputs_that_are_named_are_computed(model_of):
    session = graphc.InferenceSession(
        model_of(
            """g (float[2] x, int64[1] at) => (float[1] picked, float[2] negated, float[2] size) {
                picked = Gather(x, at)
                negated = Neg(x)
                size = Abs(x)
            }"""
        )
    )
    outputs = session.run(["size", "negated", "size"], {"x": [1.0, -2.0], "at": [9]})
    assert [y.tolist() for y in outputs] == [[1, 2], [-1, 2], [1, 2]]
